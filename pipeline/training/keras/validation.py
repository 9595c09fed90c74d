"""Networks that no engine could fit, or that would train on something other than what their author meant."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import keras
import numpy as np

from pipeline.base.messages import Caution, nearest
from pipeline.errors import InputError, ShapeError, gist
from pipeline.training.heads import Draw, is_bounded_below
from pipeline.training.keras.build import Built, as_first_build, create_weights, unpack_built
from pipeline.training.keras.inference import ForwardPass
from pipeline.training.keras.inputs import declared_input, declared_inputs, given_inputs, shape_for, taken_shape
from pipeline.training.keras.introspection import is_stock, layers_of
from pipeline.training.keras.outputs import (
    encoding_layer,
    fits_target,
    last_activation,
    loss_name,
    losses_of,
    output_form,
    outputs_of,
    row_shapes,
)
from pipeline.training.spec import Goal, NetworkFacts

_TEXT_LAYERS = (keras.layers.StringLookup, keras.layers.TextVectorization)
_SEQUENCE_LAYERS = (keras.layers.RNN, keras.layers.Conv1D)
_FOR_POSITIVE_TARGETS = ("poisson", "percentage", "logarithmic", "crossentropy", "divergence")
_WRITE_FILES = {"ModelCheckpoint", "CSVLogger", "TensorBoard"}


def callback_warnings(built: Any) -> Iterator[Caution]:
    """`built` is what the user's function returned."""
    callbacks = built[1] if isinstance(built, tuple | list) else []
    kinds = _kinds(callbacks if isinstance(callbacks, tuple | list) else [callbacks])
    if "BackupAndRestore" in kinds:
        raise InputError("BackupAndRestore would start one fit from another's weights. Remove it; runs resume by fit.")
    for kind in sorted(kinds & _WRITE_FILES):
        yield (
            Caution(
                "callback-writes-files",
                f"has a {kind}. Fits that share its path overwrite one another, "
                "and its files do not affect the scores. "
                "--patience keeps each fit's best weights, and the run folder has its loss curve.",
                kind,
            )
        )


def check_output_order(model: Any, targets: Sequence[str]) -> None:
    """Outputs take the target columns in order, whatever they are called."""
    outputs = getattr(model, "output", None)
    names = sorted(outputs) if isinstance(outputs, dict) else list(getattr(model, "output_names", None) or ())
    if set(names) == set(targets) and names != list(targets):
        flags = " ".join(f"--target {name}" for name in names)
        raise InputError(f"The network's outputs take the targets in the order {', '.join(names)}. Give {flags}.")


def _kinds(things: Sequence[Any]) -> set[str]:
    return {kind.__name__ for thing in things for kind in type(thing).__mro__}


def examine(
    build: Callable[[], Any],
    input_shape: tuple[int, ...],
    task: Literal["regression", "classification"],
    n_outputs: int,
    encodes: bool,
) -> NetworkFacts:
    """Build the network twice, and raise an InputError if it cannot be fitted to such data."""

    def tried() -> tuple[Built, list[tuple[int, ...]]]:
        built = unpack_built(build())
        return built, _output_shapes(built.model, input_shape)

    (built, shapes), (again, _) = (as_first_build(tried, build) for _ in range(2))
    model = built.model
    trainable = bool(model.trainable_weights)
    if trainable:
        if not model.compiled or model.optimizer is None:
            raise InputError("The network is not compiled. Call `model.compile(optimizer, loss)` before returning it.")
        _refuse_shared_state(model, again.model)
    goal = task if encodes and not trainable else _goal(model, shapes, input_shape, task, n_outputs, encodes)
    if output_form(model, goal, encodes) == "encoding":
        encoding_layer(model)
    watches = any(str(getattr(callback, "monitor", "")).startswith("val_") for callback in built.callbacks)
    return NetworkFacts(goal, trainable, watches)


