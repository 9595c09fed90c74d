"""From a compiled Keras model's loss, optimiser and penalties to a dense model, if the core has them all."""

import warnings
from typing import Any

import keras
from keras import losses, optimizers, regularizers

from pipeline.training.dense.graph import NotDense, require
from pipeline.training.dense.model import DenseModel, Head, Optimizer, Trainable
from pipeline.training.keras.backends import NAME
from pipeline.training.keras.dense_layers import DenseLayers
from pipeline.training.keras.introspection import layers_of
from pipeline.training.keras.schedules import schedule_of
from pipeline.training.spec import Goal

_LOSSES = {
    "mse": (losses.mean_squared_error, losses.MeanSquaredError),
    "mae": (losses.mean_absolute_error, losses.MeanAbsoluteError),
    "mape": (losses.mean_absolute_percentage_error, losses.MeanAbsolutePercentageError),
    "msle": (losses.mean_squared_logarithmic_error, losses.MeanSquaredLogarithmicError),
    "huber": (losses.huber, losses.Huber),
    "log_cosh": (losses.log_cosh, losses.LogCosh),
    "poisson": (losses.poisson, losses.Poisson),
    "hinge": (losses.hinge, losses.Hinge),
    "squared_hinge": (losses.squared_hinge, losses.SquaredHinge),
    "binary": (losses.binary_crossentropy, losses.BinaryCrossentropy),
    "categorical": (
        *(losses.categorical_crossentropy, losses.CategoricalCrossentropy),
        *(losses.sparse_categorical_crossentropy, losses.SparseCategoricalCrossentropy),
    ),
}
_FOR_CLASSES = ("hinge", "squared_hinge", "categorical")
_PROBABILITIES = {"binary": "sigmoid", "categorical": "softmax"}


def dense_model(model: keras.Model, found: DenseLayers, goal: Goal) -> DenseModel:
    require(not model.run_eagerly, "run_eagerly=True")
    require(keras.config.floatx() == "float32" and keras.config.epsilon() == 1e-7, "other numerics than Keras's own")
    require(all(layer.activity_regularizer is None for layer in layers_of(model)), "an activity regularizer")
    claimed = {place for layer in found.architecture.layers for place in layer.weights[:2]}
    places = {id(weight): place for place, weight in enumerate(model.weights)}
    tables = {layer.weights[0] for layer in found.architecture.layers if layer.kind == "embedding"}
    trainable = {places[id(each)]: _trainable(each, places[id(each)] in tables) for each in model.trainable_weights}
    optimizer = _optimizer(model.optimizer)
    require(
        not (optimizer.clipvalue and any(each.is_sparse for each in trainable.values())), "clipvalue on an Embedding"
    )
    require(trainable.keys() <= claimed, "trainable weights outside its layers")
    weights = _each_output(model, compile_settings(model).get("loss_weights"))
    heads = [
        _head(found, output, loss, 1.0 if weight is None else weight, goal)
        for output, loss, weight in zip(
            found.architecture.outputs, _each_output(model, model.loss), weights, strict=True
        )
    ]
    return DenseModel(found.architecture, tuple(heads), (optimizer,), trainable, NAME)


def compile_settings(model: keras.Model) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about lambdas, which need not be read back here
            return model.get_compile_config()
    except Exception:  # whatever the user's own class raises
        raise NotDense("a loss or a metric that cannot describe itself") from None


def _each_output(model: keras.Model, given: Any) -> list[Any]:
    """One of `compile`'s arguments, for each output in turn."""
    is_graph = isinstance(model, keras.Function)
    names = sorted(model.output) if is_graph and isinstance(model.output, dict) else None
    names = names or (model.output_names if is_graph else [""])
    if isinstance(given, dict):
        require(given.keys() == set(names), "an output without a loss or a weight of its own")
        return [given[name] for name in names]
    if isinstance(given, list | tuple):
        require(len(given) == len(names), "an output without a loss or a weight of its own")
        return list(given)
    return [given] * len(names)


