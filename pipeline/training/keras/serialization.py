"""Networks as `.keras` files: an architecture on its way into a store or back out, and a user's frozen network."""

import copy
import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.data.dataset import NamedInput
from pipeline.errors import InputError, gist, is_out_of_memory
from pipeline.spec.training import TrainingSettings
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.graph import NotDense
from pipeline.training.dense.model import Architecture
from pipeline.training.forms import agree
from pipeline.training.keras.build import build_model
from pipeline.training.keras.dense_layers import DenseLayers
from pipeline.training.keras.inference import ForwardPass, TrainedNetwork
from pipeline.training.keras.inputs import as_input, give_inputs, given_inputs
from pipeline.training.keras.introspection import is_custom
from pipeline.training.keras.outputs import encoding_layer, output_form
from pipeline.training.spec import Goal, Network


@dataclass(frozen=True)
class KerasFile:
    file: bytes  # empty if Keras cannot read back what it writes of this model, which is then rebuilt by its function
    needs_code: bool
    repeatable: bool  # no layer stays random at inference
    dense: Architecture | None = None  # by which it predicts without Keras


class FrozenModel:
    """A network whose weights never change."""

    def __init__(self, model: keras.Model, form: str) -> None:
        self.model, self.form = model, form
        self._forward_pass, self._weights = ForwardPass(model, form), model.get_weights()

    def apply(self, x: np.ndarray) -> np.ndarray:
        return self._forward_pass.apply(self._weights, x)

    def with_weights(self, weights: list[np.ndarray]) -> Self:
        """Another network of the same architecture, which shares this one's compiled forward pass."""
        other = copy.copy(self)
        other._weights = weights
        return other

    def standalone(self) -> bytes:
        """A `.keras` file whose output is what the stage hands on, with no loss or optimiser to be found on loading."""
        self.model.set_weights(self._weights)
        if self.form != "encoding":
            return to_bytes(self.model)
        layer, wants_output = encoding_layer(self.model)
        inputs = self.model.input if isinstance(self.model, keras.Function) else self.model.inputs[0]
        return to_bytes(keras.Model(inputs, layer.output if wants_output else layer.input))


_architectures: LRUCache[tuple[str, str], KerasFile] = LRUCache(16)


def architecture(trained: TrainedNetwork, probe: np.ndarray, names: Mapping[str, Any]) -> KerasFile:
    """How networks like this one are stored. Found once, by saving it and loading it back with the user's `names`."""
    if (key := (trained.signature, trained.owner)) not in _architectures:
        model, repeatable = trained.to_model(), False
        with suppress(Exception):  # a strict lookup rejects the made-up rows
            repeatable = np.array_equal(_call(model, probe), _call(model, probe), equal_nan=True)
        try:
            file = to_bytes(model)
            custom = is_custom(json.loads(zipfile.ZipFile(io.BytesIO(file)).read("config.json")))
            loaded = give_inputs(from_bytes(file, names if custom else {}), given_inputs(model))
            if repeatable and not agree(_call(loaded, probe), _call(model, probe)):
                raise ValueError("the copy differs")
            _architectures[key] = KerasFile(file, custom, repeatable, None if custom else _as_dense(trained, probe))
        except Exception as error:  # a Lambda, or a layer without get_config: Keras raises all sorts
            if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):  # no fault of the model's
                raise
            _architectures[key] = KerasFile(b"", True, repeatable)
    return _architectures[key]


def _call(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.tree.flatten(model(as_input(model, x), training=False))[0])


def _as_dense(trained: TrainedNetwork, probe: np.ndarray) -> Architecture | None:
    try:
        dense = DenseLayers(trained.to_model(), probe.shape[1:], trained.form).architecture
    except NotDense:
        return None
    expected = ForwardPass(trained.to_model(), trained.form).apply_eagerly(trained.weights, probe)
    return dense if agree(DenseNetwork(dense, trained.weights, trained.form).apply(probe), expected, 1e-3) else None


def to_bytes(model: keras.Model) -> bytes:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model.save(path := Path(folder, "model.keras"))
        return path.read_bytes()


def from_bytes(file: bytes, names: Mapping[str, Any] = {}, *, with_loss: bool = False) -> keras.Model:
    custom = {name: value for name, value in names.items() if callable(value)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        (path := Path(folder, "model.keras")).write_bytes(file)
        return keras.saving.load_model(path, custom, compile=with_loss, safe_mode=True)


def rebuild(build: Callable[[], Any], input_shape: tuple[int, ...], seed: int) -> keras.Model:
    """The model that a fit with this seed started from."""
    return build_model(
        Network("", build, input_shape, "regression", 1, False, TrainingSettings(1, 1)), seed, device="cpu:0"
    ).model


def untrained(build: Callable[[], Any], input_shape: tuple[int, ...], goal: Goal, encodes: bool) -> FrozenModel:
    model = rebuild(build, input_shape, 0)
    return FrozenModel(model, output_form(model, goal, encodes))


@lru_cache(maxsize=8)
def frozen(file: bytes, task: Goal, encodes: bool, inputs: tuple[NamedInput, ...] = ()) -> FrozenModel:
    """A user's trained network."""
    try:
        model = from_bytes(file)
        if json.loads(zipfile.ZipFile(io.BytesIO(file)).read("config.json")).get("compile_config"):
            model = from_bytes(file, with_loss=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot load this file by itself ({gist(error)[:160]}). If it has custom parts, "
            "load it in a function that sets `model.trainable = False`, and give the model as file.py:function."
        ) from None
    return FrozenModel(give_inputs(model, inputs), output_form(model, task, encodes))
