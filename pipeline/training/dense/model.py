"""A dense network as plain data. Stores keep its architecture as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

# In the order of core/network.h, which lacks the last two.
# `relu` has a negative slope as its parameter, and `elu` its alpha.
LayerKind = Literal[
    "input", "dense", "activation", "dropout", "batch_norm", "layer_norm", "prelu", "embedding",
    "slice", "concatenate", "add", "multiply", "periodic", "affine", "squash",
]  # fmt: skip
ACTIVATIONS = (
    *("relu", "elu", "selu", "tanh", "sigmoid", "softplus", "softsign", "silu", "gelu", "mish"),
    *("exponential", "softmax"),
)
LOSSES = (
    *("mse", "mae", "mape", "msle", "huber", "log_cosh", "poisson", "hinge", "squared_hinge", "pinball"),
    *("binary_logits", "binary_probabilities", "binary_unclipped", "categorical_logits", "categorical_probabilities"),
)
OPTIMIZERS = ("sgd", "rmsprop", "adam")
LIBRARIES = ("tensorflow", "jax", "pytorch")
MOST_PRODUCTS_IN_A_BATCH = 10_000_000  # beyond this XLA is as fast on one thread, and can use several

# Keras's names of activations: ours, and its parameter.
KERAS_ACTIVATIONS = {name: (name, 0.0) for name in ACTIVATIONS}
KERAS_ACTIVATIONS |= {"elu": ("elu", 1.0), "leaky_relu": ("relu", 0.2), "swish": ("silu", 0.0)}


@dataclass(frozen=True)
class Layer:
    kind: LayerKind
    source: int  # the earlier layer that feeds it
    units: int
    # Places among the weights, None for one that it lacks: kernel and bias; gamma, beta and any mean and variance;
    # PReLU's slopes; an embedding's table; the frequencies, phases and mixes of a periodic one, each flat;
    # the centres, spreads and limits of `squash`.
    weights: tuple[int | None, ...] = ()
    activation: str = ""
    parameter: float = 0.0  # the activation's, the dropout rate, BatchNorm's momentum, or the factor of what is added
    epsilon: float = 0.0
    frozen: bool = False  # BatchNorm uses its moving moments in training too
    constants: tuple[tuple[float, ...], ...] = ()  # affine: (x - first) * second + third
    others: tuple[int, ...] = ()  # further sources, of a layer that joins them. One of a single unit is broadcast
    start: int = 0  # slice: its first unit in the source

    @property
    def sources(self) -> tuple[int, ...]:
        return self.source, *self.others


@dataclass(frozen=True)
class Architecture:
    """A graph of layers on flat rows. The first is the input, and each follows those that feed it."""

    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]
    encoding: int | None = None  # the layer that is handed on to a later stage

    @cached_property
    def products(self) -> int:
        """The multiplications in the forward pass of one row."""
        return sum(each.units * self.layers[each.source].units for each in self.layers if each.kind == "dense")

    def columns_of(self, place: int) -> range | None:
        """Those of the input, if the layer is no more than a choice of them."""
        layer = self.layers[place]
        if layer.kind == "input":
            return range(layer.units)
        whole = self.columns_of(layer.source) if layer.kind == "slice" else None
        return whole and whole[layer.start : layer.start + layer.units]

    def with_kernels_transposed(self, weights: Sequence[Any]) -> list[Any]:
        """Between our shapes, which are Keras's, and PyTorch's."""
        kernels = {layer.weights[0] for layer in self.layers if layer.kind == "dense"}
        return [weight.T if place in kernels else weight for place, weight in enumerate(weights)]

    def to_json(self) -> dict[str, Any]:
        layers = [{key: value for key, value in vars(each).items() if value or key == "source"} for each in self.layers]
        return {"layers": layers, "outputs": self.outputs, "encoding": self.encoding}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(tuple(Layer(**layer) for layer in saved["layers"]), tuple(saved["outputs"]), saved["encoding"])


@dataclass(frozen=True)
class Head:
    """The loss of one output."""

    layer: int
    loss: str
    parameter: float = 0.0  # Huber's delta, Poisson's epsilon, the quantile, or the label smoothing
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
    gradient_decay: float = 0.0  # the share of each weight that joins its gradient, as in PyTorch
    weight_decay: float = 0.0
    clipvalue: float = 0.0
    clipnorm: float = 0.0
    global_clipnorm: float = 0.0


class Trainable(NamedTuple):
    """How one weight trains."""

    l1: float = 0.0
    l2: float = 0.0
    group: int = 0  # its optimiser
    is_sparse: bool = False  # each row's gradient is squared by itself, as TensorFlow does for an embedding


@dataclass(frozen=True)
class DenseModel:
    """All that training needs, other than the weights and the rows."""

    architecture: Architecture
    heads: tuple[Head, ...]
    optimizers: tuple[Optimizer, ...]
    trainable: Mapping[int, Trainable]  # by the weight's place
    library: str  # whose arithmetic it follows where they differ, as at the kinks of functions
