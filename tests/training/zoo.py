"""Ordinary models, each with what the engines are expected to make of it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import layers, losses, ops, optimizers
from keras.layers import Dense

from tests.training.helpers import BACKEND, dense, stack

SEQUENCE = (5, 3)


@dataclass
class Case:
    build: Callable
    shape: tuple = (4,)
    goal: str = "regression"
    outputs: int = 1
    labels: Callable = field(default=lambda y: y)
    tokens: bool = False
    weighted: bool = False
    noisy: bool = False
    tolerance: float = 2e-5
    declined: str = ""  # by both fast engines, for a reason with these words
    unstackable: str = ""  # on TensorFlow
    needs_tensorflow: bool = False


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner, self.head = Dense(4, "tanh"), Dense(1)

    def call(self, x):
        return self.head(x + self.inner(x))


class DoubledTargets(keras.Sequential):
    def train_step(self, *arguments):
        *state, (x, y) = arguments
        return super().train_step(*state, (x, 2 * y))


class Sampling(layers.Layer):
    """The middle of a variational autoencoder."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, mean):
        self.add_loss(0.1 * ops.mean(mean**2))
        return mean + 0.1 * keras.random.normal(ops.shape(mean), seed=self.seeds)


def compiled(model, loss="mse", **options):
    model.compile("adam", loss, **options)
    return model


def graph(function, shape=(4,), **options):
    inputs = keras.Input(shape)
    return compiled(keras.Model(inputs, function(inputs)), **options)


def two_heads(x):
    hidden = Dense(6, "tanh")(x)
    return [Dense(1)(hidden), Dense(2)(hidden)]


def attention(x):
    attended = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, use_bias=False)(x, x))
    return Dense(1)(layers.GlobalAveragePooling1D()(attended))


def adapted():
    normalise = layers.Normalization()
    normalise.adapt(np.arange(40.0).reshape(10, 4))
    return stack(normalise, Dense(4, "tanh"), Dense(1))


def pinball(actual, predicted):
    return ops.mean(ops.maximum(0.9 * (actual - predicted), -0.1 * (actual - predicted)))


def with_optimizer(make, **expected):
    return Case(lambda: dense(optimizer=make()), **expected)


def hidden(*make, **expected):
    return Case(lambda: stack(*[each() for each in make], Dense(1), shape=expected.get("shape", (4,))), **expected)


def classifier(units, activation, loss, classes, labels, **expected):
    def build():
        return stack(Dense(8, "tanh"), Dense(units, activation), loss=loss, metrics=["accuracy"])

    return Case(build, goal="classification", outputs=classes, labels=labels, **expected)


def one_hot(y):
    return np.eye(3, dtype="float32")[y]


def column(y):
    return y[:, None].astype("float32")


def tanh():
    return Dense(6, "tanh")


def sliced_codes(x):
    embedded = layers.Flatten()(layers.Embedding(10, 3)(ops.cast(x[:, :1], "int32")))
    return Dense(1)(layers.Concatenate()([embedded, x[:, 1:] / 10]))


def nested(x):
    scaler = layers.Normalization(mean=[0.5] * 4, variance=[2.0] * 4)
    tower = keras.Sequential([keras.Sequential([scaler, tanh()]), layers.BatchNormalization(), tanh()])
    return Dense(1)(layers.Concatenate()([tower(x), x]))


def adapted_lookup():
    lookup = layers.IntegerLookup()
    lookup.adapt([1, 1, 1, 4, 4, 7])
    return stack(lookup, layers.Embedding(4, 2), layers.Flatten(), Dense(1))


def by_automatic_name():
    model = stack(tanh(), tanh(), Dense(1))
    model.get_layer("dense_1").trainable = False
    return compiled(model)


def watching(monitor, *metrics):
    """Stops after two epochs if it finds the metric, since no gain is large enough."""

    def build():
        made = [metric() for metric in metrics]
        model = stack(tanh(), Dense(1, "sigmoid"), loss="binary_crossentropy", metrics=made)
        return model, [keras.callbacks.EarlyStopping(monitor, mode="max", min_delta=9, patience=1)]

    return Case(build, goal="classification", outputs=2, labels=column, unstackable="callbacks")


class Remembering(layers.Layer):
    def __init__(self, history):
        super().__init__()
        self.history = history

    def call(self, x):
        return x * self.history


def residual_blocks(x):
    hidden = Dense(6)(x)
    for _ in range(2):
        hidden = layers.Add()([hidden, Dense(6, "gelu")(layers.LayerNormalization()(hidden))])
    return Dense(1)(layers.Multiply()([hidden, Dense(6, "sigmoid")(x)]))


