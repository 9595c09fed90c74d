"""Claim frequency: a Poisson network with an embedding for each of two columns, and the exposure as an offset."""

import keras
from keras import layers


def frequency(n_features, categories, width=32):
    """Each Input gets the column of its name, and `features` all the others."""
    inputs = {name: keras.Input((1,), dtype="int32", name=name) for name in ("region", "vehicle")}
    embedded = [layers.Flatten()(layers.Embedding(categories[name], 3)(codes)) for name, codes in inputs.items()]
    features = keras.Input((n_features,), name="features")
    exposure = keras.Input((1,), name="exposure")  # in years, unscaled because of `raw`
    hidden = layers.Dense(width, "relu")(layers.Concatenate()([*embedded, features]))
    rate = layers.Dense(1, "exponential")(hidden)
    model = keras.Model([*inputs.values(), features, exposure], layers.Multiply()([rate, exposure]))
    model.compile("adam", "poisson")
    return model
