"""Whether an object with `fit` will train as we call it, `fit(X, y)` on a new copy."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models.boosters import library_of
from pipeline.models.estimators import params_of, steps_of
from pipeline.models.rapids import uses_cuml
from pipeline.spec.settings import Task

_PASS_THE_BUILDER = "Pass the function that builds and compiles a Keras 3 model (`import keras`), without a wrapper."


def parts_of(estimator: Any) -> list[Any]:
    """The estimator and those inside it, such as the steps of a Pipeline."""
    params = params_of(estimator)
    inner = [value for value in params.values() if hasattr(value, "fit") and not isinstance(value, type)]
    return [estimator, *inner]


def check_protocol(name: str, built: Any, task: Task, *, last: bool) -> None:
    """Refuse what is not an estimator or a transformer for this task, however much it looks like one."""
    for part in parts_of(built):
        if _epochs_by_default(part) in (0, 1) and not hasattr(part, "get_params"):
            kind = f"{type(part).__module__.partition('.')[0]}'s {type(part).__name__}"
            raise InputError(
                f"{name} holds {kind}, which is neither a Keras 3 model that we train nor an estimator: "
                f"its fit(X, y) would stop after one epoch. {_PASS_THE_BUILDER}"
            )
    needed = ("fit", "predict") if last else ("fit_transform", "transform")
    final = type(steps_of(built)[-1][1])  # a stacking ensemble has `predict` only once it is fitted
    if isinstance(built, type) or not all(hasattr(built, method) or hasattr(final, method) for method in needed):
        wanted = "an estimator, which has fit and predict" if last else "a transformer, which has fit_transform"
        found = "nothing" if built is None else f"a {type(built).__name__}"
        raise InputError(f"{name} returned {found}. Return a compiled Keras model or {wanted}.")
    tags = None
    with suppress(AttributeError):  # it, or a part of it, does not inherit scikit-learn's tags
        tags = built.__sklearn_tags__()
    if tags and tags.input_tags.pairwise:
        raise InputError(
            f"{name} takes a precomputed kernel or distance matrix, whose columns would have to be split as its rows "
            "are. Give it the features, and the kernel or metric as a function."
        )
    does = tags and tags.estimator_type
    if last and does and does != {"regression": "regressor", "classification": "classifier"}[task]:
        raise InputError(f"{name} gives a {does}, but the task is {task}. Change it, or set --task.")


def unfitted(original: Any) -> Any:
    """A copy with the same parameters. CatBoost copies a list that it is given, so scikit-learn cannot clone it."""
    from sklearn.base import clone

    if library_of(original) == "catboost":
        return type(original)(**copy.deepcopy(original.get_params()))
    # A clone of some of cuML's transformers loses parameters.
    if not hasattr(original, "get_params") or "catboost" in map(library_of, parts_of(original)) or uses_cuml(original):
        return copy.deepcopy(original)
    return clone(original)


def check_clone(name: str, original: Any) -> None:
    """Each fit gets a clone of the user's object, so cloning must keep its parameters."""
    copied = params_of(unfitted(original))
    for key, value in params_of(original).items():
        if value is not None and copied.get(key) is None and hasattr(original, "__sklearn_clone__"):
            raise InputError(
                f"Cloning {name} drops its {key}, so it would not train as you set it up. {_PASS_THE_BUILDER} "
                "Or pass a function that returns the estimator."
            )


def check_parameters(name: str, estimator: Any) -> None:
    """scikit-learn checks parameters at the start of `fit`, before it looks at the data."""
    try:
        getattr(estimator, "estimator", estimator).fit(None, None)
    except Exception as error:
        if type(error).__name__ == "InvalidParameterError":
            raise InputError(f"{name}: {error} Correct its value in --set, --grid or --tune.") from None


def counts_its_own_epochs(estimator: Any) -> bool:
    """Whether it trains a network by itself, as SciKeras and skorch do, beyond the reach of --epochs."""
    for part in parts_of(estimator):
        params = params_of(part)
        if {"epochs", "max_epochs", "fit_kwargs"} & params.keys() or _epochs_by_default(part):
            return True
    return False


def shares_state(one: Any, other: Any) -> bool:
    """Whether two results of a function have an estimator or a generator in common, which one fit would change."""
    return bool({id(part) for part in _stateful(one)} & {id(part) for part in _stateful(other)})


def fingerprint(estimator: Any) -> str:
    """A digest of the unfitted estimator. Empty if it cannot be pickled, as with a lambda."""
    import joblib

    with suppress(Exception):
        return joblib.hash(estimator)
    return ""


def _stateful(estimator: Any) -> Iterator[Any]:
    yield from parts_of(estimator)
    params = params_of(estimator).values()
    yield from (value for value in params if isinstance(value, np.random.RandomState | np.random.Generator))


def _epochs_by_default(thing: Any) -> Any:
    try:
        return inspect.signature(thing.fit).parameters["epochs"].default
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