class StopsOnMetrics(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.optimizer.learning_rate = logs["mae"] / 20


def loading_weights():
    model = dense()
    model.set_weights([np.full(weight.shape, 0.1) * np.arange(weight.shape[-1]) for weight in model.weights])
    return model


CALLS = []


def counting_calls():
    CALLS.append(None)
    return stack(Dense(8 if len(CALLS) < 10**6 else 9, "tanh"), Dense(1))


def drawing_its_shape():
    return stack(Dense(8 + (random.random() < 1e-6), "tanh"), Dense(1))


# Their first builds are all alike, and yet each fit must have its own.
REBUILT = {each.__name__: Case(each) for each in (loading_weights, counting_calls, drawing_its_shape)}
LOOKUP = {"tokens": True, "needs_tensorflow": True}

ZOO = {
    **REBUILT,
    "residual_blocks": Case(lambda: graph(residual_blocks), tolerance=1e-4),
    "prelu": hidden(lambda: Dense(6), lambda: layers.PReLU(keras.initializers.Constant(0.2))),
    "warm_up": with_optimizer(
        lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.0, 5, warmup_target=0.05, warmup_steps=3))
    ),
    "metrics_and_own_callback": Case(lambda: (dense(metrics=["mae"]), [StopsOnMetrics()]), unstackable="callbacks"),
    "rescaling": hidden(lambda: layers.Rescaling(0.5, 0.1), tanh),
    "discretization": hidden(
        lambda: layers.Discretization([-1.0, 0.0, 1.0], output_mode="count"), tanh, unstackable="program"
    ),
    "category_encoding": hidden(
        lambda: layers.CategoryEncoding(10, "multi_hot"), tanh, tokens=True, unstackable="program"
    ),
    "integer_lookup": hidden(
        lambda: layers.IntegerLookup(vocabulary=[1, 2, 3], output_mode="count"), tanh, unstackable="program", **LOOKUP
    ),
    "adapted_lookup": Case(adapted_lookup, unstackable="Embedding", **LOOKUP),
    "hashing": hidden(
        lambda: layers.Hashing(5), lambda: layers.Embedding(5, 2), layers.Flatten, unstackable="Embedding", **LOOKUP
    ),
    "sliced_codes": Case(lambda: graph(sliced_codes), tokens=True, unstackable="Embedding"),
    "nested": Case(lambda: graph(nested), tolerance=1e-4),
    "trailing_axis": Case(lambda: stack(layers.LSTM(3), Dense(1), shape=(4, 1)), unstackable="LSTM"),
    "automatic_name": Case(by_automatic_name),
    "unnamed_metric": watching("val_auc", keras.metrics.AUC),
    "named_metric": watching("val_area", lambda: keras.metrics.AUC(name="area")),
    "second_metric": watching("val_precision_1", keras.metrics.Precision, lambda: keras.metrics.Precision(0.3)),
    "metric_as_text": watching("val_accuracy", lambda: "accuracy"),
    "attribute_named_history": hidden(lambda: Remembering(0.5), tanh),
    "the_same_with_another_value": hidden(lambda: Remembering(2.0), tanh),
    "rate_scheduler": Case(
        lambda: (dense(), [keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch))]),
        unstackable="callbacks",
    ),
    "dense": Case(dense),
    "batchnorm": hidden(lambda: Dense(6, use_bias=False), layers.BatchNormalization),
    "bias_before_batchnorm": hidden(lambda: Dense(6), layers.BatchNormalization, tolerance=2e-2),
    "layernorm": hidden(tanh, layers.LayerNormalization),
    "dropout": hidden(tanh, lambda: layers.Dropout(0.3), noisy=True),
    "noise": hidden(
        lambda: layers.GaussianNoise(0.2),
        tanh,
        lambda: layers.GaussianDropout(0.2),
        lambda: layers.AlphaDropout(0.2),
        noisy=True,
    ),
    "weight_penalty": hidden(lambda: Dense(6, "tanh", kernel_regularizer="l2")),
    "activity_penalty": hidden(lambda: Dense(6, "tanh", activity_regularizer="l1")),
    "max_norm": hidden(lambda: Dense(6, kernel_constraint=keras.constraints.MaxNorm(0.5)), unstackable="constraints"),
    "frozen_layer": hidden(lambda: Dense(6, "tanh", trainable=False)),
    "lambda": hidden(lambda: layers.Lambda(lambda x: x * np.arange(4, dtype="float32")), tanh),
    "adapted_normalization": Case(adapted),
    "subclassed": Case(lambda: compiled(Residual())),
    "no_input_layer": Case(lambda: compiled(keras.Sequential([tanh(), Dense(1)]))),
    "custom_train_step": Case(
        lambda: compiled(DoubledTargets([keras.Input((4,)), tanh(), Dense(1)])), unstackable="train_step"
    ),
    "custom_scalar_loss": Case(lambda: dense(loss=pinball)),
    "summed_loss": Case(lambda: dense(loss=losses.MeanSquaredError(reduction="sum"))),
    "flat_output": Case(lambda: stack(tanh(), Dense(1), layers.Reshape(()))),
    "three_targets": Case(lambda: stack(tanh(), Dense(3), loss="huber"), outputs=3),
    "two_heads": Case(
        lambda: graph(two_heads, loss=["mse", "mae"], loss_weights=[1.0, 0.5]),
        outputs=3,
        labels=lambda y: (y[:, :1], y[:, 1:]),
    ),
    "steps_per_execution": Case(lambda: dense(steps_per_execution=2)),
    "sparse_logits": classifier(3, None, losses.SparseCategoricalCrossentropy(from_logits=True), 3, lambda y: y),
    "one_hot": classifier(3, "softmax", "categorical_crossentropy", 3, one_hot),
    "class_weights": classifier(1, "sigmoid", "binary_crossentropy", 2, column, weighted=True),
    "hinge": classifier(1, None, "hinge", 2, column, unstackable="program"),
    "autoencoder": Case(lambda: stack(Dense(2, name="encoding"), Dense(4)), goal="reconstruction"),
    "sampling": Case(lambda: stack(Dense(2), Sampling(), Dense(4)), goal="reconstruction", unstackable="program"),
    "sgd": with_optimizer(lambda: optimizers.SGD(0.05, momentum=0.9, nesterov=True)),
    "rmsprop": with_optimizer(optimizers.RMSprop),
    "adamw": with_optimizer(lambda: optimizers.AdamW(0.01, weight_decay=0.1)),
    "nadam": with_optimizer(optimizers.Nadam),
    "adagrad": with_optimizer(lambda: optimizers.Adagrad(0.1)),
    "lamb": with_optimizer(optimizers.Lamb, unstackable="Lamb"),
    "adafactor": with_optimizer(optimizers.Adafactor, unstackable="Adafactor"),
    "clipnorm": with_optimizer(lambda: optimizers.SGD(0.1, clipnorm=0.1), unstackable="clipped"),
    "global_clipnorm": with_optimizer(lambda: optimizers.SGD(0.1, global_clipnorm=0.1), unstackable="clipped"),
    "schedule": with_optimizer(lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.05, 2, 0.5))),
    "accumulation": with_optimizer(lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2)),
    "ema": with_optimizer(lambda: optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8)),
    "embedding": hidden(lambda: layers.Embedding(10, 3), layers.Flatten, tokens=True, unstackable="Embedding"),
    "masked_embedding": hidden(
        lambda: layers.Embedding(10, 3, mask_zero=True), lambda: layers.GRU(3), tokens=True, unstackable="layers"
    ),
    "lstm": hidden(lambda: layers.LSTM(4), shape=SEQUENCE, unstackable="LSTM"),
    "lstm_dropout": hidden(lambda: layers.LSTM(4, dropout=0.2), shape=SEQUENCE, unstackable="LSTM"),
    "sequence_output": Case(
        lambda: stack(layers.GRU(3, return_sequences=True), Dense(1), shape=SEQUENCE),
        shape=SEQUENCE,
        outputs=5,
        labels=lambda y: y[..., None],
        unstackable="GRU",
    ),
    "attention": Case(lambda: graph(attention, SEQUENCE), shape=SEQUENCE),
    "conv1d": hidden(lambda: layers.Conv1D(3, 2), layers.Flatten, shape=SEQUENCE, unstackable="Conv1D"),
    "conv2d": hidden(
        lambda: layers.Conv2D(2, 2), layers.MaxPooling2D, layers.Flatten, shape=(5, 5, 1), unstackable="Conv2D"
    ),
    "callbacks": Case(
        lambda: (
            dense(optimizer=optimizers.Adam(0.05), metrics=["mae"]),
            [
                keras.callbacks.ReduceLROnPlateau("val_mae", factor=0.5, patience=0, min_delta=1.0),
                keras.callbacks.EarlyStopping("val_mae", min_delta=1.0, patience=2, restore_best_weights=False),
                keras.callbacks.TerminateOnNaN(),
            ],
        ),
        unstackable="callbacks",
    ),
    "run_eagerly": Case(lambda: dense(run_eagerly=True), declined="run_eagerly"),
    "batch_callback": Case(
        lambda: (dense(), [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]),
        declined="within an epoch",
    ),
}


