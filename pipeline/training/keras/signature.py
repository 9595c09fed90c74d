"""A digest of everything about a model that a trace freezes, so that equal digests may share one program.

`get_config` is not enough: it misses the array inside a `Lambda`, a closure, and an adapted `Normalization`.
So this walks the objects themselves. It leaves out only what Keras itself put there and keeps out of the computation,
and an object that it cannot see into equals no other.
"""

import hashlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np

from pipeline.base.installed import is_installed
from pipeline.training.keras.introspection import is_stock

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_FRAMEWORKS = frozenset({"builtins", "jax", "jaxlib", "keras", "numpy", "pipeline", "tensorflow", "typing"})
_KERAS_OBJECTS = (keras.Operation, keras.Optimizer, keras.Loss, keras.Metric, keras.KerasTensor)
_STATELESS = (keras.random.SeedGenerator, logging.Logger, type(threading.Lock()), type(threading.RLock()))
# Caches, and what only fitting fills in, by the class of Keras's that sets them. On others they are the user's.
_BOOKKEEPING = {
    object: """_tracker _self_setattr_tracking _self_unconditional_checkpoint_dependencies _self_update_uid
        _self_unconditional_dependency_names _self_unconditional_deferred_dependencies _self_name_based_restores
        _self_saveable_object_factories""",
    keras.KerasTensor: "name _keras_history",
    keras.Operation: "_auto_config _inbound_nodes _outbound_nodes",
    keras.Layer: """build build_from_config quantize built _called _lock _path _parent_path _tracked _call_signature
        _build_shapes_dict _losses _loss_ids _losses_override""",
    keras.Function: "_nodes _operations_by_depth",
    keras.Model: """_compile_loss _compile_metrics _compiled_trainable_state _loss_tracker _jit_compile stop_training
        train_function test_function predict_function _eval_epoch_iterator _distribute_strategy _jax_state
        _jax_state_synced _trainable_variable_shardings _non_trainable_variable_shardings
        _optimizer_variable_shardings _metrics_variable_shardings""",
    keras.Optimizer: "built _lock _distribution_strategy _trainable_variables_indices _weight_decay_by_var_key",
}


def signature(model: Any) -> str:
    """The same text for two builds exactly when they differ at most in the values of their variables."""
    return Walk(model).digest()


class Walk:
    def __init__(self, start: Any) -> None:
        self._positions = {id(variable): place for place, variable in enumerate(getattr(start, "variables", ()))}
        self._counters = {id(variable) for variable in getattr(start, "metrics_variables", ())}
        self._numbers: dict[int, tuple[int, Any]] = {}  # holds the objects, so that no id is used twice
        self._pending: deque[Any] = deque()
        self._refer(start)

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
        if isinstance(value, _STATELESS):
            return None
        if isinstance(value, keras.DTypePolicy):
            return value.name
        if isinstance(value, ModuleType) and not _is_users(value):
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
        elif isinstance(thing, keras.Initializer):  # without the seed that it drew for itself
            yield type(thing), *(item for item in vars(thing).items() if item[0] != "seed")
        elif isinstance(thing, np.ndarray) or keras.ops.is_tensor(thing):
            yield _contents(thing)
        elif hasattr(type(thing), "resource_handle") and hasattr(thing, "export"):  # a lookup table of TensorFlow's
            keys, values = (tensor.numpy() for tensor in thing.export())
            yield _contents(np.sort(keys)), _contents(values[np.argsort(keys)]), getattr(thing, "default_value", None)
        else:
            yield from _python_parts(thing)


def _is_users(module: ModuleType) -> bool:
    if type(module) is not ModuleType or module.__name__.partition(".")[0] in _FRAMEWORKS:
        return False
    return module.__name__ == "__main__" or not is_installed(vars(module).get("__file__") or "")


@cache
def _bookkeeping(kinds: tuple[type, ...]) -> frozenset[str]:
    return frozenset(name for kind in kinds for name in _BOOKKEEPING[kind].split())


