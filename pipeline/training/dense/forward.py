"""A dense network's predictions, in NumPy alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.training.dense.model import Architecture, Layer
from pipeline.training.forms import read_output

_MOST_NUMBERS = 1 << 21  # in all layers together, for one chunk of rows


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


def _mish(x: np.ndarray) -> np.ndarray:
    grown = np.exp(np.minimum(x, 30))
    grown *= grown + 2
    return x * grown / (grown + 2)


def _softmax(x: np.ndarray) -> np.ndarray:
    grown = np.exp(x - x.max(axis=1, keepdims=True))
    return grown / grown.sum(axis=1, keepdims=True)


def _elu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(x))


_ACTIVATIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "relu": lambda x, slope: np.where(x > 0, x, slope * x) if slope else np.maximum(x, 0),
    "elu": _elu,
    "selu": lambda x, _: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "tanh": lambda x, _: np.tanh(x),
    "sigmoid": lambda x, _: _sigmoid(x),
    "softplus": lambda x, _: np.logaddexp(0, x),
    "softsign": lambda x, _: x / (1 + np.abs(x)),
    "silu": lambda x, _: x * _sigmoid(x),
    "gelu": lambda x, _: _gelu(x),
    "mish": lambda x, _: _mish(x),
    "exponential": lambda x, _: np.exp(x),
    "softmax": lambda x, _: _softmax(x),
}


@dataclass(frozen=True, eq=False)
class DenseNetwork:
    architecture: Architecture
    weights: Sequence[np.ndarray]  # as `model.get_weights()` orders them
    form: str  # see `read_output`

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), math.prod(x.shape[1:]))
        rows = max(1, _MOST_NUMBERS // sum(layer.units for layer in self.architecture.layers))
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            chunks = [self._outputs(x[start : start + rows]) for start in range(0, max(1, len(x)), rows)]
            return read_output(np.concatenate(chunks), self.form)

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        """In double precision, so that a row's answer, once rounded, does not depend on the rows beside it."""
        architecture = self.architecture
        values = [x.astype(np.float32).astype(np.float64)]
        for layer in architecture.layers[1:]:
            values.append(self._apply(layer, *[values[source] for source in layer.sources]))
        handed_on = architecture.outputs if architecture.encoding is None else [architecture.encoding]
        return np.hstack([values[place] for place in handed_on]).astype(np.float32)

    def _apply(self, layer: Layer, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        match layer.kind:
            case "dense":
                return x @ self._weight(layer, 0) + self._weight(layer, 1)
            case "activation":
                return _ACTIVATIONS[layer.activation](x, layer.parameter)
            case "batch_norm":
                return self._normalised(layer, x, self._weight(layer, 2), self._weight(layer, 3, absent=1))
            case "layer_norm":
                return self._normalised(layer, x, x.mean(axis=1, keepdims=True), x.var(axis=1, keepdims=True))
            case "prelu":
                return np.where(x > 0, x, x * self._weight(layer, 0).ravel())
            case "embedding":
                table = self._weight(layer, 0)
                return table[as_codes(x, len(table))].reshape(len(x), layer.units)
            case "periodic":
                frequencies, phases = (self._weight(layer, each).reshape(x.shape[1], 1, -1) for each in (0, 1))
                waves = np.cos(2 * np.pi * (x.T[:, :, None] * frequencies + phases))
                mixed = waves @ self._weight(layer, 2).reshape(x.shape[1], waves.shape[2], -1)
                return mixed.transpose(1, 0, 2).reshape(len(x), layer.units)
            case "slice":
                return x[:, layer.start : layer.start + layer.units]
            case "concatenate":
                return np.hstack([x, *others])
            case "add":
                return x + layer.parameter * others[0]
            case "multiply":
                return x * others[0]
            case "squash":
                return squashed(x, *(self._weight(layer, number) for number in range(3)))
            case "affine":
                shift, scale, offset = map(np.array, layer.constants)
                return (x - shift) * scale + offset
        return x

    def _normalised(self, layer: Layer, x: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        normalised = (x - mean) / np.sqrt(variance + layer.epsilon)
        return normalised * self._weight(layer, 0, absent=1) + self._weight(layer, 1)

    def _weight(self, layer: Layer, number: int, absent: float = 0) -> np.ndarray:
        place = layer.weights[number]
        return np.asarray(absent if place is None else self.weights[place], np.float64)


def squashed(x: np.ndarray, centre: np.ndarray, spread: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Scaled, and then bent smoothly so as to stay within 3."""
    scaled = (x.clip(*limits) - centre) / spread
    return scaled / np.sqrt(1 + np.square(scaled / 3))


def as_codes(x: np.ndarray, count: int) -> np.ndarray:
    """For an embedding of so many. A fraction is cut off, as in Keras."""
    if not (is_known := (x > -1) & (x < count)).all():
        raise InputError(f"An embedding has the codes 0 to {count - 1:,}, and a row has {x[~is_known][0]:g}.")
    return x.astype(np.intp)
