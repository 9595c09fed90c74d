"""A stage's parameters: those that can be set, and the values that a run gives them."""

import inspect
import re
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from pipeline.base.redaction import names_secret, redacted
from pipeline.models.chain import BLEND, NETWORKS, Stage
from pipeline.models.estimators import make_estimator, params_of
from pipeline.spec.settings import Task
from pipeline.spec.summaries import jsonable
from pipeline.stages.factory import function_of, given_object, has_own_categories
from pipeline.training.dense import builtin

ANY_KEYWORD = "**"  # stands for a function's **kwargs
_FROM_THE_DATA = ("n_features", "input_shape", "n_outputs")
_MOST_ITEMS = 100
_LONGEST_TEXT = 300


def parameters_of(stage: Stage, task: Task) -> dict[str, Any]:
    """With their defaults, or `inspect.Parameter.empty`. For a user's function, use inside `isolated`."""
    if not stage.takes_params or stage.is_builtin(BLEND):
        return {}
    if stage.source == "object":
        return params_of(given_object(stage))
    if stage.is_builtin(*NETWORKS):
        return _keywords(getattr(builtin, stage.name), without=("task", "numbers", "rows", "total_steps", "quantiles"))
    if stage.source == "builtin":
        return params_of(make_estimator(stage.name, {}, task, 1, seed=0, gpu=False))
    return _keywords(function_of(stage))


def values_in_use(stage: Stage, task: Task) -> dict[str, Any]:
    """By STAGE.PARAM, as a summary holds them."""
    if stage.is_builtin("baseline"):  # which has none, and needs no scikit-learn
        return {}
    values = {name: each for name, each in parameters_of(stage, task).items() if each is not inspect.Parameter.empty}
    if stage.source == "builtin":
        values.pop("random_state", None)  # each fit has its own
        if stage.name == "logistic" and "alpha" not in stage.params:  # which C stands in for
            values = {"C": 1.0} | {name: each for name, each in values.items() if name not in ("C", "alpha")}
    values |= stage.params
    return recorded({f"{stage.name}.{name}": each for name, each in values.items()})


def recorded(value: Any, name: Any = "") -> Any:
    """`value` as JSON for a summary, which people pass around. So data and secrets become placeholders."""
    if isinstance(value, str | bytes | int):
        value = redacted(value, name)
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_ITEMS:
        value = value.tolist()
    if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        return jsonable({key: recorded(each, key) for key, each in value.items()})
    if isinstance(value, list | tuple | range) and len(value) <= _MOST_ITEMS:
        return [recorded(each, name) for each in value]
    if value is None or isinstance(value, str | int | float):
        return jsonable(value)
    return _described(value)


def placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _described(value: Any) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    # An estimator's own parameters are listed one by one.
    if not isinstance(value, np.dtype) and (isinstance(value, Sized) or hasattr(value, "get_params")):
        return placeholder(value)
    text = str(value)
    has_address = " at 0x" in text
    has_secret = redacted(text) != text or any(map(names_secret, re.findall(r"(\w+)['\"]?\s*[=:]", text)))
    return placeholder(value) if has_address or has_secret or len(text) > _LONGEST_TEXT else text


def _keywords(function: Any, without: tuple[str, ...] = ()) -> dict[str, Any]:
    without += _FROM_THE_DATA if has_own_categories(function) else (*_FROM_THE_DATA, "categories")
    return {
        ANY_KEYWORD if each.kind == each.VAR_KEYWORD else name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if name not in without and each.kind != each.VAR_POSITIONAL
    }
