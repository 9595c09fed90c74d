"""A stage's parameters: those that can be set, and the values that a run gives them."""

import inspect
from typing import Any

from pipeline.models.chain import NETWORKS, Stage
from pipeline.models.estimators import make_estimator, params_of
from pipeline.spec.settings import Task
from pipeline.stages.factory import function_of, given_object
from pipeline.training.dense import builtin

ANY_KEYWORD = "**"  # stands for a function's **kwargs
_FROM_THE_DATA = ("n_features", "input_shape", "n_outputs", "categories")


def parameters_of(stage: Stage, task: Task) -> dict[str, Any]:
    """With their defaults, or `inspect.Parameter.empty`. For a user's function, use inside `isolated`."""
    if not stage.takes_params:
        return {}
    if stage.source == "object":
        return params_of(given_object(stage))
    if stage.is_builtin(*NETWORKS):
        return _keywords(getattr(builtin, stage.name), without=("task",))
    if stage.source == "builtin":
        return params_of(make_estimator(stage.name, {}, task, 1, seed=0, gpu=False))
    return _keywords(function_of(stage))


def values_in_use(stage: Stage, task: Task) -> dict[str, Any]:
    """By STAGE.PARAM."""
    if stage.is_builtin("baseline"):  # which has none, and needs no scikit-learn
        return {}
    values = {name: each for name, each in parameters_of(stage, task).items() if each is not inspect.Parameter.empty}
    if stage.source == "builtin":
        values.pop("random_state", None)  # each fit has its own
        if stage.name == "logistic" and "alpha" not in stage.params:  # which C stands in for
            values = {"C": 1.0} | {name: each for name, each in values.items() if name not in ("C", "alpha")}
    values |= stage.params
    return {f"{stage.name}.{name}": _named(each) for name, each in values.items()}


def _named(value: Any) -> Any:
    """A function's text would hold its address, which differs from run to run."""
    return getattr(value, "__name__", value) if callable(value) else value


def _keywords(function: Any, without: tuple[str, ...] = ()) -> dict[str, Any]:
    return {
        ANY_KEYWORD if each.kind == each.VAR_KEYWORD else name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if name not in (*_FROM_THE_DATA, *without) and each.kind != each.VAR_POSITIONAL
    }
