"""Which GPU workers some models need, for `doctor` and `cluster`, which have no table to find that out on."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.base.role import Tag
from pipeline.cluster.gpus.checks import HealthCheck
from pipeline.models.chain import Stage, parse_chain
from pipeline.models.estimators import ESTIMATORS

if TYPE_CHECKING:
    from pipeline.stages.base import StagePlan


class GpuNeeds(NamedTuple):
    tags: set[Tag]
    checks: dict[Tag, HealthCheck]  # of the stages whose library is neither Keras's backend nor cuML
    cudnn: bool


def gpu_needs(models: Sequence[str], inspected: Iterable["StagePlan"] = ()) -> GpuNeeds:
    """Of stages that were `inspected`, and of `models` as far as their imports show. The first library has its way."""
    wanting = [stage for stage in inspected if stage.wants_gpu]
    stages = [stage for text in models for stage in parse_chain(text, Path()).stages]
    found: dict[Tag, HealthCheck | None] = {}
    for tag, check in [*((each.tag, each.gpu_check) for each in wanting), *filter(None, map(_guessed, stages))]:
        found.setdefault(tag, check)
    cudnn = any(getattr(each.cost, "needs_cudnn", False) for each in wanting)
    cudnn = cudnn or any(stage.uses_keras and stage.source != "builtin" for stage in stages)
    return GpuNeeds(set(found), {tag: check for tag, check in found.items() if check}, cudnn)


def _guessed(stage: Stage) -> tuple[Tag, HealthCheck | None] | None:
    if stage.uses_keras:
        return "TRAIN", None
    if "torch" in stage.imports:
        from pipeline.stages import pytorch

        return "TRAIN", pytorch.check_gpu
    if stage.is_builtin("xgboost"):
        from pipeline.stages import xgboost

        return "ESTIMATE", xgboost.check_gpu
    is_cumls = stage.is_builtin(*ESTIMATORS) and ESTIMATORS[stage.name].shared
    return ("ESTIMATE", None) if is_cumls or "cuml" in stage.imports else None