def check_input(model: keras.Model, input_shape: tuple[int, ...], remedy: str) -> None:
    """Refuse a network that cannot be given numbers with rows of this shape."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 and not given_inputs(model):
        raise InputError(
            f"The network has {len(inputs)} inputs, but gets one array. Make it the first stage of its chain, "
            "and give it a table, or as X a list or a dict with an array for each Input."
        )
    text = [type(layer).__name__ for layer in layers_of(model) if isinstance(layer, _TEXT_LAYERS)]
    if given_inputs(model):
        return _check_named_inputs(model, text)
    if text or (inputs and inputs[0].dtype == "string"):
        raise InputError(
            f"The network takes text, but text columns reach a network one-hot encoded. Remove its "
            f"{text[0] if text else 'string Input'}, and start it with `keras.Input((n_features,))`."
        )
    if inputs:
        expected, given = tuple(inputs[0].shape[1:]), taken_shape(model, input_shape)
        if not _suits(expected, given):
            if len(expected) > 1 and None not in expected and math.prod(expected) == math.prod(input_shape):
                remedy = f"Start it with `keras.Input({input_shape})` and `Reshape({expected})`."
            raise ShapeError(f"The network takes rows of shape {expected}, but they are {input_shape}. {remedy}")
    return None


def _check_named_inputs(model: keras.Model, text_layers: Sequence[str]) -> None:
    declared, given = declared_inputs(model), {each.name: each.shape for each in given_inputs(model)}
    if text_layers or any(tensor.dtype == "string" for tensor in declared.values()):
        raise InputError(
            f"The network takes text, but text columns reach it as codes. Remove its "
            f'{next(iter(text_layers), "string Input")}, and give the Input dtype="int32".'
        )
    for name, tensor in declared.items():
        if name not in given:
            raise InputError(f"The network's Input {name!r} matches nothing in X. {nearest(name, given)}")
        if not _suits(tensor.shape[1:], shape_for(tensor, given[name])):
            raise ShapeError(
                f"The network's Input {name!r} takes rows of shape {tensor.shape[1:]}, but they are {given[name]}."
                + " Give it the shape (n_features,), taking `n_features` as a parameter." * (name == "features")
            )
    if declared and (unused := [name for name in given if name not in declared]):
        raise InputError(f"X has {unused[0]!r}, for which the network has no Input. Remove it, or add the Input.")


def _suits(expected: Sequence[int | None], given: Sequence[int]) -> bool:
    return len(expected) == len(given) and all(
        size in (None, found) for size, found in zip(expected, given, strict=True)
    )


def check_loss_takes_weights(model: keras.Model, input_shape: tuple[int, ...]) -> None:
    """Keras would multiply a loss that is already the batch's mean by every weight, and so weigh no row."""
    own = [loss for loss in losses_of(model) if not is_stock(getattr(loss, "func", loss))]
    shapes, ranks = row_shapes(outputs_of(model, input_shape)) if own else [], []
    for loss in own:
        with suppress(Exception):  # it is for another output, or rejects these values
            half = keras.ops.full((2, *(shapes[0] or (1,))), 0.5)
            ranks.append(len(getattr(loss, "call", loss)(half, half).shape))
    if 0 in ranks:
        raise InputError(
            "The network's loss gives one number for a whole batch, so the rows cannot be weighed. "
            "Return one for each row, as `keras.ops.mean(..., axis=-1)` does."
        )


def is_bounded(model: keras.Model, x: np.ndarray) -> bool:
    """Whether some output, or its loss, cannot take a standardised target."""
    are_stock = all(is_stock(getattr(loss, "func", loss)) for loss in losses_of(model))
    if are_stock and any(word in loss_name(model) for word in _FOR_POSITIVE_TARGETS):
        return True
    if last_activation(model) == "linear" and len(getattr(model, "outputs", ())) == 1:
        return output_form(model, "regression", False) != "values"
    forward = ForwardPass(model, output_form(model, "regression", False))

    def predict_with(draw: Draw) -> np.ndarray:
        weights = [draw(each.shape).astype(each.dtype) if each.trainable else each.numpy() for each in model.weights]
        return forward.apply_eagerly(weights, x)

    return is_bounded_below(predict_with)


def _output_shapes(model: keras.Model, input_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    remedy = "Start it with `keras.Input(input_shape)`, taking `input_shape` or `n_features` as a parameter."
    check_input(model, input_shape, remedy)
    if (first := declared_input(model)) is not None and first.shape[0] is not None:
        raise InputError(f"The network fixes its batch size at {first.shape[0]}, but batches vary. {remedy}")
    try:
        create_weights(model, input_shape)
        return row_shapes(outputs_of(model, input_shape))
    except Exception as error:
        if not re.search("shape|dimension|ndim|axis|size", gist(error), re.IGNORECASE):
            remedy = "Check that plain `model.fit` runs it."
        if len(input_shape) == 1 and any(isinstance(layer, _SEQUENCE_LAYERS) for layer in layers_of(model)):
            remedy = "A table's row is flat: to make a sequence of it, start the network with `Reshape((-1, 1))`."
        raise ShapeError(f"The network fails on rows of shape {input_shape}: {gist(error)} {remedy}") from error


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
    if (
        encodes
        and shapes in ([tuple(input_shape)], [taken_shape(model, input_shape)])
        and (not fits or (task == "classification" and not classifies))
    ):
        return "reconstruction"
    if not fits:
        wanted = f"{n_outputs} classes" if task == "classification" else f"{n_outputs} target column(s) or quantile(s)"
        limit = " If its outputs are quantiles of one target, name them with --quantiles."
        raise InputError(
            f"The network's output has shape {' and '.join(map(str, shapes))} for each row, but there are {wanted}. "
            f"End it with `Dense(n_outputs)`, taking `n_outputs` as a parameter.{limit * (task == 'regression')}"
        )
    if task == "classification" and shapes != [(n_outputs,)] and "categorical" in loss_name(model):
        raise InputError(
            "The network has one output unit, but a loss that expects one for each class. "
            "Use `binary_crossentropy`, or end it with `Dense(n_outputs)`."
        )
    return task
