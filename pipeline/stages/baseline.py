"""The constant baseline, which runs beside every model. In NumPy, so that no run imports scikit-learn just for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.messages import ignore
from pipeline.data.target_transform import TargetTransform
from pipeline.models.chain import Stage
from pipeline.results import Prediction, SavedStage
from pipeline.scoring.constants import best_constant, unless_the_mean_suits
from pipeline.stages import kind_named
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind, StagePlan
from pipeline.stages.sample import Sample


@dataclass(eq=False)
class FittedBaseline(FittedStage):
    context: FitContext
    data: FitData
    constant: Prediction
    library = "numpy"

    def predict(self, x: Any) -> Prediction:
        constant = self.constant if self.constant.quantiles is None else Prediction(self.constant.quantiles)
        return constant.take(np.zeros(x.shape[0], int))

    def save(self) -> SavedStage:
        """Through scikit-learn's own dummy, which an export becomes again."""
        data, shares = self.data, self.constant.probabilities
        may_not_be_the_mean = unless_the_mean_suits(self.context.metrics) or self.context.schema.quantiles
        if may_not_be_the_mean and (shares is None or shares.argmax() != self.constant.values[0]):
            data = replace(data, y=self.predict(data.y).values)
        return kind_named("estimator").fit(self.context, data).save()


class BaselineKind(StageKind):
    takes_weights = takes_named_inputs = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin("baseline")

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        sample.libraries.add("scikit-learn")
        return StagePlan("ESTIMATE")

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        packed = unless_the_mean_suits(context.metrics)
        metrics = packed.on(context.dataset, ignore) if packed else None
        return FittedBaseline(context, data, best_constant(context.dataset, data.rows, metrics))

    def target_transform(self, context: FitContext, y: np.ndarray) -> TargetTransform:
        return TargetTransform.learn(y, log=False, standardise=False)

    def load(self, context: LoadContext, saved: SavedStage) -> FittedStage:
        return kind_named("estimator").load(context, saved)


KIND = BaselineKind()
