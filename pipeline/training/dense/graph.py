"""Putting an architecture together, for whatever reads a library's network. The unknown is refused."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from pipeline.training.dense.model import Architecture, Layer, LayerKind
from pipeline.training.spec import NeedsPlainFit

_EXACT_CODES = 2**24  # in a float


class NotDense(NeedsPlainFit):
    """The core does not have some part of the model."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise NotDense(otherwise)


class Value(NamedTuple):
    """A library's tensor: the place of the layer that has its numbers, which for the input is 0, and a row's shape."""

    place: int
    shape: tuple[int, ...]
    is_integer: bool = False  # its fractions are yet to be cut off, which only an embedding does

    @property
    def is_flat(self) -> bool:
        """Whether only the last axis has any length."""
        return bool(self.shape) and math.prod(self.shape[:-1]) == 1

    def reshaped(self, shape: Sequence[int]) -> "Value":
        return self._replace(shape=np.empty(self.shape, bool).reshape(shape).shape)


class Graph:
    """Each method adds what layers it needs, and returns the place or the value of its result."""

    def __init__(self, inputs: int) -> None:
        self.layers = [Layer("input", 0, inputs)]

    def architecture(self, outputs: Sequence[int], encoding: int | None = None) -> Architecture:
        return Architecture(tuple(self.layers), tuple(outputs), encoding)

    def units(self, place: int) -> int:
        return self.layers[place].units

    def append(self, kind: LayerKind, source: int, units: int | None = None, **rest: Any) -> int:
        require(units != 0, "a layer without units")
        self.layers.append(Layer(kind, source, units or self.units(source), **rest))
        return len(self.layers) - 1

    def activate(self, source: int, activation: str, parameter: float = 0.0) -> int:
        return self.append("activation", source, activation=activation, parameter=float(parameter))

    def affine(self, source: int, shift: Any, scale: Any, offset: Any) -> int:
        """(x - shift) * scale + offset"""
        flat = [np.asarray(each, np.float64).reshape(-1) for each in (shift, scale, offset)]
        require(all(len(each) in (1, self.units(source)) for each in flat), "scaling that changes the shape of a row")
        return self.append("affine", source, constants=tuple(tuple(each.tolist()) for each in flat))

    def embed(self, source: int, table: int | None, shape: Sequence[int]) -> int:
        """`table` is the place of a weight of that shape."""
        require(self.architecture(()).columns_of(source), "an embedding of codes that it computes")
        require(shape[0] <= _EXACT_CODES, "an embedding of so many codes")
        return self.append("embedding", source, self.units(source) * shape[1], weights=(table,))

    def take(self, source: int, units: Sequence[int]) -> int:
        """Some of its units, which must lie side by side."""
        units = list(units)
        require(units and units == list(range(units[0], units[-1] + 1)), "a choice of columns that are not adjacent")
        return source if len(units) == self.units(source) else self.append("slice", source, len(units), start=units[0])

    def index(self, x: Value, key: Any) -> Value:
        """As in `x[:, 2:5]`."""
        first, *rest = key if isinstance(key, list | tuple) else [key]
        require(first is ... or first == slice(None), "a choice of rows")
        rest = [..., *rest] if first is ... else rest
        are_plain = (isinstance(each, int | slice | list | None) or each is ... for each in rest)
        require(all(are_plain) and len(rest) <= len(x.shape) + 1, "such an index")
        units = np.arange(math.prod(x.shape)).reshape(x.shape)[tuple(rest)]
        return Value(self.take(x.place, np.ravel(units).tolist()), np.shape(units), x.is_integer)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        first, *others = values
        axis = axis + len(first.shape) if axis < 0 else axis - 1
        require(axis >= 0 and math.prod(first.shape[:axis]) == 1, "a concatenation along such an axis")
        require(not any(each.is_integer for each in values), "a concatenation of integers")
        shape = (*first.shape[:axis], sum(each.shape[axis] for each in values), *first.shape[axis + 1 :])
        rest = tuple(each.place for each in others)
        return Value(self.append("concatenate", first.place, math.prod(shape), others=rest), shape) if rest else first

    def add(self, terms: Sequence[Any], factor: float = 1.0) -> Value:
        """The first, and so many times each of the others. A term is a value, or constant numbers."""
        return reduce(partial(self._pair, "add", float(factor)), terms)

    def multiply(self, terms: Sequence[Any]) -> Value:
        return reduce(partial(self._pair, "multiply", 0.0), terms)

    def _pair(self, kind: LayerKind, factor: float, first: Any, second: Any) -> Value:
        values = [each for each in (first, second) if isinstance(each, Value)]
        numbers = [each for each in (first, second) if isinstance(each, int | float | np.ndarray)]
        require(values and len(values + numbers) == 2, "arithmetic with an array of its own")
        require(not any(each.is_integer for each in values), "arithmetic on integers")
        if numbers:
            require(
                np.ndim(numbers[0]) == 0 or (len(values[0].shape) == 1 and np.ndim(numbers[0]) < 3), "such an array"
            )
            as_sum = (1, factor * second) if values[0] is first else (factor, first)
            scale, offset = as_sum if kind == "add" else (numbers[0], 0)
            return values[0]._replace(place=self.affine(values[0].place, 0, scale, offset))
        narrow, wide = sorted((first.shape, second.shape), key=math.prod)
        require(narrow in (wide, (1,) * len(wide)), "a sum or a product of unlike shapes")
        return Value(self.append(kind, first.place, math.prod(wide), others=(second.place,), parameter=factor), wide)
