"""A stack of dense layers, described once for Keras and for the native core."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.training.dense.model import KERAS_ACTIVATIONS, Architecture, DenseModel, Head, Layer, Optimizer, Trainable


class Block(NamedTuple):
    """A Dense layer, and the Dropout after it."""

    units: int
    activation: Any = "linear"
    dropout: float = 0.0
    name: str | None = None


class Start(NamedTuple):
    weights: list[np.ndarray]
    dropout_seeds: list[int]


@dataclass(frozen=True)
class Blueprint:
    input_shape: tuple[int, ...]
    blocks: tuple[Block, ...]
    learning_rate: float
    classifies: bool = False
    quantiles: Sequence[float] = ()
    steps = None  # its learning rate is constant

    def __post_init__(self) -> None:
        require_widths(block.units for block in self.blocks)
        for block in self.blocks:
            if not isinstance(block.dropout, int | float | np.floating) or not 0 <= block.dropout < 1:
                raise InputError(f"dropout must be at least 0 and less than 1, not {block.dropout!r}.")

    @property
    def is_dense(self) -> bool:
        """Whether the core has its activations. Keras has more."""
        return all(block.activation in ("linear", *KERAS_ACTIVATIONS) for block in self.blocks)

    def draw_start(self, random: Any = np.random) -> Start:
        """Glorot-uniform kernels and zero biases, as Keras's Dense has; by default from NumPy's global generator."""
        weights = []
        for inputs, units in pairwise([math.prod(self.input_shape), *(block.units for block in self.blocks)]):
            limit = math.sqrt(6 / (inputs + units))
            weights.append(random.uniform(-limit, limit, (inputs, units)).astype(np.float32))
            weights.append(np.zeros(units, np.float32))
        return Start(weights, [int(random.randint(2**31 - 1)) for block in self.blocks if block.dropout])

    def dense_model(self, backend: str, *, encodes: bool) -> DenseModel:
        layers, last_input, named = [Layer("input", 0, math.prod(self.input_shape))], 0, None
        for number, block in enumerate(self.blocks):
            last_input = len(layers) - 1
            layers.append(Layer("dense", last_input, block.units, (2 * number, 2 * number + 1)))
            if block.activation != "linear":
                layers.append(
                    Layer("activation", len(layers) - 1, block.units, (), *KERAS_ACTIVATIONS[block.activation])
                )
            named = len(layers) - 1 if block.name else named
            if block.dropout:
                layers.append(Layer("dropout", len(layers) - 1, block.units, parameter=block.dropout))
        if encodes and len(self.blocks) < 2:
            raise InputError("The network has no hidden layer to hand on to the next stage. Add one.")
        output = len(layers) - 1
        whole = Architecture(tuple(layers), (output,), (named or last_input) if encodes else None)
        return DenseModel(
            *with_heads(whole, self.classifies, self.quantiles),
            (Optimizer("adam", float(np.float32(self.learning_rate)), momentum=0.9, rho=0.999, epsilon=1e-7),),
            dict.fromkeys(range(2 * len(self.blocks)), Trainable()),
            backend,
        )


def with_heads(
    architecture: Architecture, classifies: bool, quantiles: Sequence[float]
) -> tuple[Architecture, tuple[Head, ...]]:
    """Each quantile's loss reads a slice of the output."""
    [output], count = architecture.outputs, len(architecture.layers)
    if not quantiles:
        return architecture, (Head(output, "categorical_logits" if classifies else "mse"),)
    slices = [Layer("slice", output, 1, start=place) for place in range(len(quantiles))]
    heads = tuple(Head(count + place, "pinball", level, 1 / len(quantiles)) for place, level in enumerate(quantiles))
    return replace(architecture, layers=(*architecture.layers, *slices)), heads


def widths_of(hidden: int | Sequence[int]) -> list[int]:
    return list(hidden) if isinstance(hidden, Iterable) else [hidden]


def require_widths(widths: Iterable[Any]) -> None:
    for units in widths:
        if not isinstance(units, int | np.integer) or units < 1:
            raise InputError(f"A layer's width must be a whole number from 1, not {units!r}.")
