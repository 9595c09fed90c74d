"""The network of `tabular`, described once for Keras and for the native core.

It is a small form of RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024). Ours standardises where that scales by
quantiles, spreads its frequencies evenly over their logarithms, has one cosine cycle, and has an L1 penalty on the
inputs' scales, by which it drops useless columns as trees do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.messages import plain_list
from pipeline.errors import InputError
from pipeline.training.dense.blueprint import Start, require_widths, widths_of, with_heads
from pipeline.training.dense.graph import Graph
from pipeline.training.dense.model import KERAS_ACTIVATIONS, Architecture, DenseModel, Optimizer, Trainable
from pipeline.training.dense.trainer import Steps

WAVES, MIXES = 16, 3  # for each number
BETAS, EPSILON = (0.9, 0.95), 1e-8
WAVE_GAIN, SCALE_GAIN = 0.1, 12.0
_LOWEST_FREQUENCY = 0.05  # in turns for each standard deviation
_MOST_EMBEDDED = 200  # numbers. So many would take most of the time, and rarely matter one by one
_WARM_UP = 0.05
_HIDDEN = {128: (32, 32), 256: (32, 32, 32), 16_384: (64, 64, 64), math.inf: (128, 128, 128)}  # up to so many rows


class Weight(NamedTuple):
    """It is `gain` times its Keras variable, which under Adam multiplies its learning rate by as much."""

    shape: tuple[int, ...]
    gain: float


@dataclass(frozen=True)
class TabularBlueprint:
    """The first `numbers` of a row are embedded. Each input has a learnt scale, and then come dense layers."""

    input_shape: tuple[int, ...]
    numbers: int
    widths: tuple[int, ...]  # the last is the output's
    activation: str
    learning_rate: float
    frequency: float
    l1: float
    total_steps: int
    classifies: bool
    quantiles: Sequence[float] = ()
    is_dense = True

    @property
    def warm_up(self) -> int:
        return int(_WARM_UP * self.total_steps)

    @property
    def scaled_units(self) -> int:
        return self.input_shape[0] + MIXES * self.numbers

    @cached_property
    def weights(self) -> list[Weight]:
        """In Keras's order and shapes: any frequencies, phases and mixes; the scales; each kernel and its bias."""
        waves = (self.numbers, WAVES)
        found = [Weight(shape, WAVE_GAIN) for shape in (waves, waves, (*waves, MIXES)) if self.numbers]
        found.append(Weight((self.scaled_units,), SCALE_GAIN))
        for inputs, units in pairwise([self.scaled_units, *self.widths]):
            found += [Weight((inputs, units), inputs**-0.5), Weight((units,), inputs**-0.5)]
        return found

    @cached_property
    def architecture(self) -> Architecture:
        graph, last = Graph(self.input_shape[0]), 0
        if self.numbers:
            embedded = graph.append(
                "periodic", graph.take(0, range(self.numbers)), MIXES * self.numbers, weights=(0, 1, 2)
            )
            last = graph.append("concatenate", 0, self.scaled_units, others=(embedded,))
        last = graph.append("batch_norm", last, weights=(self._scales, None, None, None), frozen=True)
        for number, units in enumerate(self.widths):
            last = graph.activate(last, *KERAS_ACTIVATIONS[self.activation]) if number else last
            kernel = self._scales + 1 + 2 * number
            last = graph.append("dense", last, units, weights=(kernel, kernel + 1))
        return graph.architecture([last])

    @cached_property
    def steps(self) -> Steps:
        step = np.arange(self.total_steps)
        cosine = (1 + np.cos(np.pi * (step - self.warm_up) / (self.total_steps - self.warm_up))) / 2
        shape = np.where(step < self.warm_up, step / max(1, self.warm_up), cosine)
        rates = np.outer(shape, [self.learning_rate * gain for _, gain in self.weights])
        table = np.stack([rates, np.full_like(rates, BETAS[0])], axis=2)
        return Steps(lambda first, count: table[first : first + count])

    def draw_start(self, random: Any = np.random) -> Start:
        """The output starts at zero, and the embedding near it."""
        drawn, waves = [], (self.numbers, WAVES)
        if self.numbers:
            drawn.append(np.geomspace(_LOWEST_FREQUENCY, self.frequency, WAVES) * random.lognormal(0, 0.2, waves))
            drawn.append(random.uniform(-0.5, 0.5, waves))
            drawn.append(random.uniform(-0.1, 0.1, (*waves, MIXES)) / math.sqrt(WAVES))
        drawn.append(np.ones(self.scaled_units))
        drawn += [random.normal(0, gain, shape) for shape, gain in self.weights[self._scales + 1 : -2]]
        drawn += [np.zeros(shape) for shape, _ in self.weights[-2:]]
        return Start(self._as_the_core_has(drawn), [])

    def from_keras(self, variables: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._as_the_core_has([each * gain for each, (_, gain) in zip(variables, self.weights, strict=True)])

    def dense_model(self, backend: str, *, encodes: bool) -> DenseModel:
        optimizers = tuple(Optimizer("adam", 0.0, *BETAS, EPSILON / gain) for _, gain in self.weights)
        trainable = {
            place: Trainable(l1=self.l1 * (place == self._scales), group=place) for place in range(len(optimizers))
        }
        return DenseModel(
            *with_heads(self.architecture, self.classifies, self.quantiles), optimizers, trainable, backend
        )

    @property
    def _scales(self) -> int:
        """Their place among the weights."""
        return 3 * bool(self.numbers)

    def _as_the_core_has(self, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            (each.ravel() if place < self._scales else each).astype(np.float32) for place, each in enumerate(weights)
        ]


def tabular(
    input_shape: tuple[int, ...],
    n_outputs: int,
    task: str,
    numbers: int,
    rows: int,
    total_steps: int,
    hidden: int | Sequence[int] | None = None,
    activation: str | None = None,
    learning_rate: float = 0.07,
    frequency: float | None = None,
    sparsity: float | None = None,
    quantiles: Sequence[float] = (),
) -> TabularBlueprint:
    """What is not given suits the rows and the task. `sparsity` is the L1 penalty times the rows."""
    classifies = task != "regression"
    widths = widths_of(next(each for most, each in _HIDDEN.items() if rows <= most) if hidden is None else hidden)
    activation = activation or ("selu" if classifies else "mish")
    frequency = (2.0 if classifies else 6.0) if frequency is None else frequency
    sparsity = (2.5 if classifies else 0.1) if sparsity is None else sparsity
    require_widths(widths)
    if len(input_shape) != 1:
        raise InputError(f"it takes rows of columns, and these have the shape {input_shape}. Use mlp.")
    if activation not in tuple(KERAS_ACTIVATIONS):
        raise InputError(f"its activation must be one of {plain_list(list(KERAS_ACTIVATIONS), 20)}.")
    if min(learning_rate, frequency) <= 0 or sparsity < 0:
        raise InputError("its learning_rate and frequency must be above 0, and its sparsity not below.")
    embedded = numbers if numbers <= _MOST_EMBEDDED else 0
    sizes = tuple(input_shape), embedded, (*widths, n_outputs)
    return TabularBlueprint(
        *sizes, activation, learning_rate, frequency, sparsity / rows, total_steps, classifies, quantiles
    )
