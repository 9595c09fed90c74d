"""From the Python objects that stand for models to chains."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cluster.serialization import pack
from pipeline.errors import InputError, describe
from pipeline.models.chain import Chain, Stage, parse_chain
from pipeline.models.source_capture import capture
from pipeline.spec.settings import Task
from pipeline.stages.isolation import sklearn_settings
from pipeline.stages.parameters import placeholder


def chains_from(model: Any, *, for_store: bool = False) -> list[Chain]:
    """A list or a dict holds several models, and a tuple the stages of one."""
    if isinstance(model, Mapping):
        return [replace(_chain(each, for_store), name=str(name)) for name, each in model.items()]
    chains = [_chain(each, for_store) for each in (model if isinstance(model, list) else [model])]
    if repeated := [name for name, count in Counter(chain.name for chain in chains).items() if count > 1]:
        raise InputError(f"Two models are called {repeated[0]!r}. Give them as a dict, each under its own name.")
    return chains


def name_of(given: Any) -> str:
    """A function's name, through `functools.partial`, or else the name of an object's class."""
    return getattr(getattr(given, "func", given), "__name__", type(given).__name__).strip("<>")


def task_of(model: Any) -> Task | None:
    """What the first estimator among the models says that it does."""
    if isinstance(model, Mapping | list | tuple):
        return next(filter(None, map(task_of, model.values() if isinstance(model, Mapping) else model)), None)
    if isinstance(model, type) or not hasattr(model, "__sklearn_tags__"):
        return None
    tasks: dict[str, Task] = {"classifier": "classification", "regressor": "regression"}
    try:
        return tasks.get(model.__sklearn_tags__().estimator_type)
    except AttributeError:  # a part of it does not inherit scikit-learn's tags
        return None


def _chain(model: Any, for_store: bool) -> Chain:
    if isinstance(model, str | Path):
        return parse_chain(str(model), Path())
    if isinstance(model, tuple) and model:
        parts = [_chain(part, for_store) for part in model]
        stages = tuple(stage for part in parts for stage in part.stages)
        return Chain("+".join(part.name for part in parts), stages, spelling="+".join(part.spelling for part in parts))
    stage = _stage(model, for_store)
    return Chain(stage.name, (stage,), spelling=placeholder(model))


def _stage(model: Any, for_store: bool) -> Stage:
    if any(kind.__module__.startswith("keras.") and kind.__name__ == "Model" for kind in type(model).__mro__):
        raise InputError(
            "Every fit needs a new network, so pass the function that builds and compiles it, without calling it."
        )
    is_estimator = hasattr(model, "fit") and not inspect.isclass(model)
    if not is_estimator and not callable(model):
        raise InputError(f"A model is a name, a function or an estimator, not {model!r}.")
    name = name_of(model)
    try:
        payload = pack(model)
    except Exception as error:  # pickling runs the user's code
        raise InputError(
            f"{name} cannot be sent to the workers ({describe(error)}). Create such objects inside the function."
        ) from None
    if is_estimator:
        return Stage(name, "object", payload=payload, sklearn=sklearn_settings())
    code = capture(model) if for_store else None
    return Stage(name, "function", code=code, payload=payload, sklearn=sklearn_settings())
