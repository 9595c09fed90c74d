"""Calling a user's builder under a seed, and with the automatic names that it would get in a new process."""

import random
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import keras
import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.threads import in_new_thread, undisturbed
from pipeline.errors import InputError
from pipeline.training.keras.backends import backend
from pipeline.training.keras.introspection import layers_of
from pipeline.training.keras.outputs import outputs_of
from pipeline.training.keras.reach import keras_objects_in
from pipeline.training.keras.setup import is_visiting
from pipeline.training.spec import Network

T = TypeVar("T")
_RENAMINGS = 8  # kinds of layer whose automatic names may clash with a loaded model's


@dataclass(frozen=True)
class Built:
    model: keras.Model
    callbacks: list[keras.callbacks.Callback]
    random_state: Any = None  # of `random`, as the build left it; None if it also drew from NumPy


def seed_everything(seed: int) -> None:
    """Seed `random`, NumPy, Keras and TensorFlow. This empties TensorFlow's kernel cache, which is slow to refill."""
    keras.utils.set_random_seed(seed)


def build_model(network: Network, seed: int, *, quick: bool = False, device: str | None = None) -> Built:
    """A new model with all its weights.

    Keras's initialisers and random layers take their seeds from `random`. So for most builders `quick`, which seeds
    only that and NumPy, gives the same model in a fraction of the time.
    """

    def build() -> Built:
        with backend.creating_variables(), keras.device(device) if device else nullcontext():
            if quick:
                random.seed(seed)
                np.random.seed(seed)
            else:
                seed_everything(seed)
            before = digest(np.random.get_state())
            built = unpack_built(network.build())
            create_weights(built.model, network.input_shape)
        return replace(built, random_state=random.getstate()) if digest(np.random.get_state()) == before else built

    if not quick:
        seed_everything(seed)  # Keras has a generator for each thread, and this is the one that will train
    with undisturbed():
        return as_first_build(build, network.build)


def build_for_xla(network: Network, seed: int, *, quick: bool = False) -> Built:
    """Beside a GPU, Keras gives LSTM and GRU to cuDNN, which XLA can neither compile into a loop nor stack."""
    built = build_model(network, seed, quick=quick)
    for layer in layers_of(built.model):
        if type(layer) in (keras.layers.LSTM, keras.layers.GRU):
            layer.use_cudnn, layer.supports_jit = False, True
    return built


def is_network(candidate: Any) -> bool:
    if isinstance(candidate, (tuple, list)) and len(candidate) == 2:
        candidate = candidate[0]
    return isinstance(candidate, keras.Model)


def unpack_built(returned: Any) -> Built:
    if not is_network(returned):
        raise InputError(f"Expected a Keras model or (model, callbacks), but got {type(returned).__name__}.")
    if isinstance(returned, keras.Model):
        return Built(returned, [])
    callbacks = keras.tree.flatten(returned[1] or [])
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in callbacks):
        raise InputError("In (model, callbacks), the second part must be a list of Keras callbacks.")
    return Built(returned[0], callbacks)


def create_weights(model: keras.Model, input_shape: tuple[int, ...]) -> None:
    if isinstance(model, keras.Sequential) and not model.built:
        model.build((None, *input_shape))
    if not (model.built and all(layer.built for layer in model.layers)):
        outputs_of(model, input_shape)


def as_first_build(work: Callable[[], T], builder: Callable[[], Any]) -> T:
    """Run `work`, which calls `builder`. Names that it can already reach, such as a pretrained base's, stay taken."""
    taken = {
        part.name
        for thing in keras_objects_in(builder)
        for part in (layers_of(thing) if isinstance(thing, keras.Layer) else [thing])
    }

    on_cpu = is_visiting()  # Keras's choice of device does not pass to a new thread

    def run() -> T:
        for prefix, count in _counts(taken).items():
            for _ in range(count):
                keras.backend.get_uid(prefix)
        with keras.device("cpu:0") if on_cpu else nullcontext():
            return work()

    for _ in range(_RENAMINGS):
        try:
            return in_new_thread(run)
        except ValueError as error:  # the builder has loaded a model, whose layers have the first names already
            clash = re.search(r"""name ['"](\w+?)(_\d+)?['"] is (already|used)""", str(error), re.IGNORECASE)
            if not clash or f"{clash[1]}_999" in taken:
                raise
            taken.add(f"{clash[1]}_999")
    return in_new_thread(run)


def _counts(names: set[str]) -> dict[str, int]:
    """How far each counter must have gone to give these names: `dense_2` is the third `dense`."""
    counts: dict[str, int] = {}
    for name in names:
        numbered = re.fullmatch(r"(.+)_(\d{1,4})", name)
        prefix, count = (numbered[1], int(numbered[2]) + 1) if numbered else (name, 1)
        counts[prefix] = max(counts.get(prefix, 0), count)
    return counts
