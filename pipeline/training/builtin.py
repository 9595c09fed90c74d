"""The built-in networks, written as a user would write them."""

from collections.abc import Sequence

import keras
from keras import layers


def _hidden(widths: int | Sequence[int], activation: str, dropout: float) -> list[keras.Layer]:
    stack: list[keras.Layer] = []
    for width in [widths] if isinstance(widths, int) else widths:
        stack.append(layers.Dense(width, activation))
        if dropout:
            stack.append(layers.Dropout(dropout))
    return stack


def mlp(
    input_shape: tuple[int, ...],
    n_outputs: int,
    task: str,
    hidden: int | Sequence[int] = (64, 64),
    activation: str = "relu",
    dropout: float = 0.0,
    learning_rate: float = 0.001,
) -> keras.Model:
    """Dense layers under a linear or softmax head."""
    flatten = [layers.Flatten()] if len(input_shape) > 1 else []
    body = _hidden(hidden, activation, dropout)
    model = keras.Sequential([keras.Input(input_shape), *flatten, *body, layers.Dense(n_outputs)])
    loss = "mse" if task == "regression" else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(float(learning_rate)), loss)
    return model


def autoencoder(
    n_features: int,
    hidden: int | Sequence[int] = (64,),
    encoding: int = 8,
    activation: str = "relu",
    dropout: float = 0.0,
    learning_rate: float = 0.001,
) -> keras.Model:
    """Learns to reproduce its input through `encoding` numbers, which it hands to the next stage."""
    widths = [hidden] if isinstance(hidden, int) else list(hidden)
    model = keras.Sequential(
        [
            keras.Input((n_features,)),
            *_hidden(widths, activation, dropout),
            layers.Dense(encoding, name="encoding"),
            *_hidden(widths[::-1], activation, 0.0),
            layers.Dense(n_features),
        ]
    )
    model.compile(keras.optimizers.Adam(float(learning_rate)), "mse")
    return model
