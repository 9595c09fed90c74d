"""From what a module does with some made-up rows to a dense architecture, if it is one."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.training.dense.graph import Graph, NotDense, Value, require
from pipeline.training.dense.model import Architecture
from pipeline.training.pytorch.interception import Function, Interceptor

# PyTorch's name: ours, and the keyword and default of its parameter.
_ACTIVATIONS = {name: (name, "", 0.0) for name in ("relu", "selu", "tanh", "sigmoid", "softsign", "silu", "mish")}
_ACTIVATIONS |= {"exp": ("exponential", "", 0.0), "elu": ("elu", "alpha", 1.0)}
_ACTIVATIONS |= {"leaky_relu": ("relu", "negative_slope", 0.01)}
_RESHAPING = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "float", "long", "int"}
_QUESTIONS = {"get", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}  # never about the numbers
_ALIASES = {"iadd": "add", "radd": "add", "isub": "sub", "imul": "mul", "rmul": "mul", "truediv": "div"}
_ALIASES |= {"concat": "cat", "concatenate": "cat"}
_UNRUN = ("dropout", "batch_norm")  # which would draw numbers, or learn from the rows


class DenseLayers(NamedTuple):
    """The weights are the values of the module's `state_dict`, with the kernels transposed."""

    architecture: Architecture
    counters: tuple[int, ...]  # the places of BatchNorm's counts of batches
    ends_in_log_softmax: bool  # which the architecture leaves out


def dense_layers(
    module: torch.nn.Module,
    input_shape: tuple[int, ...],
    input_type: torch.dtype,
    batch_sizes: Collection[int] = (3,),
    applied_to: Collection[int] = (2,),
) -> DenseLayers:
    """It must do the same in training, with batches of each of those sizes, as after it with so many rows."""
    was_training = module.training
    passes = [(True, rows) for rows in batch_sizes] + [(False, rows) for rows in applied_to]
    try:
        first, *others = (
            _Reader(module.train(mode), torch.zeros(rows, *input_shape, dtype=input_type)).read()
            for mode, rows in passes
        )
    finally:
        module.train(was_training)
    are_alike = (each._replace(counters=first.counters) == first for each in others)
    require(all(are_alike), "a forward pass that depends on its mode or its batch")
    return first


