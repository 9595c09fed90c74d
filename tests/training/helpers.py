"""Small data, and the oracle: one plain `model.fit` on a generator of batches."""

import uuid
from itertools import islice

import keras
import numpy as np
from keras import layers

from pipeline.spec.training import TrainingSettings
from pipeline.training import engine as engines
from pipeline.training.keras.engines.catalogue import keras_engines
from pipeline.training.keras.engines.dropout import hashed_calls
from pipeline.training.keras.introspection import calling, layers_of
from pipeline.training.order import row_orders
from pipeline.training.spec import Network, Replica, Rows

BACKEND = keras.backend.backend()


def stack(*body, shape=(4,), optimizer="adam", loss="mse", **options):
    model = keras.Sequential([keras.Input(shape), *body])
    model.compile(optimizer, loss, **options)
    return model


def dense(**options):
    return stack(layers.Dense(8, "tanh"), layers.Dense(1), **options)


def network(build, *, shape=(4,), goal="regression", outputs=1, encodes=False, epochs=3, batch=8, patience=None):
    schedule = TrainingSettings(epochs, batch, patience)
    return Network("net", build, shape, goal, outputs, encodes, schedule, uuid.uuid4().hex, source=build)


def rows(count, seed=0, shape=(4,), outputs=1):
    x = np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")
    flat = x.reshape(count, -1)
    return Rows(x, np.sin(flat[:, :outputs]) + flat[:, -1:])


def replica(seed=1, count=21, held=0):
    return Replica(seed, rows(count, seed), rows(held, seed + 1000) if held else None)


def choose_engine(net, requested, sample):
    return engines.choose_engine(keras_engines(net), net.name, requested, sample)


def fit_networks(net, choice, replicas):
    return engines.fit_many(keras_engines(net), choice, replicas)


def fit(net, engine, *replicas):
    results = fit_networks(net, choose_engine(net, engine, replicas[0]), replicas)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def plain_fit(net, one, labels=lambda y: y, callbacks=(), hashed_noise=False, inputs=lambda x: x):
    """The model and its history. `labels` puts the target in the form that the loss expects."""
    keras.utils.clear_session(free_memory=False)  # the names of a new process
    keras.utils.set_random_seed(one.seed)
    model = net.build()
    model, own = model if isinstance(model, tuple) else (model, [])
    size, count = net.schedule.batch_size, len(one.train.x)

    def take(side, chosen):
        y = side.x[chosen] if net.goal == "reconstruction" else labels(side.y[chosen])
        x = inputs(side.x[chosen])
        return (x, y) if side.weights is None else (x, y, side.weights[chosen])

    def batches():
        for order in islice(row_orders(one.seed, count), net.schedule.epochs):
            yield from (take(one.train, order[start : start + size]) for start in range(0, count, size))

    if hashed_noise and BACKEND == "tensorflow":
        model.run_eagerly = True  # the hash needs to know each batch's size
    model.steps_per_execution = 1  # or `fit` would draw on the next epoch's batches
    with calling(hashed_calls(layers_of(model)) if hashed_noise else {}):
        history = model.fit(
            batches(),
            steps_per_epoch=-(-count // size),
            epochs=net.schedule.epochs,
            validation_data=one.validation and take(one.validation, slice(None)),
            validation_batch_size=size,
            callbacks=[*own, *callbacks],
            shuffle=False,
            verbose=0,
        )
    return model, history.history


def assert_matches(trained, model, history, tolerance=2e-5):
    np.testing.assert_allclose(trained.curve.loss, history["loss"], rtol=2e-4)
    if "val_loss" in history:
        np.testing.assert_allclose(trained.curve.validation_loss, history["val_loss"], rtol=2e-4 + tolerance)
    assert_same_weights(trained.weights, model.get_weights(), tolerance)


def assert_same_weights(found, expected, tolerance=0.0):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
