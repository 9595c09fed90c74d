"""The record of how a run was set up: its settings, defaults included, and the versions of its libraries."""

import platform
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from pipeline.base.redaction import redacted
from pipeline.execution.experiment import ChainPlan
from pipeline.execution.inspection import library_versions
from pipeline.models.chain import Chain
from pipeline.models.lengths import VALIDATION_SHARE, own_settings
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Cv, Fitting, Searching, Splitting
from pipeline.spec.spaces import TRAINING_SETTINGS
from pipeline.spec.summaries import Setup, jsonable
from pipeline.stages.base import STOPPING
from pipeline.stages.parameters import placeholder, recorded

_NOT_ABOUT_THE_RESULT = {"quiet", "out", "fresh", "store", "dashboard", "scheduler", "cron"}
_DRIVER_LIBRARIES = {"dask", "distributed", "pandas", "pyarrow", "scipy"}


def setup_of(settings: Fitting, chains: Sequence[Chain], plans: Collection[ChainPlan], arguments: Arguments) -> Setup:
    """Settings that are unset, or that play no part, are left out. The rest can be given again as they stand."""
    idle = _idle(settings, plans, arguments)
    idle |= {name for chain in chains for stage in chain.stages for name in own_settings(stage, settings)}
    values = jsonable(_values(settings, chains) | _scaling(settings, chains, plans) | _python_objects(arguments))
    used = {name: value for name, value in values.items() if name not in idle and value not in (None, [], {})}
    libraries = library_versions(_DRIVER_LIBRARIES | {"optuna"} if settings.tune else _DRIVER_LIBRARIES)
    for plan in plans:
        libraries |= plan.libraries
    return {"settings": used, "libraries": {"python": platform.python_version(), **dict(sorted(libraries.items()))}}


def parameters_by_chain(settings: Fitting, plans: Collection[ChainPlan]) -> dict[int, dict[str, Any]]:
    """A setting that `--tune auto` chooses for some networks is not in the run's settings, so the others list it."""
    tuned = [name for name in TRAINING_SETTINGS if any(name in plan.params for plan in plans)]
    found = {}
    for plan in plans:
        kept = {name: getattr(settings, name) for name in tuned if plan.has_epochs and name not in plan.params}
        found[plan.chain] = plan.parameters | kept
    return found


def _values(settings: Fitting, chains: Sequence[Chain]) -> dict[str, Any]:
    spellings = {chain.family or chain.name: chain.spelling for chain in chains}
    values = dict(settings)
    values["model"] = [name if name == each else f"{name}={each}" for name, each in spellings.items()]
    values["set"] = recorded(settings.set)
    values["tune"] = redacted(jsonable(settings.tune))
    if settings.patience:
        values["validation_size"] = settings.validation_size or VALIDATION_SHARE
    if isinstance(settings, Cv):
        values["folds"] = settings.fold_count
        values["grid"] = {name: [recorded(each, name) for each in axis] for name, axis in settings.grid.items()}
    return values


def _scaling(settings: Fitting, chains: Sequence[Chain], plans: Collection[ChainPlan]) -> dict[str, bool | None]:
    """What was done, which by default depends on the models. `scale` is None where no one value would say it."""
    models = [chain for chain in chains if not chain.is_baseline] or chains
    scaled = {settings.scale and not chain.raw for chain in models}
    has_own_columns = settings.data and any(chain.raw for chain in models)
    is_mixed = len(scaled) > 1 or has_own_columns or any(plan.unscaled for plan in plans)
    return {
        "scale": None if is_mixed and not settings.given("scale") else any(scaled),
        "scale_target": settings.scale_target or all(stage.scales_target for each in models for stage in each.stages),
    }


def _python_objects(arguments: Arguments) -> dict[str, Any]:
    """Arguments that stand in for settings. Their values are data, unless they are a splitter or a number of folds."""
    given = {
        "cv": arguments.cv,
        "groups": arguments.groups,
        "weight": arguments.weights,
        "metric": arguments.metrics or None,
    }
    found = {name: placeholder(value) for name, value in given.items() if value is not None}
    if isinstance(arguments.cv, Integral) or hasattr(arguments.cv, "split"):
        found["cv"] = recorded(arguments.cv)
    return found


def _idle(settings: Fitting, plans: Collection[ChainPlan], arguments: Arguments) -> set[str]:
    idle = _NOT_ABOUT_THE_RESULT | Searching.model_fields.keys() - settings.method.keys()
    idle |= {name for plan in plans for name in plan.params} | set(settings.tune)
    if plans and not any(plan.has_epochs for plan in plans):
        idle |= {"engine", *settings.affecting("networks")} - {"backend"}
    if any(stage.stops_early for plan in plans for stage in plan.stages):
        idle -= set(STOPPING)
    idle |= {name for name in ("shuffle", "pooled") if not getattr(settings, name, False)}
    if isinstance(settings, Cv):
        idle |= Splitting.model_fields.keys() - (_splitting_in_use(settings) if arguments.cv is None else ())
    return idle


def _splitting_in_use(settings: Cv) -> Collection[str]:
    if settings.splits_file:
        return ["splits_file"]
    if settings.time:
        return ["folds", "gap", *["test_size"] * bool(settings.test_periods)]
    return ["folds", "repeats"] if settings.fold_count else ["splits", "test_size"]
