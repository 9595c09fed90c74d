"""Each part of the native core, in every build that this processor runs, against plain `model.fit`."""

import random

import keras
import numpy as np
import pytest
from keras import layers, losses, optimizers, regularizers
from keras.layers import Dense

from pipeline.errors import InputError
from pipeline.training.core import library
from pipeline.training.dense import trainer
from pipeline.training.dense.model import KERAS_ACTIVATIONS, Trainable
from pipeline.training.spec import Choice, Replica, Rows
from tests.training.helpers import (
    BACKEND,
    assert_matches,
    choose_engine,
    dense,
    fit,
    fit_networks,
    network,
    plain_fit,
    replica,
    rows,
    stack,
)
from tests.training.zoo import Case, classifier, column, compiled, graph, hidden, one_hot, tanh, with_optimizer


def with_loss(loss, activation=None, **expected):
    return Case(lambda: stack(tanh(), Dense(2, activation), loss=loss), outputs=2, **expected)


def with_callbacks(*make, **options):
    return Case(lambda: (dense(optimizer=optimizers.Adam(0.05), **options), [each() for each in make]))


def branching(x):
    trunk = layers.Dropout(0.2)(layers.BatchNormalization()(Dense(19, "relu")(x)))
    return [Dense(1)(Dense(5, "gelu")(trunk)), Dense(2)(trunk)]


def nested(x):
    return Dense(1)(keras.Sequential([tanh(), keras.Sequential([Dense(3, "elu")])])(x))


class Halving(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])
        self.model.stop_training = epoch == 1


