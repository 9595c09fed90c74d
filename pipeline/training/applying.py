"""Running one architecture with any number of sets of weights, compiled once."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from pipeline.runtime import is_out_of_memory
from pipeline.training.backend import native
from pipeline.training.layers import calling
from pipeline.training.outputs import as_input, encoding_layer

_MOST_ROWS = 4096
_MOST_NUMBERS = 1 << 20  # in one chunk of input


class Applier:
    """A model's forward pass as a function of its weights. `form` says what comes out:

    - "values": (rows, targets).
    - "probabilities", "logits": (rows, classes) probabilities. One output unit means two classes.
    - "scores": (rows, classes), good only for finding the largest.
    - "encoding": the layer named `encoding`, else the input of the last layer that has weights; (rows, numbers).
    - "output": the output as it is.
    """

    def __init__(self, model: keras.Model, form: str) -> None:
        self._model = model
        self._form = form
        self._encoding = encoding_layer(model) if form == "encoding" else None
        self._compiled = native.compile_forward(self._forward)

    def apply(self, weights: Sequence[np.ndarray], x: np.ndarray) -> np.ndarray:
        """The answer for rows `x` from `weights`, which are ordered as by `model.get_weights()`."""
        x = as_input(self._model, x)
        if not len(x):
            return self.apply(weights, np.zeros((1, *x.shape[1:]), x.dtype))[:0]
        rows = max(1, min(_MOST_ROWS, _MOST_NUMBERS // math.prod(x.shape[1:])))
        placed = native.place(list(weights)) if len(x) > rows else list(weights)
        chunks = [self._run(placed, x[start : start + rows]) for start in range(0, len(x), rows)]
        return _read(np.concatenate(chunks), self._form)

    def apply_eagerly(self, weights: Sequence[np.ndarray], x: np.ndarray) -> np.ndarray:
        """The same answer from the model's own code as it is now, with nothing compiled."""
        return _read(self._eager(list(weights), as_input(self._model, x)), self._form)

    def _eager(self, weights: list[Any], x: np.ndarray) -> np.ndarray:
        return keras.ops.convert_to_numpy(self._forward(weights, keras.ops.convert_to_tensor(x)))

    def _run(self, weights: list[Any], x: np.ndarray) -> np.ndarray:
        try:
            return self._compiled(weights, x)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        # A model written for `run_eagerly` cannot be traced, and a saved one does not say so.
        answer = self._eager(weights, x)
        self._compiled = self._eager
        return answer

    def _forward(self, weights: list[Any], x: Any) -> Any:
        model = self._model
        values = list(zip(model.weights, weights, strict=True))
        # Layers that stay random at inference get fixed seeds, so that weights and rows determine the answer.
        known = {id(weight) for weight in model.weights}
        seeds = [variable for variable in model.variables if id(variable) not in known]
        values += [(seed, np.full(seed.shape, place, seed.dtype)) for place, seed in enumerate(seeds)]
        with keras.StatelessScope(values):
            outputs = keras.tree.flatten(self._encode(x) if self._encoding else model(x, training=False))
        if self._form == "output" and len(outputs) == 1:
            return outputs[0]
        rows = keras.ops.shape(x)[0]
        return keras.ops.concatenate([keras.ops.reshape(output, (rows, -1)) for output in outputs], axis=1)

    def _encode(self, x: Any) -> Any:
        """Listens at the layer, which works for nested and subclassed models too."""
        assert self._encoding
        layer, wants_output = self._encoding
        call, heard = layer.call, []

        def listen(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = call(inputs, *args, **kwargs)
            heard.append(outputs if wants_output else inputs)
            return outputs

        with calling({layer: listen}):
            self._model(x, training=False)
        return heard[-1]


def _read(output: np.ndarray, form: str) -> np.ndarray:
    if form in ("values", "encoding", "output"):
        return output if output.dtype.itemsize >= 4 else output.astype(np.float32)
    output = output.astype(np.float64)
    if form == "probabilities":
        output = output.clip(0, 1)
        output = np.hstack([1 - output, output]) if output.shape[1] == 1 else output.clip(np.finfo(float).tiny)
    else:
        output = np.hstack([-output / 2, output / 2]) if output.shape[1] == 1 else output
        if form == "scores":
            return output
        output = np.exp(output - output.max(axis=1, keepdims=True))
    return output / output.sum(axis=1, keepdims=True)
