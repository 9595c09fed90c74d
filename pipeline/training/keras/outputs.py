"""What a network's output means, and the form in which its loss expects the target."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np

from pipeline.errors import InputError
from pipeline.training.heads import LossAt, regression_form, takes_signs
from pipeline.training.keras.inputs import as_input, given_inputs, taken_shape
from pipeline.training.keras.introspection import is_stock, layers_of
from pipeline.training.spec import Goal, Network, Rows

ENCODING = "encoding"  # the name of the layer that a network hands on


class ModelRows(NamedTuple):
    """Rows as a network takes them. `x` has the structure of its inputs, and `y` that of its outputs."""

    x: Any
    y: Any
    weights: Any = None

    @property
    def n_rows(self) -> int:
        return len(self.x if isinstance(self.x, np.ndarray) else keras.tree.flatten(self.x)[0])

    def batch(self) -> tuple[Any, ...]:
        return self[:2] if self.weights is None else tuple(self)


def outputs_of(model: keras.Model, input_shape: tuple[int, ...]) -> Any:
    """The model's outputs for some batch, of which only the structure and the shapes matter."""
    if given_inputs(model):
        rows = as_input(model, np.zeros((2, *input_shape)))
        if not isinstance(model, keras.Function):
            return model(rows)
        symbols = keras.tree.map_structure(
            lambda each: keras.KerasTensor((None, *each.shape[1:]), each.dtype.name), rows
        )
        return model.compute_output_spec(symbols)
    input_shape = taken_shape(model, input_shape)
    if isinstance(model, (keras.Function, keras.Sequential)) and model.built:
        return model.compute_output_spec(keras.KerasTensor((None, *input_shape)))
    return model(np.zeros((2, *input_shape), keras.config.floatx()))


def row_shapes(outputs: Any) -> list[tuple[int, ...]]:
    return [tuple(output.shape[1:]) for output in keras.tree.flatten(outputs)]


def fits_target(shapes: list[tuple[int, ...]], goal: Goal, n_outputs: int) -> bool:
    if goal == "classification":
        return shapes == [(n_outputs,)] or (n_outputs == 2 and shapes in ([(1,)], [()]))
    return sum(math.prod(size or 0 for size in shape) for shape in shapes) == n_outputs


def losses_of(model: keras.Model) -> list[Any]:
    """The model's losses, as functions or objects."""
    named = keras.tree.flatten(getattr(model, "loss", None))
    return [keras.losses.get(loss) for loss in named if loss is not None]


def loss_name(model: keras.Model) -> str:
    """What the model's losses are called, in lower case; empty if it has none."""
    return " ".join(map(_name, losses_of(model)))


def _name(loss: Any) -> str:
    kind = getattr(loss, "func", loss)
    return getattr(kind, "__name__", type(kind).__name__).lower()


def columns_for(network: Network, model: keras.Model, outputs: Any, rows: Rows) -> ModelRows:
    x = rows.x
    shapes = row_shapes(outputs)
    floats = keras.config.floatx()
    if network.goal == "classification" and "sparse" in loss_name(model):
        parts = [np.asarray(rows.y, "int32").reshape(-1)]
    elif network.has_quantiles and network.goal == "regression":
        parts = [np.asarray(rows.y, floats).reshape(-1, *_one_targets_shape(model, shape)) for shape in shapes]
    else:
        if network.goal == "reconstruction":
            flat = x
        elif network.goal == "classification" and shapes == [(network.n_outputs,)]:
            flat = np.reshape(rows.y, (-1, 1)) == np.arange(network.n_outputs)
        elif network.goal == "classification" and _takes_signs(model):
            flat = 2 * rows.y - 1
        else:
            flat = rows.y
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        pieces = np.split(np.asarray(flat, floats).reshape(len(x), -1), ends[:-1], axis=1)
        # Against an output of shape (n,), Keras's losses keep one value a row only if the target is (n, 1).
        # A user's `Loss` class gets no such help, and would broadcast the two to (n, n).
        scalar = () if any(isinstance(loss, keras.Loss) and not is_stock(loss) for loss in losses_of(model)) else (1,)
        parts = [piece.reshape(len(x), *(shape or scalar)) for piece, shape in zip(pieces, shapes, strict=True)]
    weights = rows.weights
    if weights is not None:
        weights = np.asarray(weights, floats).reshape(len(x), *[1] * (len(shapes[0]) - 1))
    return ModelRows(as_input(model, x), keras.tree.pack_sequence_as(outputs, parts), weights)


def _one_targets_shape(model: keras.Model, output: tuple[int, ...]) -> tuple[int, ...]:
    """For an output of several quantiles: a column, or flat if only that pairs each row with its own target.

    A loss that compares every row with every other stays the same when the targets change places.
    """
    column = (1,) * len(output)
    if math.prod(output) == 1 or not (losses := losses_of(model)):
        return column
    y = np.linspace(0.1, 0.9, math.prod(output) + 2, dtype="float32")
    predicted = keras.ops.convert_to_tensor(np.multiply.outer(y, np.ones(output, "float32")))
    for shape in (column, ()):
        with suppress(Exception), keras.StatelessScope():  # it may not take this shape at all
            targets = (keras.ops.convert_to_tensor(each.reshape(-1, *shape)) for each in (y, y[::-1].copy()))
            paired, swapped = (float(keras.ops.mean(losses[0](each, predicted))) for each in targets)
            if not math.isclose(paired, swapped, rel_tol=1e-4):
                return shape
    raise InputError("The loss does not pair each row's quantiles with its own target, which is given as one column.")


