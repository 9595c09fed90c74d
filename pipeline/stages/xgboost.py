"""The built-in `xgboost`: on the GPU if its build has CUDA, and stored as XGBoost's own file, which needs no trust."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.role import current_role
from pipeline.errors import InputError, gist
from pipeline.models.boosters import Validation, stopping_arguments, stops_by_itself
from pipeline.models.chain import Stage
from pipeline.results import Prediction, SavedStage
from pipeline.stages.base import (
    EstimatorCost,
    FitContext,
    FitData,
    FittedStage,
    LoadContext,
    StageKind,
    StagePlan,
    exported_with,
)
from pipeline.stages.device_check import difference_on_gpu
from pipeline.stages.neural import check_probe
from pipeline.stages.sample import Sample
from pipeline.training.forms import probe_rows

_BYTES_FOR_A_CELL = 16  # on a GPU: its copy, its bin, and the sort that finds the bins
_CLASS_OBJECTIVES = ("binary:logistic", "multi:softprob")


@dataclass(eq=False)
class FittedBooster(FittedStage):
    file: bytes
    about: dict[str, Any]
    on_gpu: bool = False
    library = "xgboost"

    def __post_init__(self) -> None:
        self.apply = _booster(bytearray(self.file), self.about, None)

    def predict(self, x: Any) -> Prediction:
        output = self.apply(x)
        return Prediction(output.argmax(axis=1), output) if self.about["classes"] else Prediction(output)

    def save(self) -> SavedStage:
        probe = self.apply(probe_rows(tuple(self.about["input_shape"]), self.about["input_type"]))
        return SavedStage(self.about, {"probe": probe}, {"ubj": self.file})


class XgboostKind(StageKind):
    takes_weights = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin("xgboost")

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        import xgboost

        params = context.stage.params
        if "device" in params:
            raise InputError("xgboost.device cannot be set. Use --gpus.")
        if context.schema.classes and params.get("objective", _CLASS_OBJECTIVES[0]) not in _CLASS_OBJECTIVES:
            raise InputError("For classes, xgboost must give probabilities. Leave out xgboost.objective.")
        if np.size(params.get("quantile_alpha", 0.5)) > 1:
            raise InputError("xgboost.quantile_alpha must be one quantile. For several, use --quantiles.")
        brief = replace(
            context, stage=replace(context.stage, params={**params, "n_estimators": 1, "early_stopping_rounds": None})
        )
        self.fit(brief, self.training_data(context, sample.x, sample.rows, 0)[0])
        sample.libraries.add("xgboost")
        obstacle = "" if xgboost.build_info()["USE_CUDA"] else "its build has no CUDA. Run `pip install xgboost`"
        cost = EstimatorCost("xgboost", math.prod(sample.x.shape[1:]))
        stops_early = bool(context.settings.patience) or stops_by_itself(built)
        plan = StagePlan("ESTIMATE", not obstacle, obstacle, is_checked_on_gpu=True, gpu_check=check_gpu)
        return replace(plan, stops_early=stops_early, cost=cost)

    def check_on_gpu(self, context: FitContext, data: FitData) -> str:
        return difference_on_gpu(self, context, data, has_trees=True)

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        x, on_gpu = np.asarray(data.x).reshape(len(data.y), -1), context.plan.device == "GPU"
        if on_gpu and x.size * _BYTES_FOR_A_CELL > (current_role().estimator_memory or math.inf):
            raise MemoryError  # XGBoost has no cap of its own
        estimator = context.with_encoded_columns().builder(x.shape[1:], seed=data.seed)()
        estimator.set_params(device="cuda" if on_gpu else "cpu")
        # It wants the codes 0, 1, 2, ... without a gap.
        present, y = np.unique(data.y, return_inverse=True) if context.schema.classes else (np.empty(0), data.y)
        if len(present) == 2 and context.schema.positive == 0 and "scale_pos_weight" in context.stage.params:
            present, y = present[::-1], 1 - y  # it weighs the code 1
            if directions := estimator.monotone_constraints:
                estimator.set_params(monotone_constraints=tuple(-each for each in directions))
        if len(present) == 1:
            estimator.set_params(base_score=0.5)
        booster = _fitted(context, estimator, replace(data, x=x, y=y))
        about = {"classes": len(context.schema.classes), "present": present.tolist()}
        about |= {"input_shape": list(x.shape[1:]), "input_type": "float64"}
        if not math.isnan(missing := estimator.missing):
            about["missing"] = missing
        return FittedBooster(bytes(booster.save_raw("ubj")), about, on_gpu)

    def load(self, context: LoadContext, saved: SavedStage) -> FittedStage:
        fitted = FittedBooster(saved.files["ubj"], saved.about)
        check_probe(fitted, saved)
        return fitted

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        form = "probabilities" if context.schema.classes else "values"
        return exported_with(_booster, f"{context.index}.ubj", form, **saved.about), saved.files["ubj"]


def _fitted(context: FitContext, estimator: Any, data: FitData) -> Any:
    """Its booster, without any trees past the best."""
    if not context.plan.stops_early:
        return estimator.fit(data.x, data.y, sample_weight=data.weights).get_booster()
    held = context.validation_rows(data)
    train, watched = data.take(~held), data.take(held)
    stopping = stopping_arguments(
        estimator, context.settings.patience, Validation(watched.x, watched.y, watched.weights)
    )
    estimator.fit(train.x, train.y, sample_weight=train.weights, **stopping)
    booster = estimator.get_booster()
    return booster if estimator.booster == "gblinear" else booster[: estimator.best_iteration + 1]


def _booster(file: Path | bytearray, entry: dict[str, Any], build: Any) -> Callable[[Any], Any]:
    import numpy as np
    import xgboost

    booster = xgboost.Booster(model_file=file)

    def apply(x: Any) -> Any:
        rows = xgboost.DMatrix(np.asarray(x), missing=entry.get("missing", np.nan))
        output = booster.predict(rows).reshape(len(x), -1).astype(float)
        if not entry["classes"]:
            return output
        output = np.hstack([1 - output, output]) if output.shape[1] == 1 else output
        probabilities = np.zeros((len(x), entry["classes"]))
        probabilities[:, entry["present"]] = output[:, : len(entry["present"])]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    return apply


@cache
def check_gpu() -> None:
    """Without a usable GPU, XGBoost only warns, and carries on with the CPU."""
    import xgboost

    x = np.arange(8.0).reshape(4, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        booster = xgboost.train({"device": "cuda"}, xgboost.DMatrix(x, x[:, 0]), 1)
    if '"device":"cuda' not in booster.save_config().replace(" ", ""):
        cause = gist(Warning(caught[0].message)) if caught else "it used the CPU"
        raise RuntimeError(f"XGBoost cannot use the GPU ({cause}). Check the driver with `nvidia-smi`")


KIND = XgboostKind()
