"""A dense network as plain data. Stores keep its architecture as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

# In the order of core/network.h. `relu` has a negative slope as its parameter, and `elu` its alpha.
ACTIVATIONS = (
    *("relu", "elu", "selu", "tanh", "sigmoid", "softplus", "softsign", "silu", "gelu", "mish"),
    *("exponential", "softmax"),
)
LOSSES = (
    *("mse", "mae", "mape", "msle", "huber", "log_cosh", "poisson", "hinge", "squared_hinge"),
    *("binary_logits", "binary_probabilities", "categorical_logits", "categorical_probabilities"),
)
OPTIMIZERS = ("sgd", "rmsprop", "adam")

# Keras's names of activations: ours, and its parameter.
KERAS_ACTIVATIONS = {name: (name, 0.0) for name in ACTIVATIONS}
KERAS_ACTIVATIONS |= {"elu": ("elu", 1.0), "leaky_relu": ("relu", 0.2), "swish": ("silu", 0.0)}


@dataclass(frozen=True)
class Layer:
    kind: Literal["input", "dense", "activation", "dropout", "batch_norm", "affine"]
    source: int  # the earlier layer that feeds it
    units: int
    # Places in `model.get_weights()`, None for one that it lacks: kernel and bias, or gamma, beta, mean and variance.
    weights: tuple[int | None, ...] = ()
    activation: str = ""
    parameter: float = 0.0  # the activation's, the dropout rate, or BatchNorm's momentum
    epsilon: float = 0.0
    frozen: bool = False  # BatchNorm uses its moving moments in training too
    constants: tuple[tuple[float, ...], ...] = ()  # affine: (x - first) * second + third


@dataclass(frozen=True)
class Architecture:
    """A tree of layers, of which the first is the input. Most are a chain; several heads may branch off it."""

    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]
    encoding: int | None = None  # the layer that is handed on to a later stage

    @property
    def products(self) -> int:
        """The multiplications in the forward pass of one row."""
        return sum(each.units * self.layers[each.source].units for each in self.layers if each.kind == "dense")

    def to_json(self) -> dict[str, Any]:
        layers = [{key: value for key, value in vars(each).items() if value or key == "source"} for each in self.layers]
        return {**vars(self), "layers": layers}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(tuple(Layer(**layer) for layer in saved["layers"]), tuple(saved["outputs"]), saved["encoding"])


@dataclass(frozen=True)
class Head:
    """The loss of one output."""

    layer: int
    loss: str
    parameter: float = 0.0  # Huber's delta, or the label smoothing
    weight: float = 1.0
    summed: bool = False  # over a batch, rather than averaged


@dataclass(frozen=True)
class Optimizer:
    kind: str
    learning_rate: float
    momentum: float = 0.0  # Adam's beta_1
    rho: float = 0.0  # Adam's beta_2
    epsilon: float = 0.0
    variant: bool = False  # Nesterov for SGD, centred for RMSprop, AMSGrad for Adam
    weight_decay: float = 0.0
    clipvalue: float = 0.0
    clipnorm: float = 0.0
    global_clipnorm: float = 0.0


@dataclass(frozen=True)
class DenseModel:
    """All that training needs, other than the weights and the rows."""

    architecture: Architecture
    heads: tuple[Head, ...]
    optimizer: Optimizer
    trainable: Mapping[int, tuple[float, float]]  # the L1 and L2 factors of each weight that trains, by its place
    backend: str  # whose slopes it has at the kinks of its functions
