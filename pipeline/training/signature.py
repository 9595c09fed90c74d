"""A digest of everything about a model that a trace freezes, so that equal digests may share one program.

`get_config` is not enough: it misses the array inside a `Lambda`, a closure, and an adapted `Normalization`.
So this walks the objects themselves, and leaves out only what is known not to reach the computation.
"""

import hashlib
import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np

ENCODING = "encoding"

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LIBRARIES = frozenset({"builtins", "jax", "jaxlib", "keras", "numpy", "scipy", "tensorflow", "typing"})
_KERAS_OBJECTS = (keras.Operation, keras.Optimizer, keras.Loss, keras.Metric, keras.KerasTensor)
# Generated names, caches, and what only fitting fills in.
_BOOKKEEPING = re.compile(
    r"_?(name|path|parent_path|output_names|history|built|called|lock|tracker|stop_training|auto_config)"
    r"|_(in|out)bound_nodes|_nodes|_keras_history|_operations_by_depth|_call_signature|_build_shapes_dict"
    r"|_compile_(loss|metrics)|_compiled_trainable_state|_loss_tracker|_losses|_loss_ids|_losses_override"
    r"|(train|test|predict)_function|_eval_epoch_iterator|_jax_state\w*|_jit_compile|_\w+_shardings"
    r"|_distribut\w+_strategy|_self_\w+|_tracked|_trainable_variables_indices|_weight_decay_by_var_key"
    r"|build|build_from_config|quantize|_?seed|_?seed_generators?"
)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
_is_bookkeeping: dict[str, bool] = {}


def signature(model: keras.Model) -> str:
    """The same text for two builds exactly when they differ at most in the values of their variables."""
    return _Walk(model).digest()


class _Walk:
    def __init__(self, model: keras.Model) -> None:
        self._positions = {id(variable): place for place, variable in enumerate(model.variables)}
        self._counters = {id(variable) for variable in model.metrics_variables}
        self._numbers: dict[int, tuple[int, Any]] = {}  # holds the objects, so that no id is used twice
        self._pending: deque[Any] = deque()
        self._refer(model)

    def digest(self) -> str:
        described = []
        while self._pending:
            thing = self._pending.popleft()
            described.append([self._refer(part) for part in self._parts(thing)])
        return hashlib.blake2b(repr(described).encode(), digest_size=16).hexdigest()

    def _refer(self, value: Any) -> Any:
        """Plain data as itself, and an object as its number in the walk."""
        if type(value) in _SCALARS:
            return value
        if isinstance(value, tuple):
            return tuple(self._refer(item) for item in value)
        if isinstance(value, (keras.Initializer, keras.random.SeedGenerator, logging.Logger)):
            return None
        if isinstance(value, keras.DTypePolicy):
            return value.name
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, (np.generic, np.dtype)):
            return repr(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbers), value
            self._pending.append(value)
        return [self._numbers[id(value)][0]]

    def _parts(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, list):
            yield from thing
        elif isinstance(thing, Mapping):
            yield from thing.items()
        elif isinstance(thing, (set, frozenset)):
            yield from sorted(thing, key=repr)
        elif isinstance(thing, keras.Variable):
            yield self._positions.get(id(thing)), tuple(thing.shape), thing.dtype, thing.trainable
            yield thing.regularizer, thing.constraint
            if id(thing) not in self._positions and id(thing) not in self._counters:
                yield _contents(thing)
        elif isinstance(thing, _KERAS_OBJECTS):
            yield from _keras_parts(thing)
        elif isinstance(thing, np.ndarray) or keras.ops.is_tensor(thing):
            yield _contents(thing)
        else:
            yield from _python_parts(thing)


def _keras_parts(thing: Any) -> Iterator[Any]:
    yield type(thing), getattr(thing, "name", None) == ENCODING
    is_optimizer = isinstance(thing, keras.Optimizer)
    for name, value in vars(thing).items():
        if name not in _is_bookkeeping:
            _is_bookkeeping[name] = bool(_BOOKKEEPING.fullmatch(name))
        if _is_bookkeeping[name] and (name != "seed" or hasattr(thing, "seed_generator")):
            continue
        if not (is_optimizer and _is_state(value)):
            yield name
            yield value


def _is_state(value: Any) -> bool:
    return all(isinstance(item, keras.Variable) for item in (value if isinstance(value, list) else [value]))


def _python_parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, type):
        yield thing.__qualname__
        if not _in_library(thing):
            yield thing.__bases__
            yield from (item for item in sorted(vars(thing).items()) if _is_behaviour(*item))
    elif isinstance(thing, FunctionType):
        yield from _function_parts(thing)
    elif isinstance(thing, CodeType):
        yield thing.co_code, thing.co_consts, thing.co_names
    elif isinstance(thing, MethodType):
        yield thing.__func__, thing.__self__
    elif isinstance(thing, partial):
        yield thing.func, thing.args, thing.keywords
    elif isinstance(thing, property):
        yield thing.fget
    elif hasattr(thing, "__wrapped__"):  # tf.function, jax.jit, staticmethod
        yield thing.__wrapped__
    elif hasattr(thing, "__dict__"):
        yield type(thing)
        yield from vars(thing).items()
    else:
        yield _ADDRESS.sub("", repr(thing))
        yield from (getattr(thing, name, None) for name in getattr(thing, "__slots__", ()))


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    if _in_library(function) and "<locals>" not in function.__qualname__:
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None
    if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_behaviour(name: str, value: Any) -> bool:
    return name != "_abc_impl" and (not name.startswith("__") or isinstance(value, FunctionType))


def _in_library(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] in _LIBRARIES


def _contents(tensor: Any) -> tuple[Any, ...]:
    array = tensor if isinstance(tensor, np.ndarray) else keras.ops.convert_to_numpy(tensor)
    array = np.asarray(array)
    if array.dtype == object:
        return tuple(array.flat)
    return array.shape, array.dtype.name, hashlib.blake2b(array.tobytes(), digest_size=16).hexdigest()