def _keras_parts(thing: Any) -> Iterator[Any]:
    yield type(thing)
    skipped = _bookkeeping(tuple(kind for kind in _BOOKKEEPING if isinstance(thing, kind)))
    stock, is_optimizer = is_stock(thing), isinstance(thing, keras.Optimizer)
    for name, value in vars(thing).items():
        if name in skipped or (is_optimizer and _is_state(value)) or isinstance(value, keras.callbacks.History):
            continue
        # Keras's own layers use these only to make their variables.
        if stock and (isinstance(value, keras.Initializer) or (name == "seed" and hasattr(thing, "seed_generator"))):
            continue
        yield name
        if name == "_compile_config":  # Keras's own choice of XLA follows the device, and binds no other engine
            value = {key: given for key, given in value.config.items() if key != "jit_compile"}
        yield value


def _is_state(value: Any) -> bool:
    return all(isinstance(item, keras.Variable) for item in (value if isinstance(value, list) else [value]))


def _python_parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, type):
        yield thing.__module__ if in_library(thing) else None, thing.__qualname__
        if not in_library(thing) or "<locals>" in thing.__qualname__:
            yield thing.__bases__
            yield from (item for item in sorted(vars(thing).items()) if _is_behaviour(*item))
    elif isinstance(thing, ModuleType):
        yield from (item for item in vars(thing).items() if not item[0].startswith("__"))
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
    else:
        yield type(thing)
        is_plain = hasattr(thing, "__dict__") and type(thing).__module__.partition(".")[0] in _FRAMEWORKS
        if is_plain or not in_library(type(thing)):
            yield from getattr(thing, "__dict__", {}).items()
        if not is_plain:
            yield from _pickled_parts(thing)


def _pickled_parts(thing: Any) -> Iterator[Any]:
    """What pickling would save, which includes state that is no attribute."""
    try:
        reduced = thing.__reduce_ex__(4)
    except Exception:  # whatever its class chooses to raise
        yield id(thing)
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield tuple(part) if isinstance(part, Iterator) else part


def _function_parts(function: FunctionType) -> Iterator[Any]:
    home = function.__globals__.get("__name__")  # `functools.wraps` copies another function's __module__ and name
    yield None if is_users_name(home) else home, function.__qualname__
    if not is_users_name(home) and "<locals>" not in function.__code__.co_qualname:
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None
    if is_users_name(home):
        names = list(dict.fromkeys(_names(function.__code__)))
        for name in names:
            yield from _used_parts(function.__globals__.get(name, _imported_inside(name)), names, set())


def _imported_inside(name: str) -> ModuleType | None:
    """The user's module of this name, which a function may import for itself."""
    module = sys.modules.get(name)
    return module if module and _is_users(module) else None


def _used_parts(value: Any, names: list[str], visited: set[int]) -> Iterator[Any]:
    """A global, or of a user's module only the attributes that the code names."""
    if not (isinstance(value, ModuleType) and _is_users(value)):
        yield value
    elif id(value) not in visited:
        visited.add(id(value))
        for name in names:
            yield from _used_parts(vars(value).get(name), names, visited)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_behaviour(name: str, value: Any) -> bool:
    return name != "_abc_impl" and (not name.startswith("__") or isinstance(value, FunctionType))


def in_library(thing: Any) -> bool:
    return not is_users_name(thing.__module__)


def is_users_name(module: str | None) -> bool:
    """A module that is not loaded here was sent by value, which only the user's are."""
    if (module or "").partition(".")[0] in _FRAMEWORKS:
        return False
    return module not in sys.modules or _is_users(sys.modules[module])


def _contents(tensor: Any) -> tuple[Any, ...]:
    try:
        array = np.asarray(tensor if isinstance(tensor, np.ndarray) else keras.ops.convert_to_numpy(tensor))
    except Exception:  # a handle to some resource, or a tensor left over from a trace
        return (id(tensor),)
    if array.dtype == object:
        return tuple(array.flat)
    return array.shape, array.dtype.name, hashlib.blake2b(array.tobytes(), digest_size=16).hexdigest()
