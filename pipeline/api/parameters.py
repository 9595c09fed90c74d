"""An estimator's keywords: which are settings, and which belong to a stage of its model."""

import inspect
from collections.abc import Mapping
from typing import Any

from pipeline.errors import InputError
from pipeline.models.chain import Chain, Stage
from pipeline.models.estimators import ESTIMATORS
from pipeline.models.lengths import own_settings
from pipeline.spec.settings import Columns, Cv, Modelling, Task
from pipeline.spec.sources import instead_of
from pipeline.stages.isolation import isolated
from pipeline.stages.parameters import ANY_KEYWORD, parameters_of

_NOT_FOR_ONE_FIT = {"model", "metric", "fit_timeout", "target", "task"}
SETTINGS = {*Modelling.model_fields, *Columns.model_fields, "backend", "missing", "decimal", "date_format"}
SETTINGS -= _NOT_FOR_ONE_FIT
_SHOWN = ("epochs", "batch_size", "patience", "validation_size", "seed", "scale_target", "log_target", "engine")
_SHARED = ("epochs", "batch_size", "seed")  # a builder that names one of these means the same by it


class Parameters:
    """A stage's parameter is called `width` or `model__width` or, in a chain, `STAGE__width`."""

    def __init__(self, chain: Chain, task: Task, backend: str) -> None:
        self._stages = {stage.name: _parameters_of(stage, task, backend) for stage in chain.stages}
        self._settings = {name: Modelling.model_fields[name].default for name in _SHOWN}
        self._settings |= {name: None for stage in chain.stages for name in own_settings(stage, Modelling())}

    def defaults(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for stage, own in self._stages.items():
            prefix = f"{stage}__" if len(self._stages) > 1 else ""
            found |= {prefix + name: value for name, value in own.items() if value is not inspect.Parameter.empty}
        return self._settings | found | {name: self._settings[name] for name in _SHARED}

    def split(self, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings, and the stages' parameters by STAGE.PARAM."""
        settings, parameters = {}, {}
        for name, value in keywords.items():
            key = self._key(name)
            if key:
                parameters[key] = value
            is_default = name in _SHOWN and repr(value) == repr(self._settings[name])
            if name in SETTINGS and (not key or name in _SHARED) and not is_default:
                settings[name] = value
        return settings, parameters

    def _key(self, name: str) -> str | None:
        """None for a setting."""
        prefix, _, own = name.partition("__")
        stages = self._stages
        if own and prefix in stages:
            stages, name = {prefix: stages[prefix]}, own
        elif own and prefix == "model":
            name = own
        takers = [stage for stage, names in stages.items() if name in names]
        if not takers and (own or name not in Cv.model_fields):
            takers = [stage for stage, names in stages.items() if ANY_KEYWORD in names]
        if len(takers) > 1:
            raise InputError(f"Several stages take {name!r}. Say which, as in {takers[0]}__{name}.")
        if takers or (name in SETTINGS and not own):
            return f"{takers[0]}.{name}" if takers else None
        if name in Cv.model_fields and not own:
            raise InputError(f"An estimator makes one fit, in this process, so {name}= would do nothing. Remove it.")
        known = [*(each for names in stages.values() for each in names), *sorted(SETTINGS)]
        raise InputError(f"There is no setting or parameter {name!r}. {instead_of(name, known)}")


def _parameters_of(stage: Stage, task: Task, backend: str) -> dict[str, Any]:
    if stage.is_builtin(*ESTIMATORS):  # whose defaults are its library's to change
        names = [*parameters_of(stage, task), *ESTIMATORS[stage.name].keywords]
        return dict.fromkeys(names, inspect.Parameter.empty)
    if stage.source not in ("file", "function"):
        return parameters_of(stage, task)
    with isolated(stage, backend):
        return parameters_of(stage, task)