class Calibrating(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.layers[-1].scale = 0.5


class Recompiling(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.compile("adam", "mae")
            self.model.make_train_function(force=True)


def arithmetic(x):
    hidden, gate = Dense(19, "tanh")(x), Dense(1, "sigmoid")(x[:, 1:3])
    mixed = layers.Average()([hidden * gate, hidden * hidden, layers.Subtract()([gate, hidden])])
    return Dense(1)(keras.ops.concatenate([1 - mixed[..., 2:18] / 3, 2 * x - 1, gate + gate], axis=-1))


def embedded(optimizer, **options):
    """Few codes, so that a batch repeats them."""

    def body(x):
        tables = [layers.Embedding(3, width, **options) for width in (2, 17)]
        codes = keras.ops.cast(x[:, :2], "int32"), x[:, 2]
        parts = [layers.Flatten()(table(each)) for table, each in zip(tables, codes, strict=True)]
        return Dense(1)(tanh()(layers.Concatenate()([*parts, x[:, 3:]])))

    def build():
        model = graph(body)
        model.compile(optimizer(), "mse")
        return model

    return Case(build, tokens=True)


def rate_by_the_weights():
    kernel = (model := dense()).layers[0].kernel

    def rate(epoch):
        kernel.assign(kernel * 0.9)
        return 0.1 / float(keras.ops.norm(kernel))

    return model, [keras.callbacks.LearningRateScheduler(rate)]


class Sawtooth(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return keras.ops.cond(step % 3 == 0, lambda: keras.ops.array(0.05), lambda: keras.ops.array(0.01))

    def get_config(self):
        return {}


SPARSE = losses.SparseCategoricalCrossentropy
CASES = {
    **{name: hidden(lambda name=name: Dense(9, name)) for name in KERAS_ACTIVATIONS},
    "activation_layers": hidden(
        *(lambda: Dense(17), lambda: layers.LeakyReLU(0.1), lambda: Dense(5), lambda: layers.ELU(0.5)),
        *(lambda: Dense(7), lambda: layers.ReLU(negative_slope=0.3), layers.Softmax, lambda: layers.Activation("tanh")),
    ),
    **{name: with_loss(name) for name in ("mae", "mape", "huber", "log_cosh")},
    "huber_delta": with_loss(losses.Huber(0.3)),
    "msle": with_loss("msle", "softplus"),
    "poisson": with_loss("poisson", "exponential"),
    "squared_hinge": classifier(1, None, "squared_hinge", 2, column),
    "binary": classifier(1, "sigmoid", losses.BinaryCrossentropy(label_smoothing=0.1), 2, column, weighted=True),
    "binary_logits": classifier(1, None, losses.BinaryCrossentropy(from_logits=True), 2, column),
    "sparse": classifier(3, "softmax", SPARSE(), 3, lambda y: y, weighted=True),
    "smoothed": classifier(3, None, losses.CategoricalCrossentropy(True, 0.2), 3, one_hot),
    "plain_sgd": with_optimizer(lambda: optimizers.SGD(0.05, weight_decay=0.1)),
    "momentum": with_optimizer(lambda: optimizers.SGD(0.05, 0.8, clipvalue=0.1)),
    "centred_rmsprop": with_optimizer(lambda: optimizers.RMSprop(0.01, 0.8, 0.5, centered=True)),
    "amsgrad": with_optimizer(lambda: optimizers.Adam(0.05, 0.7, 0.5, 1e-3, amsgrad=True)),
    "penalties": hidden(
        lambda: Dense(9, "tanh", kernel_regularizer=regularizers.L1L2(0.02, 0.1), bias_regularizer="l1")
    ),
    "bare_batchnorm": hidden(lambda: Dense(9, "relu"), lambda: layers.BatchNormalization(center=False, scale=False)),
    "frozen_batchnorm": hidden(tanh, lambda: layers.BatchNormalization(trainable=False), tanh),
    "arithmetic": Case(lambda: graph(arithmetic)),
    "embedded": embedded(lambda: optimizers.Adam(0.02, global_clipnorm=0.5)),
    "embedded_rmsprop": embedded(lambda: optimizers.RMSprop(0.01, clipnorm=0.1)),
    "embedded_with_penalty": embedded(lambda: optimizers.Adam(0.02), embeddings_regularizer="l2"),
    "bare_layernorm": hidden(lambda: layers.LayerNormalization(center=False), tanh, layers.LayerNormalization),
    "prelu": hidden(layers.PReLU, lambda: Dense(17), layers.PReLU),
    "rate_by_the_weights": Case(rate_by_the_weights),
    "own_schedule": with_optimizer(lambda: optimizers.SGD(Sawtooth(), 0.5)),
    "flattened": hidden(layers.Flatten, tanh, shape=(3, 2)),
    "nested": Case(lambda: graph(nested)),
    "branching": Case(
        lambda: graph(branching, loss=["mse", "huber"], loss_weights=[0.3, 2.0]),
        outputs=3,
        labels=lambda y: (y[:, :1], y[:, 1:]),
        noisy=True,
        tolerance=2e-4,
    ),
    "layer_as_activation": hidden(lambda: Dense(9, layers.LeakyReLU(0.1))),
    "calibrated": Case(lambda: (stack(tanh(), Dense(1), layers.Rescaling(1.0)), [Calibrating()])),
    "own_callback": with_callbacks(Halving),
    "best_weights": with_callbacks(
        lambda: keras.callbacks.EarlyStopping("val_mae", min_delta=9, patience=1, restore_best_weights=True),
        metrics=["mae"],
    ),
}
QUICK = (
    "activation_layers",
    "sparse",
    "centred_rmsprop",
    "branching",
    "own_callback",
    "calibrated",
    "arithmetic",
    "embedded",
)


def table(case, count, seed):
    x, y = (made := rows(count, seed, case.shape, case.outputs)).x, np.abs(made.y) + 0.1
    if case.goal == "classification":
        y = np.digitize(y[:, 0], [0.6, 1.2] if case.outputs == 3 else [0.9])
    x = np.abs(x).clip(max=2.5) if case.tokens else x
    return Rows(x, y, np.where(y == 1, 3.0, 0.5) if case.weighted else None)


def assert_every_build_matches(net, one, oracle, monkeypatch, tolerance=5e-5):
    choice = choose_engine(net, "native", one)
    for core in library.cores().usable:
        monkeypatch.setattr(trainer, "cores", lambda core=core: library.Cores((core,)))
        (trained,) = fit_networks(net, choice, [one])
        assert_matches(trained, *oracle, tolerance)
    expected = np.hstack(keras.tree.flatten(oracle[0](one.train.x)))
    if net.goal == "regression":
        np.testing.assert_allclose(trained.apply(one.train.x), expected, 20 * tolerance, 20 * tolerance)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_it_trains_as_keras_does(name, monkeypatch):
    case = CASES[name]
    net = network(case.build, shape=case.shape, goal=case.goal, outputs=case.outputs, batch=18)
    one = Replica(3, table(case, 43, 1), table(case, 21, 2))
    oracle = plain_fit(net, one, case.labels, hashed_noise=case.noisy)
    assert_every_build_matches(net, one, oracle, monkeypatch, max(5e-5, case.tolerance))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_any_sizes(seed, monkeypatch):
    chance = random.Random(seed)
    inputs, outputs, batch, count, *widths = (chance.choice([1, 2, 7, 16, 17, 33, 128, 150]) for _ in range(6))

    def build():
        body = [Dense(width, "tanh") for width in widths]
        return stack(*body, Dense(min(inputs, outputs)), shape=(inputs,), optimizer=optimizers.SGD(0.02))

    net = network(build, shape=(inputs,), outputs=min(inputs, outputs), batch=batch, epochs=2)
    one = Replica(seed, rows(count + 1, seed, (inputs,), net.n_outputs))
    assert_every_build_matches(net, one, plain_fit(net, one), monkeypatch)


class Louder(Dense):
    def call(self, x):
        return 2 * super().call(x)


def always_dropping(x):
    return Dense(1)(layers.Dropout(0.5)(x, training=True))


def used_twice(x):
    layer = Dense(4)
    return Dense(1)(layer(layer(x)))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: stack(Louder(3), Dense(1)), "a Louder layer"),
        (lambda: stack(Dense(3, lambda x: x**2), Dense(1)), "the activation <lambda>"),
        (lambda: stack(Dense(3), layers.ReLU(6.0), Dense(1)), "a ReLU layer with these settings"),
        (lambda: stack(Dense(3, dtype="mixed_bfloat16"), Dense(1)), "the precision mixed_bfloat16"),
        (lambda: graph(always_dropping), "a Dropout called with arguments"),
        (lambda: graph(used_twice), "a layer that is used twice"),
        (lambda: compiled(keras.Sequential([tanh(), Dense(1)]), "cosine_similarity"), "the loss cosine_similarity"),
    ],
)
def test_what_it_does_not_understand_is_declined(build, words):
    with pytest.raises(InputError, match=words):
        choose_engine(network(build), "native", replica())


