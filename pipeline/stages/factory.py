"""From a stage's description to the object that it stands for: a network, a transformer or an estimator."""

import copy
import inspect
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pipeline.errors import InputError
from pipeline.messages import nearest
from pipeline.models import user_code
from pipeline.models.chain import NETWORKS, Stage
from pipeline.models.estimators import make_estimator
from pipeline.spec.settings import Task
from pipeline.stages.isolation import precision_of, set_precision

_unpickled = lru_cache(maxsize=16)(pickle.loads)


def given_object(stage: Stage) -> Any:
    """The function or the estimator that the caller passed."""
    return _unpickled(stage.payload)


def maker(
    stage: Stage, input_shape: tuple[int, ...], task: Task, n_outputs: int, *, seed: int = 0, gpu: bool = False
) -> Callable[[], Any]:
    """A function that makes the stage afresh, unfitted. Get it and call it inside `isolated`."""
    if stage.source == "object":
        from sklearn.base import clone

        if not hasattr(given_object(stage), "get_params"):
            return lambda: copy.deepcopy(given_object(stage))
        return lambda: clone(given_object(stage)).set_params(**stage.params)
    if stage.source == "builtin" and stage.name not in NETWORKS:
        return lambda: make_estimator(stage.name, stage.params, task, n_outputs, seed=seed, gpu=gpu)
    offered = offered_arguments(input_shape, n_outputs)
    if stage.source == "function":
        function = given_object(stage)
    elif stage.code:
        function = user_code.find_function(stage.code, stage.name)
    else:
        from pipeline.training.dense import builtin

        function, offered = getattr(builtin, stage.name), {**offered, "task": task}
    arguments, precision = _arguments(function, stage, offered), precision_of(stage)

    def make() -> Any:
        set_precision(precision)  # the last call may have changed it, and each build has a new thread
        return function(**arguments)

    return make


def offered_arguments(input_shape: tuple[int, ...], n_outputs: int) -> dict[str, Any]:
    """What a model's function is given, if it has a parameter of that name."""
    return {"n_features": input_shape[-1] if input_shape else 1, "input_shape": input_shape, "n_outputs": n_outputs}


def _arguments(function: Callable[..., Any], stage: Stage, offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    for key in stage.params:
        if key in offered:
            raise InputError(f"{stage.name}.{key} comes from the data and cannot be set. Remove it.")
        if key not in named and not takes_any:
            hint = nearest(key, [name for name in named if name not in offered]) or "It takes none."
            if key in ("epochs", "batch_size", "patience"):
                hint = f"Use --{key.replace('_', '-')}."
            raise InputError(f"{stage.name} has no parameter {key!r}. {hint}")
    arguments = {key: value for key, value in offered.items() if key in named} | dict(stage.params)
    for name, parameter in named.items():
        if name not in arguments and parameter.default is parameter.empty:
            raise InputError(
                f"{stage.name} needs a value for {name!r}. Give it with --set {stage.name}.{name}=VALUE, or rename it: "
                "a model's function is given n_features, input_shape and n_outputs."
            )
    return arguments
