"""Networks as users write them, sound and otherwise."""

import keras
import numpy as np
from keras import layers


def tiny(n_features, n_outputs, activation=None, loss="mse", rate=0.01):
    model = keras.Sequential([keras.Input((n_features,)), layers.Dense(8, "tanh"), layers.Dense(n_outputs, activation)])
    model.compile(keras.optimizers.Adam(rate), loss)
    return model


def constant(n_features, value=0.25):
    """Predicts `value` whatever it sees, which shows what is done to its output."""
    start = keras.initializers.Constant(value)
    model = keras.Sequential(
        [keras.Input((n_features,)), layers.Dense(1, kernel_initializer="zeros", bias_initializer=start)]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def echo(n_features, categories):
    """Predicts the town's code, plus 10 times the features, plus 100 times the exposure."""
    town, features = keras.Input((1,), dtype="int32", name="town"), keras.Input((n_features,), name="features")
    exposure, codes = keras.Input((1,), name="exposure"), categories["town"]
    lookup, total = layers.Embedding(codes, 1), layers.Dense(1, use_bias=False)
    output = total(layers.Concatenate()([layers.Flatten()(lookup(town)), features, exposure]))
    lookup.set_weights([np.arange(codes)[:, None]])
    total.set_weights([np.array([1, *[10] * n_features, 100])[:, None]])
    model = keras.Model([town, features, exposure], output)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


class Scale(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


def custom(n_features, with_lambda=False):
    middle = layers.Lambda(lambda x: keras.ops.sin(x)) if with_lambda else Scale(0.5)
    model = keras.Sequential([keras.Input((n_features,)), layers.Dense(4), middle, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


SHARED = layers.Dense(1)


def reusing(n_features):
    model = keras.Sequential([keras.Input((n_features,)), SHARED])
    model.compile("adam", "mse")
    return model


def uncompiled(n_features):
    return keras.Sequential([keras.Input((n_features,)), layers.Dense(1)])


def tunable(n_features, n_outputs, units=4):
    layers = [keras.layers.Dense(units, activation="tanh"), keras.layers.Dense(n_outputs, activation="softmax")]
    model = keras.Sequential([keras.Input((n_features,)), *layers])
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    return model


def quantile_network(n_features, quantiles):
    def pinball(actual, predicted):
        errors, levels = actual - predicted, keras.ops.convert_to_tensor(quantiles)
        return keras.ops.mean(keras.ops.maximum(levels * errors, (levels - 1) * errors), axis=-1)

    model = keras.Sequential([keras.Input((n_features,)), keras.layers.Dense(len(quantiles))])
    model.compile(keras.optimizers.Adam(0.01), pinball)
    return model


def flat_quantile_network(n_features, quantiles):
    def pinball(actual, predicted):
        errors = {level: actual - predicted[:, place] for place, level in enumerate(quantiles)}
        return sum(keras.ops.mean(keras.ops.maximum(q * each, (q - 1) * each)) for q, each in errors.items())

    model = quantile_network(n_features, quantiles)
    model.compile(keras.optimizers.Adam(0.01), pinball)
    return model
