"""A built-in estimator as a store keeps it: arrays, which need no particular version of scikit-learn."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.errors import InputError, describe
from pipeline.models import portable
from pipeline.models.chain import BLEND, Stage
from pipeline.models.estimators import make_estimator
from pipeline.models.fit_arguments import with_coded_class_weight
from pipeline.models.indices import check_estimator
from pipeline.models.skops_files import to_skops
from pipeline.results import SavedStage
from pipeline.stages.as_arrays import are_alike, passes_probe
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind
from pipeline.stages.estimator import exported
from pipeline.stages.fitted_estimator import FittedEstimator
from pipeline.stages.probes import CHANGED
from pipeline.store.arrays import as_npz


class PortableKind(StageKind):
    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return False  # it is fitted as an estimator

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        raise NotImplementedError

    def load(self, context: LoadContext, saved: SavedStage) -> FittedEstimator:
        model = portable.from_arrays(saved.about, saved.arrays)
        if not passes_probe(model, saved):
            raise ValueError(CHANGED)
        return FittedEstimator(context, model, saved.arrays.get("classes"))

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        """As an estimator of the installed scikit-learn. The members of a blend stay arrays."""
        model, stage, schema = self.load(context, saved).estimator, context.stage, context.schema
        if stage.is_builtin(BLEND):
            entry, file = exported(context, saved, as_npz(model.arrays), "npz")
            return entry | {"portable": model.about}, file
        try:
            params = with_coded_class_weight(stage, schema.classes, saved.arrays.get("classes", np.zeros(0, int)))
            blank = make_estimator(stage.name, params, schema.task, schema.n_outputs, seed=0, gpu=False)
            if schema.n_outputs == 1 and "parts" in model.about:  # one quantile
                model = model.parts[0]
            with warnings.catch_warnings(action="ignore"):
                estimator = model.restore(blank)
            check_estimator(estimator)
            if not are_alike(model, estimator, np.random.default_rng(0).normal(size=(64, model.about["features"]))):
                raise ValueError(CHANGED)
        except Exception as error:
            raise InputError(
                f"The installed scikit-learn cannot hold the stored {stage.name} ({describe(error)}). Export it with "
                "the version that `manyfit models list --json` shows. `manyfit predict` works with any."
            ) from None
        return exported(context, saved, to_skops(estimator))


KIND = PortableKind()