class _Reader(Interceptor):
    """Each `_on_NAME` has the signature of PyTorch's function, and takes our values for the tensors of rows."""

    def __init__(self, module: torch.nn.Module, rows: Tensor) -> None:
        super().__init__()
        self._module, self._rows, self._graph = module, rows, Graph(rows[0].numel())
        self._places = {id(each): place for place, each in enumerate(module.state_dict(keep_vars=True).values())}
        self._values: dict[int, tuple[Tensor, Value]] = {}  # holds the tensors, so that no id is used twice
        self._counters: list[int] = []
        self._logarithms: tuple[Tensor, Value] | None = None
        self._note(rows, Value(0, tuple(rows.shape[1:])))

    def read(self) -> DenseLayers:
        with torch.enable_grad(), self:
            output = self._module(self._rows)
        is_logarithm = bool(self._logarithms and self._logarithms[0] is output)
        found = self._logarithms if is_logarithm else self._values.get(id(output))
        if not found or found[1].is_integer:
            raise NotDense("an output that is made in another way")
        return DenseLayers(self._graph.architecture([found[1].place]), tuple(self._counters), is_logarithm)

    def call(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        name = _ALIASES.get(name, name)
        if name == "add" and id(args[0]) in self._places and args[0].dtype == torch.int64 and args[1:] == (1,):
            self._counters.append(self._places.pop(id(args[0])))
            return args[0]
        ours, keywords = self._ours(args), {key: self._ours(each) for key, each in kwargs.items() if key != "inplace"}
        result = args[0].clone() if name in _UNRUN else function(*args, **kwargs)
        if name in _QUESTIONS and not isinstance(result, Tensor):
            return result
        require(torch.is_grad_enabled(), "a part without gradients")
        require(ours and isinstance(ours[0], Value | list), f"the operation {name} on a tensor of its own")
        if name == "log_softmax":
            self._logarithms = result, self._on_last_axis(*ours, **keywords)
        elif name == "split":
            self._split(ours[0], result)
        else:
            self._note(result, self._value_of(name, ours, keywords, result))
        return result

    def _ours(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._ours, argument))
        return self._values[id(argument)][1] if id(argument) in self._values else argument

    def _note(self, tensor: Tensor, value: Value) -> None:
        shape = tuple(tensor.shape) or (1,)  # `squeeze()` leaves no axis of a single row
        require(shape == (len(self._rows), *value.shape), "an operation that mixes its rows")
        require(tensor.dtype in (torch.float32, torch.int64, torch.int32), f"the precision {tensor.dtype}")
        self._values[id(tensor)] = tensor, value._replace(is_integer=value.is_integer or not tensor.is_floating_point())

    def _value_of(self, name: str, args: Sequence[Any], keywords: dict[str, Any], result: Any) -> Value:
        if name in _RESHAPING:
            require(result.numel() == len(self._rows) * math.prod(args[0].shape), "an operation that mixes its rows")
            return args[0].reshaped(result.shape[1:])
        require(name in ("embedding", "getitem", "cat") or not args[0].is_integer, f"the operation {name} on integers")
        if name in _ACTIVATIONS:
            activation, keyword, default = _ACTIVATIONS[name]
            parameter = args[1] if keyword and args[1:] else keywords.get(keyword, default)
            return args[0]._replace(place=self._graph.activate(args[0].place, activation, parameter))
        handler: Callable[..., Value] | None = getattr(self, f"_on_{name}", None)
        try:
            if handler:
                return handler(*args, **keywords)
        except TypeError:
            raise NotDense(f"the operation {name} with these arguments") from None
        raise NotDense(f"the operation {name}")

    def _claimed(self, *weights: Any) -> tuple[int | None, ...]:
        """Each weight can be claimed once."""
        require(all(each is None or id(each) in self._places for each in weights), "weights that layers share")
        return tuple(None if each is None else self._places.pop(id(each)) for each in weights)

    def _flat(self, kind: Any, x: Value, units: int | None = None, **rest: Any) -> Value:
        require(x.is_flat, f"a {kind} layer on rows that are not flat")
        return Value(self._graph.append(kind, x.place, units, **rest), (*x.shape[:-1], units or x.shape[-1]))

    def _split(self, x: Value, parts: Sequence[Tensor]) -> None:
        require(len(x.shape) == 1, "a split of rows that are not flat")
        for part, (start, end) in zip(parts, pairwise([0, *accumulate(each.shape[1] for each in parts)]), strict=True):
            self._note(part, self._graph.index(x, [..., slice(start, end)]))

    def _on_last_axis(self, x: Value, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Value:
        require(len(x.shape) == 1 and dim in (None, -1, 1) and dtype is None, "a softmax over such an axis")
        return x

    def _on_softmax(self, *args: Any, **keywords: Any) -> Value:
        return self._flat("activation", self._on_last_axis(*args, **keywords), activation="softmax")

    def _on_gelu(self, x: Value, approximate: str = "none") -> Value:
        require(approximate == "none", "an approximate GELU")
        return x._replace(place=self._graph.activate(x.place, "gelu"))

    def _on_softplus(self, x: Value, beta: float = 1, threshold: float = 20) -> Value:
        require(beta == 1 and threshold >= 20, "a softplus with these settings")
        return x._replace(place=self._graph.activate(x.place, "softplus"))

    def _on_linear(self, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
        return self._flat("dense", x, weights=self._claimed(weight, bias), units=len(weight))

    def _on_prelu(self, x: Value, weight: Tensor) -> Value:
        require(len(x.shape) == 1, "a PReLU on rows that are not flat")
        return self._flat("prelu", x, weights=self._claimed(weight))

    def _on_dropout(self, x: Value, p: float, training: bool) -> Value:
        require(not p or (p < 1 and training == self._module.training), "dropout that does not follow its mode")
        return x._replace(place=self._graph.append("dropout", x.place, parameter=float(p))) if p else x

    def _on_batch_norm(
        self, x: Value, *moments: Tensor | None, weight: Any, bias: Any, training: bool, momentum: float, eps: float
    ) -> Value:
        is_usual = len(x.shape) == 1 and training == self._module.training and all(each is not None for each in moments)
        require(is_usual, "a BatchNorm with these settings")
        weights = self._claimed(weight, bias, *moments)
        return self._flat("batch_norm", x, weights=weights, parameter=1 - momentum, epsilon=float(eps))

    def _on_layer_norm(self, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Value:
        require(len(shape) == 1, "a LayerNorm over several axes")
        return self._flat("layer_norm", x, weights=self._claimed(weight, bias), epsilon=float(eps))

    def _on_embedding(self, x: Value, weight: Tensor, norm_type: float, **others: Any) -> Value:
        require(all(each is None or each is False for each in others.values()), "an Embedding with these settings")
        [table] = self._claimed(weight)
        return Value(self._graph.embed(x.place, table, weight.shape), (*x.shape, weight.shape[1]))

    def _on_getitem(self, x: Value, key: Any) -> Value:
        return self._graph.index(x, key)

    def _on_cat(self, values: Sequence[Value], dim: int = 0, *, axis: int | None = None) -> Value:
        require(all(isinstance(each, Value) for each in values), "a concatenation with a tensor of its own")
        return self._graph.concatenate(values, dim if axis is None else axis)

    def _on_add(self, x: Value, other: Any, *, alpha: float = 1) -> Value:
        return self._graph.add([x, _constant(other)], alpha)

    def _on_sub(self, x: Value, other: Any, *, alpha: float = 1) -> Value:
        return self._graph.add([x, _constant(other)], -alpha)

    def _on_rsub(self, x: Value, other: Any) -> Value:
        return self._graph.add([_constant(other), x], -1)

    def _on_mul(self, x: Value, other: Any) -> Value:
        return self._graph.multiply([x, _constant(other)])

    def _on_div(self, x: Value, other: Any) -> Value:
        require(not isinstance(other, Value), "a division by its rows")
        return self._graph.multiply([x, 1 / _constant(other)])


def _constant(term: Any) -> Any:
    if not isinstance(term, Tensor):
        return term
    require(not term.requires_grad, "arithmetic with a parameter")
    return term.double().numpy(force=True)
