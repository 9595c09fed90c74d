"""A dense model's weights, optimiser and scratch space, laid out in memory as the core wants them."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_int32
from dataclasses import replace
from typing import get_args

import numpy as np

from pipeline.training.dense import structures
from pipeline.training.dense.model import (
    ACTIVATIONS,
    LIBRARIES,
    LOSSES,
    OPTIMIZERS,
    DenseModel,
    Layer,
    LayerKind,
    Optimizer,
)

SLOTS = ("momentum", "velocity", "extra")
_ALIGNMENT = 64
_UNIT_BY_UNIT = ("activation", "dropout", "batch_norm", "layer_norm", "prelu")  # as many outputs as inputs


class CoreState:
    """`network` is for the core. The other attributes are views of the same memory, in Keras's shapes."""

    def __init__(self, model: DenseModel, weights: Sequence[np.ndarray], batch_size: int, lanes: int) -> None:
        self._model, self._lanes, self._pitch = model, lanes, _pitch(batch_size, lanes)
        self._owned: list[object] = []  # all that `network` points to
        self._trained: list[structures.Variable] = []
        self.weights = list(weights)
        self.slots: dict[tuple[int, str], np.ndarray] = {}  # by the weight's place
        self.seeds: list[np.ndarray] = []  # of each dropout layer: its seed, and how often it has drawn
        self.dropouts: list[structures.Layer] = []

        layers = model.architecture.layers
        self._layers = (structures.Layer * len(layers))()
        for layer, made in zip(layers, self._layers, strict=True):
            self._fill(made, layer)
        self._heads = (structures.Head * len(model.heads))(*self._make_heads())
        self._variables = (structures.Variable * len(self._trained))(*self._trained)
        self._optimizers = (structures.Optimizer * len(model.optimizers))()
        self.set_optimizers(model.optimizers)
        widest = max(layer.units for layer in layers)
        self.network = structures.Network(
            layers=addressof(self._layers),
            heads=addressof(self._heads),
            variables=addressof(self._variables),
            optimizers=addressof(self._optimizers),
            row_weights=_address(self._zeros(self._pitch)),
            is_row=_address(self._zeros(self._pitch)),
            spare=self._matrix(widest),
            transposed=_address(self._zeros(self._pitch, _pitch(widest, lanes) + lanes)),
            batch_size=batch_size,
            pitch=self._pitch,
            n_layers=len(layers),
            n_heads=len(model.heads),
            n_variables=len(self._trained),
            n_optimizers=len(model.optimizers),
            library=LIBRARIES.index(model.library),
        )
        self.iterations = structures.view(self.network, "iterations", np.int64)
        self.learning_rate = structures.view(self._optimizers[0], "learning_rate", np.float64)

    def set_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Their settings. Their slots stay."""
        for group, each in enumerate(optimizers):
            self._optimizers[group] = structures.Optimizer(**vars(each) | {"kind": OPTIMIZERS.index(each.kind)})

    def _fill(self, made: structures.Layer, layer: Layer) -> None:
        defaults: Sequence[float | Sequence[float]] = (1.0, 0.0, 0.0, 1.0)  # of the weights that a layer may lack
        names: Sequence[str] = ("weight", "bias", "mean", "variance")
        if layer.kind == "affine":
            shift, scale, offset = layer.constants
            defaults = scale, offset, shift, 1.0
            layer = replace(layer, kind="batch_norm", weights=(None,) * 4, frozen=True)
        made.kind, made.units, made.start = get_args(LayerKind).index(layer.kind), layer.units, layer.start
        made.parameter, made.epsilon, made.frozen = layer.parameter, layer.epsilon, layer.frozen
        self._connect(made, layer)
        if layer.kind == "activation":
            made.activation, made.right_at_zero = ACTIVATIONS.index(layer.activation), self._is_right_at_zero(layer)
        elif layer.kind == "dropout":
            self.seeds.append(structures.view(made, "seed", np.uint32, (2,)))
            self.dropouts.append(made)
        elif layer.kind in ("batch_norm", "layer_norm"):
            made.scales = _address(self._zeros(max(layer.units, self._pitch)))
        elif layer.kind == "periodic":
            names = ("weight", "bias", "mixes")
            made.waves = self.weights[layer.weights[0] or 0].size // self._layers[layer.source].units
        for name, place, default in zip(names, layer.weights, defaults, strict=False):
            value = np.broadcast_to(default, layer.units) if place is None else self.weights[place]
            variable, strides = self._variable(place, value)
            setattr(made, name, addressof(variable))
            if layer.kind == "prelu":
                made.unit_stride = value.size > 1
            elif value.ndim == 2:
                (made.input_stride, made.unit_stride), made.codes = strides, len(value)

    def _connect(self, made: structures.Layer, layer: Layer) -> None:
        """Give it its sources, and the memory for its output and its gradient."""
        self._owned.append(places := (c_int32 * len(layer.sources))(*layer.sources))
        made.sources, made.n_sources = addressof(places), len(places)
        sources, in_place = [self._layers[place] for place in places], self._works_in_place(layer)
        made.output = sources[0].output if in_place else self._matrix(layer.units)
        if in_place and sources[0].gradient:
            made.gradient = sources[0].gradient
        elif any(each.gradient for each in sources) or any(place in self._model.trainable for place in layer.weights):
            made.gradient = self._matrix(layer.units)
        if layer.kind in _UNIT_BY_UNIT:
            made.kept = self._matrix(layer.units)

    def _works_in_place(self, layer: Layer) -> bool:
        """Whether nothing else reads the layer's input, so that it may overwrite it. That spares the cache."""
        layers = self._model.architecture.layers
        readers = [source for each in layers[1:] for source in each.sources]
        readers += [head.layer for head in self._model.heads]
        is_needed = readers.count(layer.source) > 1 or layers[layer.source].activation == "softmax"
        return layer.kind in _UNIT_BY_UNIT and not is_needed

    def _is_right_at_zero(self, layer: Layer) -> bool:
        """A row of zeros meets a bias of zeros exactly at the kink, where the libraries take different slopes."""
        if self._model.library == "jax":
            return layer.activation == "relu" and layer.parameter != 0
        return self._model.library == "tensorflow" and layer.activation == "selu"

    def _variable(self, place: int | None, value: np.ndarray) -> tuple[structures.Variable, list[int]]:
        """A kernel lies whichever way round needs less padding."""
        lying = value.ndim == 2 and self._padded_size(value.shape[::-1]) < self._padded_size(value.shape)
        *lines, length = value.shape[::-1] if lying else value.shape
        variable = structures.Variable(size=self._padded_size((*lines, length)))

        def part(field: str) -> np.ndarray:
            padded = self._zeros(*lines, _pitch(length, self._lanes))
            setattr(variable, field, _address(padded))
            return padded[..., :length].T if lying else padded[..., :length]

        self._owned.append(variable)
        own = part("value")
        own[...] = value
        if place is not None:
            self.weights[place] = own
        if place is not None and place in self._model.trainable:
            l1, variable.l2, variable.group, is_sparse = self._model.trainable[place]
            part("gradient")
            self.slots |= {(place, slot): part(slot) for slot in SLOTS}
            if l1:
                part("l1")[...] = l1
            if is_sparse:
                part("squares")
            self._trained.append(variable)
        pitch = _pitch(length, self._lanes)
        return variable, [1, pitch] if lying else [pitch, 1]

    def _make_heads(self) -> list[structures.Head]:
        heads, column = [], 0
        for head in self._model.heads:
            units = self._model.architecture.layers[head.layer].units
            own = {"loss": LOSSES.index(head.loss), "target": self._matrix(units), "column": column}
            heads.append(structures.Head(**vars(head) | own))
            column += units
        return heads

    def _padded_size(self, shape: Sequence[int]) -> int:
        return math.prod(shape[:-1]) * _pitch(shape[-1], self._lanes)

    def _matrix(self, units: int) -> int:
        return _address(self._zeros(-(-units // self._lanes) * self._lanes, self._pitch))

    def _zeros(self, *shape: int) -> np.ndarray:
        memory = np.zeros(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
        self._owned.append(memory)
        return np.ndarray(shape, np.float32, memory, -_address(memory) % _ALIGNMENT)


def _pitch(length: int, lanes: int) -> int:
    """Whole vectors. Lines that lay a multiple of 512 bytes apart would all compete for a few sets of the cache."""
    padded = -(-length // lanes) * lanes
    return padded + lanes if padded % 128 == 0 else padded


def _address(array: np.ndarray) -> int:
    return array.ctypes.data
