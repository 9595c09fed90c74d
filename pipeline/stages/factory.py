"""From a stage's description to the object that it stands for: a network, a transformer or an estimator."""

import inspect
import io
import math
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from pipeline.base.messages import nearest, quoted_list
from pipeline.data.dataset import FEATURES, Schema
from pipeline.data.parse.names import folded
from pipeline.errors import InputError
from pipeline.models import user_code
from pipeline.models.chain import NETWORKS, Stage
from pipeline.models.estimator_checks import unfitted
from pipeline.models.estimators import make_estimator, params_of
from pipeline.models.lengths import rounded_rows
from pipeline.spec.settings import Task
from pipeline.spec.training import TrainingSettings
from pipeline.stages.isolation import precision_of, set_precision

_unpickled = lru_cache(maxsize=16)(pickle.loads)


def given_object(stage: Stage) -> Any:
    """The function or the estimator that the caller passed."""
    return _unpickled(stage.payload)


def modules_of(stage: Stage) -> set[str]:
    """The top-level modules that the user's file or object names. Use inside `isolated`."""
    if stage.source not in ("function", "object"):
        return stage.imports
    unpickler = _NotingUnpickler(io.BytesIO(stage.payload))
    unpickler.load()
    return {name.partition(".")[0] for name in unpickler.modules}


class _NotingUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        self.modules.add(module)
        return self._import if name == "subimport" else super().find_class(module, name)  # cloudpickle's, for modules

    def _import(self, module: str) -> Any:
        self.modules.add(module)
        return import_module(module)


class Categories(dict[str, int]):
    """The number of codes of each column, whose name may differ in case and spacing, as an Input's may."""

    def __init__(self, counts: Mapping[str, int], *, otherwise: int | None = None) -> None:
        super().__init__(counts)
        self._otherwise = otherwise

    def __missing__(self, name: str) -> int:
        alike = [count for column, count in self.items() if folded(column) == folded(str(name))]
        if count := next(iter(alike), self._otherwise):
            return count
        raise InputError(
            f'`categories` has no {name!r}. It has the columns of text, and those whose Input has dtype="int32" '
            f"and that are not --raw. {nearest(str(name), self)}"
        )


def maker(
    stage: Stage, offered: Mapping[str, Any], task: Task, *, seed: int = 0, gpu: bool = False
) -> Callable[[], Any]:
    """A function that makes the stage afresh, unfitted. Get it and call it inside `isolated`."""
    if stage.source == "object":
        if stage.params and not hasattr(given_object(stage), "get_params"):
            raise InputError(f"{stage.name} has no get_params, so nothing can be set. Build it in a function.")
        _require_params(stage)
        return partial(_unfitted_with_params, stage)
    if stage.source == "builtin" and stage.name not in NETWORKS:
        outputs, quantiles = offered["n_outputs"], offered.get("quantiles", ())
        return lambda: make_estimator(stage.name, stage.params, task, outputs, seed=seed, gpu=gpu, quantiles=quantiles)
    if stage.source != "builtin":
        function = function_of(stage)
    else:
        from pipeline.training.dense import builtin

        function, offered = getattr(builtin, stage.name), {**offered, "task": task}
    arguments, precision = _arguments(function, stage, offered), precision_of(stage)

    def make() -> Any:
        set_precision(precision)  # the last call may have changed it, and each build has a new thread
        return function(**arguments)

    return make


def _unfitted_with_params(stage: Stage) -> Any:
    estimator = unfitted(given_object(stage))
    if stage.params:
        estimator.set_params(**stage.params)
    return estimator


def _require_params(stage: Stage) -> None:
    """Point from a part's parameter to its full name. Other names are the estimator's to judge: XGBoost takes any."""
    known = params_of(given_object(stage)) if stage.params else {}
    for key in stage.params.keys() - known.keys():
        if full := [f"{stage.name}.{name}" for name in known if name.endswith("__" + key.replace(".", "__"))]:
            raise InputError(f"{stage.name} has no parameter {key!r}. Did you mean {quoted_list(full)}?")


def function_of(stage: Stage) -> Callable[..., Any]:
    """The user's own. Use inside `isolated`."""
    if stage.source == "function":
        return given_object(stage)
    assert stage.code
    return user_code.find_function(stage.code, stage.name)


def requires(stage: Stage, name: str) -> bool:
    """Whether the user's function has such a parameter, with no default and no value set. Use inside `isolated`."""
    parameter = inspect.signature(function_of(stage)).parameters.get(name)
    return bool(parameter and parameter.default is parameter.empty and name not in stage.params)


def steps_for(stage: Stage, rows: int, training: TrainingSettings) -> dict[str, int]:
    """Those that the stage's function cannot be called without. Use inside `isolated`."""
    each = math.ceil(rows / training.batch_size)
    steps = {"steps_per_epoch": each, "total_steps": each * training.epochs}
    if stage.is_builtin("tabular"):
        return {"total_steps": steps["total_steps"], "rows": rounded_rows(rows)}
    is_own = stage.source in ("file", "function")
    return {name: value for name, value in steps.items() if is_own and requires(stage, name)}


def has_own_categories(function: Callable[..., Any]) -> bool:
    """Whether its argument `categories` has a default, and so is a parameter like any other."""
    default = getattr(inspect.signature(function).parameters.get("categories"), "default", None)
    return default is not None and default is not inspect.Parameter.empty


def offered_arguments(input_shape: tuple[int, ...], schema: Schema, *, by_name: bool) -> dict[str, Any]:
    """What a model's function is given, where it has such a parameter. `by_name` if it takes the schema's inputs."""
    offered: dict[str, Any] = {}
    if by_name:
        input_shape = next((each.shape for each in schema.inputs if each.name == FEATURES), (0,))
        counts = {column.name: column.codes for column in schema.features if column.codes}
        counts |= {each.name: each.codes for each in schema.inputs if each.codes}
        offered["categories"] = Categories(counts)
    offered |= {"quantiles": list(schema.quantiles)} if schema.quantiles else {}
    n_features = input_shape[-1] if input_shape else 1
    return {"n_features": n_features, "input_shape": input_shape, "n_outputs": schema.n_outputs, **offered}


def _arguments(function: Callable[..., Any], stage: Stage, offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    if "categories" in stage.params or has_own_categories(function):
        offered = {key: value for key, value in offered.items() if key != "categories"}
    if stage.source != "builtin" and "quantiles" in offered and not requires(stage, "quantiles"):
        offered = {key: value for key, value in offered.items() if key != "quantiles"}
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
                "a model's function is given n_features, input_shape, n_outputs, steps_per_epoch and total_steps, "
                "with --quantiles also quantiles, and with several inputs also categories."
            )
    return arguments
