"""Example models. Each is a plain function, given whichever of n_features, input_shape and n_outputs it names."""

import keras
from keras import layers


def regressor(n_features, n_outputs, width=64, dropout=0.1):
    """Its own parameters are set from outside: --set regressor.width=128."""
    model = keras.Sequential(
        [
            keras.Input((n_features,)),
            layers.Dense(width, "relu"),
            layers.Dropout(dropout),
            layers.Dense(width // 4, "relu", name="encoding"),  # what a chain such as regressor+ridge receives
            layers.Dense(n_outputs),
        ]
    )
    model.compile("adam", "mse")
    return model


def classifier(n_features, n_outputs):
    """Callbacks come back beside the model. One that watches val_loss gets rows cut from the training rows."""
    model = keras.Sequential([keras.Input((n_features,)), layers.Dense(32, "relu"), layers.Dense(n_outputs, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model, [keras.callbacks.ReduceLROnPlateau(patience=3)]


def components(n_components=3):
    """A transformer, for a chain: models.py:components+ridge."""
    from sklearn.decomposition import PCA

    return PCA(n_components)
