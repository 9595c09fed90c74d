"""Calling a user's builder under a seed, and refusing what no engine could fit."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np

from pipeline.errors import InputError
from pipeline.runtime import undisturbed
from pipeline.training.backend import native
from pipeline.training.contract import Goal, Network, NetworkFacts
from pipeline.training.layers import layers_of
from pipeline.training.outputs import encoding_layer, fits_target, loss_name, output_form, outputs_of, row_shapes


@dataclass(frozen=True)
class Built:
    model: keras.Model
    callbacks: list[keras.callbacks.Callback]


def seed_everything(seed: int) -> None:
    """Seed `random`, NumPy, Keras and TensorFlow. This empties TensorFlow's kernel cache, which is slow to refill."""
    keras.utils.set_random_seed(seed)


def build_model(network: Network, seed: int, *, quick: bool = False) -> Built:
    """A new model with all its weights.

    Keras's initialisers and random layers take their seeds from `random`. So for most builders `quick`, which seeds
    only that and NumPy, gives the same model in a fraction of the time.
    """
    with undisturbed(), native.creating_variables():
        if quick:
            random.seed(seed)
            np.random.seed(seed)
        else:
            seed_everything(seed)
        built = _unpack(network.build())
        _create_weights(built.model, network.input_shape)
    return built


def is_network(candidate: Any) -> bool:
    if isinstance(candidate, (tuple, list)) and len(candidate) == 2:
        candidate = candidate[0]
    return isinstance(candidate, keras.Model)


def examine(
    build: Callable[[], Any],
    input_shape: tuple[int, ...],
    task: Literal["regression", "classification"],
    n_outputs: int,
    encodes: bool,
) -> NetworkFacts:
    """Build the network twice, and raise an InputError if it cannot be fitted to such data."""
    built, again = _unpack(build()), _unpack(build())
    model = built.model
    shapes = _output_shapes(model, input_shape)
    _create_weights(again.model, input_shape)
    trainable = bool(model.trainable_weights)
    if trainable:
        if not model.compiled or model.optimizer is None:
            raise InputError("The network is not compiled. Call `model.compile(optimizer, loss)` before returning it.")
        _refuse_shared_state(model, again.model)
    goal = task if encodes and not trainable else _goal(model, shapes, input_shape, task, n_outputs, encodes)
    if output_form(model, goal, encodes) == "encoding":
        encoding_layer(model)
    watches = any(str(getattr(callback, "monitor", "")).startswith("val_") for callback in built.callbacks)
    return NetworkFacts(goal, trainable, watches, model.count_params())


def first_line(error: BaseException) -> str:
    """An error's gist. Keras wraps the cause in lines about the layer that it was calling."""
    lines = [line.strip() for line in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
    gist = next((line for line in lines if line and not line.startswith("Exception encountered")), "")
    return gist[:300] or type(error).__name__


def _unpack(returned: Any) -> Built:
    if not is_network(returned):
        raise InputError(f"Expected a Keras model or (model, callbacks), but got {type(returned).__name__}.")
    if isinstance(returned, keras.Model):
        return Built(returned, [])
    callbacks = keras.tree.flatten(returned[1] or [])
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in callbacks):
        raise InputError("In (model, callbacks), the second part must be a list of Keras callbacks.")
    return Built(returned[0], callbacks)


def _create_weights(model: keras.Model, input_shape: tuple[int, ...]) -> None:
    if isinstance(model, keras.Sequential) and not model.built:
        model.build((None, *input_shape))
    if not (model.built and all(layer.built for layer in model.layers)):
        outputs_of(model, input_shape)


def _output_shapes(model: keras.Model, input_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        raise InputError(
            f"The network has {len(inputs)} inputs, but gets one array. "
            "Give it one `keras.Input(input_shape)`, and slice that inside the model."
        )
    remedy = "Start it with `keras.Input(input_shape)`, taking `input_shape` or `n_features` as a parameter."
    if inputs:
        batch, *expected = inputs[0].shape
        if batch is not None:
            raise InputError(f"The network fixes its batch size at {batch}, but batches vary. {remedy}")
        sizes = zip(expected, input_shape, strict=False)
        if len(expected) != len(input_shape) or any(size not in (None, given) for size, given in sizes):
            raise InputError(f"The network takes rows of shape {tuple(expected)}, but they are {input_shape}. {remedy}")
    try:
        _create_weights(model, input_shape)
        return row_shapes(outputs_of(model, input_shape))
    except Exception as error:
        raise InputError(f"The network fails on rows of shape {input_shape}: {first_line(error)} {remedy}") from error


def _refuse_shared_state(model: keras.Model, again: keras.Model) -> None:
    others = {id(weight) for weight in again.trainable_weights}
    leaves = [layer for layer in layers_of(model) if not isinstance(layer, keras.Model)]
    reused = [layer for layer in [*leaves, model] if any(id(weight) in others for weight in layer.trainable_weights)]
    if model is again:
        what = "returns the same model"
    elif reused:
        what = f"reuses the layer {reused[0].name!r}"
    elif model.optimizer is getattr(again, "optimizer", None):
        what = "reuses one optimizer"
    else:
        return
    raise InputError(
        f"The function {what} in every call, so one fit would carry what it learnt into the next. "
        "Create the layers, the model and the optimizer inside the function."
    )


def _goal(
    model: keras.Model,
    shapes: list[tuple[int, ...]],
    input_shape: tuple[int, ...],
    task: Goal,
    n_outputs: int,
    encodes: bool,
) -> Goal:
    fits = fits_target(shapes, task, n_outputs)
    # With as many classes as features, only the loss tells an autoencoder from a classifier.
    classifies = any(word in loss_name(model) for word in ("crossentropy", "hinge"))
    if encodes and shapes == [tuple(input_shape)] and (not fits or (task == "classification" and not classifies)):
        return "reconstruction"
    if not fits:
        wanted = f"{n_outputs} classes" if task == "classification" else f"{n_outputs} target column(s)"
        raise InputError(
            f"The network's output has shape {' and '.join(map(str, shapes))} for each row, but there are {wanted}. "
            "End it with `Dense(n_outputs)`, taking `n_outputs` as a parameter."
        )
    if task == "classification" and shapes != [(n_outputs,)] and "categorical" in loss_name(model):
        raise InputError(
            "The network has one output unit, but a loss that expects one for each class. "
            "Use `binary_crossentropy`, or end it with `Dense(n_outputs)`."
        )
    return task
