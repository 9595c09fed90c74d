"""What a user's function can reach before it is called, through its code, its globals and its closure."""

import dis
import gc
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras

from pipeline.training.keras.signature import Walk, in_library, is_users_name

_PURE_LIBRARIES = {"abc", "builtins", "collections", "functools", "keras", "math", "numpy", "tensorflow", "typing"}
_IMPURE_NAMES = {"random", "open", "print", "input", "eval", "exec", "next", "globals", "id", "hash", "__import__"}


def keras_objects_in(function: Any, other_kinds: tuple[type, ...] = ()) -> list[Any]:
    """The layers and metrics among it."""
    return _Search(function).found((keras.Layer, keras.Metric, *other_kinds))


def memory_of(source: Any) -> str | None:
    """A digest of all that these functions and values could remember. None if they may also look outside."""
    try:
        return _Inventory(source).digest()
    except _LooksOutside:
        return None


class _Search(Walk):
    """Follows code and plain containers, and so never looks into a table that the function also uses."""

    def found(self, kinds: tuple[type, ...]) -> list[Any]:
        found = []
        while self._pending:
            thing = self._pending.popleft()
            if isinstance(thing, kinds):
                found.append(thing)
            elif hasattr(type(thing), "cache_info"):  # functools.cache, which may hold a pretrained model
                self._refer(tuple(part for part in gc.get_referents(thing) if not isinstance(part, type)))
            elif isinstance(thing, list | dict | FunctionType | MethodType | partial | ModuleType):
                self._refer(tuple(self._parts(thing)))
            elif not isinstance(thing, type) and not in_library(type(thing)):
                self._refer((*getattr(thing, "__dict__", {}).values(), *vars(type(thing)).values()))
        return found


class _LooksOutside(Exception):
    """At a file, a clock, a random generator, or anything else that is not known to give the same each time."""


class _Inventory(Walk):
    def _refer(self, value: Any) -> Any:
        is_named = isinstance(value, type) or hasattr(value, "__qualname__")
        home = value.__name__ if isinstance(value, ModuleType) else (value if is_named else type(value)).__module__
        _require_pure(home or "builtins")
        return super()._refer(value)

    def _parts(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, CodeType):
            if any(name in _IMPURE_NAMES or name.startswith("load") for name in thing.co_names):
                raise _LooksOutside
            for step in dis.get_instructions(thing):
                if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _PURE_LIBRARIES:
                    raise _LooksOutside
        elif isinstance(thing, keras.Layer | keras.Variable | Iterator) or hasattr(type(thing), "cache_info"):
            raise _LooksOutside
        elif isinstance(thing, FunctionType) and not in_library(thing):
            yield vars(thing)
        yield from super()._parts(thing)


def _require_pure(module: str) -> None:
    parts = module.split(".")
    if "random" in parts or not (parts[0] in _PURE_LIBRARIES or is_users_name(module)):
        raise _LooksOutside
