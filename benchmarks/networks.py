"""The networks that are measured, written as a user would write them."""

import keras
from keras import layers


def _regressor(n_features, *body):
    model = keras.Sequential([keras.Input((n_features,)), *body, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def small(n_features):
    """Workloads A, B and C."""
    return _regressor(n_features, layers.Dense(64, "relu"), layers.Dense(64, "relu"))


def one_layer(n_features, dropout=0.005):
    """Workload D: the shape used by the UCI regression benchmark."""
    return _regressor(n_features, layers.Dropout(dropout), layers.Dense(50, "relu"), layers.Dropout(dropout))


def dropout(n_features):
    return _regressor(n_features, *(layer for _ in "12" for layer in (layers.Dense(64, "relu"), layers.Dropout(0.2))))


def medium(n_features):
    return _regressor(n_features, layers.Dense(384, "relu"), layers.Dense(384, "relu"))


def wide(n_features):
    return _regressor(n_features, layers.Dense(1024, "relu"), layers.Dense(1024, "relu"))


def lstm(n_features):
    return _regressor(n_features, layers.Reshape((n_features, 1)), layers.LSTM(32))


def convolutional(n_features):
    image = layers.Dense(16 * 16), layers.Reshape((16, 16, 1))
    convolutions = layers.Conv2D(16, 3, activation="relu"), layers.MaxPool2D(), layers.Conv2D(32, 3, activation="relu")
    return _regressor(n_features, *image, *convolutions, layers.GlobalAveragePooling2D())


def modern(n_features, categories, total_steps):
    """Workload G."""
    codes = {name: keras.Input((1,), dtype="int32", name=name) for name in ("region", "product")}
    features = keras.Input((n_features,), name="features")
    embedded = [layers.Flatten()(layers.Embedding(categories[name], 4)(each)) for name, each in codes.items()]
    hidden = layers.Dense(64)(layers.Concatenate()([*embedded, features]))
    for _ in range(2):
        branch = layers.Dense(64, "gelu")(layers.LayerNormalization()(hidden))
        hidden = layers.Add()([hidden, layers.Dropout(0.1)(branch)])
    model = keras.Model([*codes.values(), features], layers.Dense(1)(hidden))
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(3e-3, total_steps))
    model.compile(optimizer, "mse", metrics=["mae"])
    return model, [keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)]