def output_form(model: keras.Model, goal: Goal, encodes: bool) -> str:
    """How to read the model's output: see `read_output`. Stored models keep this text."""
    if encodes:
        return "output" if _is_bare_encoder(model) else "encoding"
    if goal != "classification":
        return _regression_form(model) if goal == "regression" else "output"
    activation = last_activation(model)
    if activation in ("softmax", "sigmoid"):
        return "probabilities"
    if activation == "log_softmax" or any(_takes_logits(loss) for loss in losses_of(model)):
        return "logits"
    if _takes_signs(model):
        return "scores"
    name = loss_name(model)
    if "crossentropy" in name and activation == "linear":
        raise InputError(
            "The network ends in a linear layer, but its loss expects probabilities. "
            "End it with a softmax or a sigmoid, or give the loss `from_logits=True`."
        )
    if "crossentropy" in name or activation is None:
        return "scores" if "hinge" in name else "probabilities" if name else "logits"
    if "hinge" in name or getattr(_last_layer(model), "units", 2) > 1:
        return "scores"
    # One linear unit: Keras's regression losses pull it towards 0 and 1; a frozen one can only be a logit.
    if all(is_stock(loss) for loss in losses_of(model)):
        return "probabilities" if name else "logits"
    raise InputError("It is not clear whether the network's one output is a probability. End it with a sigmoid.")


def _regression_form(model: keras.Model) -> str:
    """Targets between 0 and 1, such as several labels, may be trained as logits."""

    def form(loss: Any) -> str:
        if _takes_logits(loss):
            return "logits" if "categorical" in _name(loss) else "logistic"
        return "values" if is_stock(getattr(loss, "func", loss)) else regression_form(_loss_at(model, loss))

    forms = set(map(form, losses_of(model))) or {"values"}
    if len(forms) > 1:
        raise InputError(
            "Only some of the network's outputs are logits. End those with a sigmoid, without `from_logits`."
        )
    return "values" if forms == {"values"} or last_activation(model) in ("softmax", "sigmoid") else forms.pop()


def _takes_signs(model: keras.Model) -> bool:
    """Keras's own hinges turn 0 into -1 by themselves."""
    own = [loss for loss in losses_of(model) if not is_stock(getattr(loss, "func", loss))]
    if not own or getattr(_last_layer(model), "units", 1) != 1 or last_activation(model) == "sigmoid":
        return False
    return takes_signs(_loss_at(model, own[0]))


def _loss_at(model: keras.Model, loss: Any) -> LossAt:
    def at(outputs: np.ndarray, targets: np.ndarray) -> float:
        declared = getattr(model, "outputs", None)
        ones = np.ones((2, *(declared[0].shape[1:] if declared else (1,))))
        with keras.StatelessScope():
            found = loss(*(keras.ops.cast((ones.T * values).T, "float32") for values in (targets, outputs)))
        return float(keras.ops.mean(found))

    return at


def last_activation(model: keras.Model) -> str | None:
    """The name of the function that the output last passed through, where that can be told."""
    last = _last_layer(model)
    if not isinstance(model, (keras.Function, keras.Sequential)) and losses_of(model):
        return None  # a subclassed model calls its layers in any order, so its loss is the better witness
    if is_stock(last) and type(last).__name__ in ("Softmax", "Sigmoid"):  # the layer, or one of `keras.ops`
        return type(last).__name__.lower()
    if isinstance(last, (keras.layers.Dense, keras.layers.Activation)):
        return getattr(last.activation, "__name__", None)
    return None


def encoding_layer(model: keras.Model) -> tuple[keras.Layer, bool]:
    """The layer that holds the encoding, and whether that is its output rather than its input."""
    for layer in layers_of(model):
        if layer.name == ENCODING:
            return layer, True
    weighted = [layer for layer in model.layers if layer.weights]
    if len(weighted) == 1 and isinstance(weighted[0], keras.Model):
        return encoding_layer(weighted[0])
    if len(weighted) < 2:
        raise InputError(
            "The network has no hidden layer to hand on to the next stage. "
            f"Add one, or give the layer to hand on `name={ENCODING!r}`."
        )
    return weighted[-1], False


def _is_bare_encoder(model: keras.Model) -> bool:
    """A model that was never given a loss has no head to cut off: its output is the encoding."""
    has_loss = getattr(model, "compiled", False)
    return not has_loss and not any(layer.name == ENCODING for layer in layers_of(model))


def _last_layer(model: keras.Model) -> Any:
    steps = model.operations if isinstance(model, keras.Function) else model.layers
    steps = [step for step in steps if not isinstance(step, (keras.layers.Flatten, keras.layers.Reshape))]
    last = steps[-1] if steps else None
    return _last_layer(last) if isinstance(last, keras.Model) else last


def _takes_logits(loss: Any) -> bool:
    settings = loss.get_config() if isinstance(loss, keras.Loss) and is_stock(loss) else getattr(loss, "keywords", {})
    return bool(settings.get("from_logits") or getattr(loss, "from_logits", False))