def _head(found: DenseLayers, output: int, loss: Any, weight: Any, goal: Goal) -> Head:
    require(isinstance(weight, int | float), "a loss weight that is not a number")
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    name = next((name for name, kinds in _LOSSES.items() if any(each in (loss, type(loss)) for each in kinds)), "")
    described = f"the loss {getattr(loss, '__name__', type(loss).__name__)}"
    require(name and (goal == "classification" or name not in _FOR_CLASSES), described)
    settings = loss.get_config() if isinstance(loss, keras.Loss) else {}
    reduction = settings.get("reduction", "mean")
    require(reduction in ("mean", "sum_over_batch_size", "sum"), f"a loss reduced by {reduction}")
    require(settings.get("axis", -1) == -1 and settings.get("ignore_class") is None, f"{described} with these settings")
    require(getattr(loss, "dtype", "float32") == "float32", "a loss that is not float32")
    parameter = getattr(loss, "delta", 1.0) if name == "huber" else settings.get("label_smoothing", 0.0)
    parameter = keras.config.epsilon() if name == "poisson" else settings.get("delta", parameter)
    if name in _PROBABILITIES:
        output, name = _cross_entropy(found, output, name, bool(settings.get("from_logits")))
    return Head(output, name, float(parameter), float(weight), reduction == "sum")


def _cross_entropy(found: DenseLayers, output: int, name: str, from_logits: bool) -> tuple[int, str]:
    """The layer that the loss reads, and how. On TensorFlow, Keras goes back to the logits; on JAX it clips."""
    last = found.architecture.layers[output]
    if from_logits:
        require(last.activation not in _PROBABILITIES.values(), f"from_logits=True after a {last.activation}")
        return output, f"{name}_logits"
    is_direct = last.activation == _PROBABILITIES[name] and output not in found.rearranged
    require(is_direct, f"a cross-entropy that does not follow a {_PROBABILITIES[name]} directly")
    return (last.source, f"{name}_logits") if NAME == "tensorflow" else (output, f"{name}_probabilities")


def _trainable(weight: keras.Variable, is_embedding: bool) -> Trainable:
    penalty = weight.regularizer
    require(weight.constraint is None, "weight constraints")
    known = (type(None), regularizers.L1, regularizers.L2, regularizers.L1L2)
    require(type(penalty) in known, f"the regularizer {getattr(penalty, '__name__', type(penalty).__name__)}")
    is_sparse = is_embedding and NAME == "tensorflow" and penalty is None  # a penalty's gradient makes it dense
    return Trainable(float(getattr(penalty, "l1", 0)), float(getattr(penalty, "l2", 0)), is_sparse=is_sparse)


def _optimizer(optimizer: Any) -> Optimizer:
    kind = type(optimizer)
    own: dict[str, Any]
    if kind is optimizers.SGD:
        own = {"kind": "sgd", "momentum": optimizer.momentum, "variant": optimizer.nesterov}
    elif kind is optimizers.RMSprop:
        own = {"kind": "rmsprop", "momentum": optimizer.momentum, "rho": optimizer.rho, "variant": optimizer.centered}
    elif kind in (optimizers.Adam, optimizers.AdamW):
        own = {"kind": "adam", "momentum": optimizer.beta_1, "rho": optimizer.beta_2, "variant": optimizer.amsgrad}
    else:
        raise NotDense(f"the optimizer {kind.__name__}")
    for name in ("use_ema", "gradient_accumulation_steps", "loss_scale_factor"):
        require(not getattr(optimizer, name), f"an optimizer with {name}")
    require(
        not any(name.startswith("_exclude_from_weight") for name in vars(optimizer)), "exclusions from weight decay"
    )
    require(not any(name in vars(optimizer) for name in ("apply", "update_step")), "a method replaced on its optimizer")
    for name in ("epsilon", "weight_decay", "clipvalue", "clipnorm", "global_clipnorm"):
        own[name] = getattr(optimizer, name, None) or 0.0
    numbers = [value for name, value in own.items() if name != "kind"]
    require(all(isinstance(value, int | float) for value in numbers), "an optimizer setting that is not a plain number")
    require(kind is optimizers.SGD or own["epsilon"] > 1e-30, "an optimizer without an epsilon")
    return Optimizer(learning_rate=0.0 if schedule_of(optimizer) else float(optimizer.learning_rate.numpy()), **own)