def test_auto_takes_it_where_it_wins_and_gives_no_reason_elsewhere():
    def chosen(build):
        choice = choose_engine(network(build), "auto", replica())
        return choice.engine, choice.reason, choice.notice

    assert chosen(dense) == ("native", "", "")
    assert chosen(lambda: stack(Dense(1500), Dense(1500), Dense(1))) == ("compiled", "", "")


def test_the_check_catches_a_core_that_is_wrong(monkeypatch):
    monkeypatch.setattr("pipeline.training.keras.dense_training._trainable", lambda *_: Trainable())
    net = network(lambda: stack(Dense(3, kernel_regularizer=regularizers.L2(0.5)), Dense(1)))
    choice = choose_engine(net, "auto", replica())
    assert choice.engine == "compiled"
    assert "after a few native steps" in choice.reason


def test_a_build_that_is_not_dense_like_the_checked_ones_is_trained_by_keras():
    net = network(lambda: stack(tanh(), layers.UnitNormalization(), Dense(1)))
    with pytest.warns(UserWarning, match="left the native engine.*UnitNormalization"):
        (trained,) = fit_networks(net, Choice("native"), [replica()])
    assert_matches(trained, *plain_fit(net, replica()))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "jax", reason="plain `fit` cannot do this on JAX")
@pytest.mark.parametrize("engine", ["native", "compiled"])
def test_a_fit_whose_callback_compiles_again_is_trained_by_keras(engine):
    net = network(lambda: (dense(), [Recompiling()]))
    with pytest.warns(UserWarning, match="compiles the model again"):
        (trained,) = fit(net, engine, replica())
    assert_matches(trained, *plain_fit(net, replica()))


def test_a_fit_that_diverges_fails():
    with pytest.raises(Exception, match="stopped being finite"):
        fit(network(lambda: stack(Dense(3), Dense(1), optimizer=optimizers.SGD(1e6)), epochs=9), "native", replica())
