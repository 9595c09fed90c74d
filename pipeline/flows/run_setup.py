"""The record of how a run was set up: its settings, defaults included, and the versions of its libraries."""

import platform
from collections.abc import Collection, Sequence

from pipeline.execution.experiment import ChainPlan
from pipeline.execution.inspection import library_versions
from pipeline.models.chain import Chain
from pipeline.records import Setup, jsonable
from pipeline.spec.settings import Cv, Fitting, Searching, Splitting

_NOT_ABOUT_THE_RESULT = {"quiet", "out", "fresh", "store", "dashboard", "scheduler", "cron"}
_DRIVER_LIBRARIES = {"dask", "distributed", "pandas", "pyarrow", "scipy"}


def setup_of(
    settings: Fitting, chains: Sequence[Chain], plans: Sequence[ChainPlan], *, has_own_splits: bool = False
) -> Setup:
    """Settings that are unset, or that play no part, are left out. The rest can be given again as they stand."""
    values = dict(settings)
    idle = _NOT_ABOUT_THE_RESULT | Searching.model_fields.keys() - settings.method.keys()
    idle |= {name for plan in plans for name in plan.params} | set(settings.tune)
    if plans and not any(plan.has_epochs for plan in plans):
        idle |= {"engine", *settings.affecting("networks")} - {"backend"}
    if isinstance(settings, Cv):
        values["folds"] = settings.fold_count
        idle |= Splitting.model_fields.keys() - (() if has_own_splits else _splitting_in_use(settings))
    if not settings.given("scale"):  # by default it depends on the model
        idle.add("scale")
    if not settings.given("model"):
        values["model"] = [chain.name for chain in chains]
    used = {name: value for name, value in jsonable(values).items() if name not in idle and value not in (None, [], {})}
    libraries = library_versions(_DRIVER_LIBRARIES | {"optuna"} if settings.tune else _DRIVER_LIBRARIES)
    for plan in plans:
        libraries |= plan.libraries
    return {"settings": used, "libraries": {"python": platform.python_version(), **dict(sorted(libraries.items()))}}


def _splitting_in_use(settings: Cv) -> Collection[str]:
    if settings.splits_file:
        return ["splits_file"]
    if settings.time:
        return ["folds", "gap"]
    return ["folds", "repeats"] if settings.fold_count else ["splits", "test_size"]
