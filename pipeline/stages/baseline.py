"""The constant baseline, which runs beside every model. In NumPy, so that no run imports scikit-learn just for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models.chain import Stage
from pipeline.results import Prediction, SavedStage
from pipeline.stages import kind_named
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind, StagePlan
from pipeline.stages.sample import Sample


@dataclass(eq=False)
class FittedBaseline(FittedStage):
    context: FitContext
    data: FitData
    library = "numpy"

    def predict(self, x: Any) -> Prediction:
        y, classes, rows = self.data.y, self.context.schema.classes, x.shape[0]
        if not classes:
            return Prediction(np.tile(np.average(y, axis=0, weights=self.data.weights), (rows, 1)))
        sizes = np.bincount(y, self.data.weights, len(classes))
        shares = sizes / sizes.sum()
        return Prediction(np.full(rows, shares.argmax()), np.tile(shares, (rows, 1)))

    def save(self) -> SavedStage:
        """Through scikit-learn's own dummy, which an export becomes again."""
        return kind_named("estimator").fit(self.context, self.data).save()


class BaselineKind(StageKind):
    takes_weights = takes_named_inputs = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin("baseline")

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        sample.libraries.add("scikit-learn")
        return StagePlan("ESTIMATE")

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        return FittedBaseline(context, data)

    def load(self, context: LoadContext, saved: SavedStage) -> FittedStage:
        return kind_named("estimator").load(context, saved)


KIND = BaselineKind()