ZOO = {name: case for name, case in ZOO.items() if BACKEND == "tensorflow" or not case.needs_tensorflow}


# These run on `native`, which declines all the others.
DENSE = [
    "rescaling",
    "automatic_name",
    "unnamed_metric",
    "named_metric",
    "second_metric",
    "metric_as_text",
    "rate_scheduler",
    "dense",
    "batchnorm",
    "bias_before_batchnorm",
    "dropout",
    "weight_penalty",
    "frozen_layer",
    "adapted_normalization",
    "no_input_layer",
    "summed_loss",
    "flat_output",
    "three_targets",
    "two_heads",
    "steps_per_execution",
    "sparse_logits",
    "one_hot",
    "class_weights",
    "hinge",
    "autoencoder",
    "sgd",
    "rmsprop",
    "adamw",
    "clipnorm",
    "global_clipnorm",
    "callbacks",
    "sliced_codes",
    "nested",
    "layernorm",
    "schedule",
    "embedding",
    "residual_blocks",
    "prelu",
    "warm_up",
    "metrics_and_own_callback",
    *REBUILT,
]


def expected_refusal(name, engine):
    case = ZOO[name]
    if engine == "keras":
        return ""
    if engine == "native":
        return "" if name in DENSE else "it has"
    return case.declined or (case.unstackable if (engine, BACKEND) == ("stacked", "tensorflow") else "")
