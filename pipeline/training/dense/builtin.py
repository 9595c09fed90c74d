"""The built-in networks, each a function of its parameters."""

from collections.abc import Sequence

from pipeline.training.dense.blueprint import Block, Blueprint, widths_of
from pipeline.training.dense.tabular import TabularBlueprint, tabular

__all__ = ["AnyBlueprint", "autoencoder", "mlp", "tabular"]

AnyBlueprint = Blueprint | TabularBlueprint


def mlp(
    input_shape: tuple[int, ...],
    n_outputs: int,
    task: str,
    hidden: int | Sequence[int] = (64, 64),
    activation: str = "relu",
    dropout: float = 0.0,
    learning_rate: float = 0.001,
    quantiles: Sequence[float] = (),
) -> Blueprint:
    """Dense layers under a linear or softmax head."""
    body = [Block(width, activation, dropout or 0.0) for width in widths_of(hidden)]
    return Blueprint(
        tuple(input_shape), (*body, Block(n_outputs)), float(learning_rate), task != "regression", quantiles
    )


def autoencoder(
    n_features: int,
    hidden: int | Sequence[int] = (64,),
    encoding: int = 8,
    activation: str = "relu",
    dropout: float = 0.0,
    learning_rate: float = 0.001,
) -> Blueprint:
    """Learns to reproduce its input through `encoding` numbers, which it hands to the next stage."""
    encoder = [Block(width, activation, dropout or 0.0) for width in widths_of(hidden)]
    decoder = [Block(width, activation) for width in widths_of(hidden)[::-1]]
    blocks = (*encoder, Block(encoding, name="encoding"), *decoder, Block(n_features))
    return Blueprint((n_features,), blocks, float(learning_rate))
