"""A network with two embeddings and an offset, on the fast engines, against `model.fit` given a dict."""

import keras
import numpy as np
import pytest
from keras import layers

from pipeline.training.keras.inputs import give_inputs, named_inputs
from pipeline.training.spec import Replica, Rows
from tests.training.helpers import assert_matches, fit, network, plain_fit


def frequency():
    region, vehicle = (keras.Input((1,), dtype="int32", name=name) for name in ("region", "vehicle"))
    features, exposure = keras.Input((2,), name="features"), keras.Input((1,), name="exposure")
    embedded = [layers.Flatten()(layers.Embedding(size, 3)(codes)) for codes, size in ((region, 21), (vehicle, 201))]
    rate = layers.Dense(1, "exponential")(layers.Dense(8, "tanh")(layers.Concatenate()([*embedded, features])))
    inputs = {"vehicle": vehicle, "region": region, "features": features, "exposure": exposure}
    model = keras.Model(inputs, layers.Multiply()([rate, exposure]))
    model.compile(keras.optimizers.Adam(0.01), "poisson")
    return model


def policies(count, seed):
    """The inputs lie side by side in the order of their names."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, [21, 201], (count, 2))
    x = np.column_stack([random.uniform(0.1, 1, count), random.normal(size=(count, 2)), codes])
    return Rows(x, random.poisson(1, (count, 1)).astype(float), random.uniform(0, 2, count))


def by_name(x):
    return {
        "exposure": x[:, :1],
        "features": x[:, 1:3],
        "region": x[:, 3:4].astype(int),
        "vehicle": x[:, 4:].astype(int),
    }


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "stacked"])
def test_weighted_fits_with_early_stopping_equal_model_fit(engine):
    if engine == "stacked" and keras.backend.backend() == "tensorflow":
        pytest.skip("only JAX stacks embeddings")
    net = network(lambda: give_inputs(model := frequency(), named_inputs(model)), shape=(5,), epochs=12, patience=2)
    one = Replica(3, policies(45, 0), policies(20, 1))
    [trained] = fit(net, engine, one)
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model, history = plain_fit(network(frequency, epochs=12), one, inputs=by_name, callbacks=[stopping])
    assert len(history["loss"]) < 12
    assert_matches(trained, model, history)
