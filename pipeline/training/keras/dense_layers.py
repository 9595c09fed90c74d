"""From a Keras model's layers to a dense architecture, if it is one."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import keras
import numpy as np
from keras import layers

from pipeline.training.dense.graph import Graph, NotDense, Value, require
from pipeline.training.dense.model import KERAS_ACTIVATIONS
from pipeline.training.keras.dense_operations import joined, operated
from pipeline.training.keras.inputs import declared_input, declared_inputs, given_inputs, shape_for, taken_shape
from pipeline.training.keras.outputs import encoding_layer

_FUNCTIONS = {getattr(keras.activations, name): ours for name, ours in KERAS_ACTIVATIONS.items()}
_METHODS = ("call", "train_step", "test_step", "compute_loss", "compute_metrics", "fit", "make_train_function")
_PARTLY_KNOWN = (
    *(layers.Dense, layers.Dropout, layers.ReLU, layers.BatchNormalization, layers.LayerNormalization),
    *(layers.Embedding, layers.PReLU, layers.Flatten),
)


class DenseLayers:
    """`architecture` computes what `model` does. `seeds` has each dropout layer's seed state."""

    def __init__(self, model: keras.Model, input_shape: tuple[int, ...], form: str) -> None:
        self.seeds: list[keras.Variable] = []
        self.used: dict[keras.Layer, tuple[int, int]] = {}  # our layers that hold each one's input and output
        self.rearranged: set[int] = set()  # outputs that went through a layer which only passes them on
        self._places = {id(weight): place for place, weight in enumerate(model.weights)}
        self._graph = Graph(math.prod(input_shape))
        outputs = self._add_model(model, self._inputs(model, input_shape))
        require(not any(each.is_integer for each in outputs), "an output of integers")
        encoding = None
        if form == "encoding":
            layer, wants_output = encoding_layer(model)
            require(layer in self.used, "an encoding outside its graph")
            encoding = self.used[layer][wants_output]
        self.architecture = self._graph.architecture([each.place for each in outputs], encoding)

    def _inputs(self, model: keras.Model, input_shape: tuple[int, ...]) -> list[Value]:
        """In the order of `model.inputs`."""
        if not (given := given_inputs(model)):
            return [_as_declared(0, taken_shape(model, input_shape), declared_input(model))]
        declared, found = declared_inputs(model), {}
        require(declared.keys() == {each.name for each in given}, f"the class {type(model).__name__}")
        for each, end in zip(given, accumulate(math.prod(each.shape) for each in given), strict=True):
            place, tensor = self._graph.take(0, range(end - math.prod(each.shape), end)), declared[each.name]
            found[id(tensor)] = _as_declared(place, shape_for(tensor, each.shape), tensor)
        return [found[id(tensor)] for tensor in model.inputs]

    def _add_model(self, model: keras.Model, inputs: Sequence[Value]) -> list[Value]:
        _require_plain(model)
        if type(model) is keras.Sequential:
            for layer in model.layers:
                inputs = [self._add(layer, inputs)]
            return list(inputs)
        is_graph = isinstance(model, keras.Function) and type(model).__module__.startswith("keras.")
        require(is_graph and len(model.inputs) == len(inputs), f"the class {type(model).__name__}")
        by_name = {step.name: step for step in model.operations}
        for step in by_name.values():  # before asking for a configuration, which the user's own layers may lack
            require(type(step).__module__.startswith("keras."), f"a {type(step).__name__} layer")
        sources = {id(step.output): name for name, step in by_name.items() if type(step) is layers.InputLayer}
        require(all(id(tensor) in sources for tensor in model.inputs), "an input from the middle of another model")
        made = {sources[id(tensor)]: value for tensor, value in zip(model.inputs, inputs, strict=True)}
        for step in (step for step in model.get_config()["layers"] if step["name"] not in made):
            layer, arguments = by_name[step["name"]], _arguments(step, made)
            if isinstance(layer, keras.Layer):
                made[layer.name] = self._add(layer, _only_tensors(step, arguments))
            else:
                made[layer.name] = operated(self._graph, layer, arguments)
                self.rearranged.add(made[layer.name].place)
        return [made[name] for name in model.output_names]

    def _add(self, layer: keras.Layer, inputs: Sequence[Value]) -> Value:
        require(layer not in self.used, "a layer that is used twice")
        _require_plain(layer)
        if isinstance(layer, keras.Model):
            output, *others = self._add_model(layer, inputs)
            require(not others, "a nested model with several outputs")
        elif not (output := joined(self._graph, layer, inputs)):  # type: ignore[assignment]
            require(len(inputs) == 1, f"a {type(layer).__name__} of several inputs")
            output = self._add_layer(layer, inputs[0])
        if output.place == inputs[0].place:
            self.rearranged.add(output.place)
        self.used[layer] = inputs[0].place, output.place
        return output

    def _add_layer(self, layer: Any, x: Value) -> Value:
        kind, graph = type(layer), self._graph
        if kind is layers.Identity:
            return x
        if kind is layers.Reshape or (kind is layers.Flatten and layer.data_format == "channels_last"):
            return x.reshaped(getattr(layer, "target_shape", (-1,)))
        if kind is layers.Embedding and _is_plain_table(layer) and not layer.mask_zero:
            [table] = self._places_of(layer.embeddings)
            return Value(graph.embed(x.place, table, layer.embeddings.shape), (*x.shape, layer.output_dim))
        require(not x.is_integer, f"a {kind.__name__} layer on integers")
        if kind is layers.Dropout and layer.noise_shape is None and layer.rate < 1:
            if not layer.rate:
                return x
            self.seeds.append(layer.seed_generator.state)
            return Value(graph.append("dropout", x.place, parameter=float(layer.rate)), x.shape)
        require(x.is_flat, f"a {kind.__name__} layer on rows that are not flat")
        place = self._add_on_flat_rows(layer, x.place, last_axis=(-1, len(x.shape)))
        return Value(place, (*x.shape[:-1], graph.units(place)))

    def _add_on_flat_rows(self, layer: Any, source: int, last_axis: tuple[int, int]) -> int:
        kind, graph = type(layer), self._graph
        is_on_last_axis = all(axis in last_axis for axis in keras.tree.flatten(getattr(layer, "axis", -1)))
        if kind is layers.Dense and _is_plain_table(layer):
            dense = graph.append("dense", source, layer.units, weights=self._places_of(layer.kernel, layer.bias))
            return self._activate(dense, layer.activation)
        if kind is layers.Activation:
            return self._activate(source, layer.activation)
        if _as_activation(layer):
            return self._activate(source, layer)
        if kind is layers.PReLU and math.prod(layer.alpha.shape[:-1]) == len(layer.alpha.shape) == 1:
            return graph.append("prelu", source, weights=self._places_of(layer.alpha))
        if kind is layers.Softmax and is_on_last_axis:
            return graph.activate(source, "softmax")
        if kind is layers.BatchNormalization and is_on_last_axis and not getattr(layer, "renorm", False):
            weights = self._places_of(layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance)
            settings: dict[str, Any] = {"parameter": float(layer.momentum), "epsilon": float(layer.epsilon)}
            return graph.append("batch_norm", source, weights=weights, frozen=not layer.trainable, **settings)
        if kind is layers.LayerNormalization and is_on_last_axis and not layer.rms_scaling:
            weights = self._places_of(layer.gamma, layer.beta)
            return graph.append("layer_norm", source, weights=weights, epsilon=float(layer.epsilon))
        if kind is layers.Rescaling:
            return graph.affine(source, 0, layer.scale, layer.offset)
        if kind is layers.Normalization and is_on_last_axis:
            mean, variance = map(keras.ops.convert_to_numpy, (layer.mean, layer.variance))
            spread = np.maximum(np.sqrt(variance), keras.config.epsilon())
            return graph.affine(source, *((0, spread, mean) if layer.invert else (mean, 1 / spread, 0)))
        raise NotDense(f"a {kind.__name__} layer" + " with these settings" * (kind in _PARTLY_KNOWN))

    def _activate(self, source: int, function: Any) -> int:
        if function is keras.activations.linear:
            return source
        if (known := _as_activation(function)) is None:
            raise NotDense(f"the activation {getattr(function, '__name__', type(function).__name__)}")
        return self._graph.activate(source, *known)

    def _places_of(self, *weights: Any) -> tuple[int | None, ...]:
        """Each weight can be claimed once."""
        require(all(each is None or id(each) in self._places for each in weights), "weights that layers share")
        return tuple(None if each is None else self._places.pop(id(each)) for each in weights)


def _as_declared(place: int, shape: tuple[int, ...], declared: Any) -> Value:
    dtype = getattr(declared, "dtype", "float32")
    require(dtype in ("float32", "int32", "int64"), "an input that is not float32")
    return Value(place, shape, is_integer=dtype != "float32")


def _as_activation(function: Any) -> tuple[str, float] | None:
    """Our name and parameter for one of Keras's functions, or for a layer, which may stand in for one."""
    kind = type(function)
    if kind is layers.LeakyReLU or (kind is layers.ReLU and function.max_value is None and not function.threshold):
        return "relu", float(function.negative_slope)
    if kind is layers.ELU:
        return "elu", float(function.alpha)
    return next((ours for theirs, ours in _FUNCTIONS.items() if theirs is function), None)


def _is_plain_table(layer: keras.Layer) -> bool:
    return not (layer.lora_enabled or layer.quantization_mode)


def _require_plain(layer: keras.Layer) -> None:
    require(layer.dtype_policy.name == "float32", f"the precision {layer.dtype_policy.name}")
    require(not any(name in vars(layer) for name in _METHODS), f"a method replaced on {layer.name}")


@cache
def _plain_dropout_call() -> dict[str, Any]:
    """An older Keras records `training=False` for it, and overrules that in training."""
    rows = keras.Input((1,), name="rows")
    model = keras.Model(rows, keras.layers.Dropout(0.5, seed=0, name="dropout")(rows), name="plain")
    return model.get_config()["layers"][1]["inbound_nodes"][0]["kwargs"]


def _arguments(step: dict[str, Any], made: Mapping[str, Value]) -> list[Any]:
    """Of a step's one call in a functional model's configuration, with our values for its tensors."""

    def read(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(read, argument))
        match argument:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, *_]}}:
                return made[name]
            case {"class_name": "__tuple__", "config": {"value": parts}}:
                return read(parts)
            case {"class_name": "__slice__", "config": ends}:
                return slice(ends["start"], ends["stop"], ends["step"])
            case {"class_name": "__ellipsis__"}:
                return ...
        return argument

    calls: Sequence[dict[str, Any]] = step["inbound_nodes"]
    require(len(calls) == 1, "a layer that is used twice")
    keywords = calls[0]["kwargs"]
    is_plain = all(value is None for value in keras.tree.flatten(keywords))
    is_plain = is_plain or (step["class_name"] == "Dropout" and keywords == _plain_dropout_call())
    require(is_plain, f"a {step['class_name']} called with arguments")
    return read(calls[0]["args"])


def _only_tensors(step: dict[str, Any], arguments: Sequence[Any]) -> list[Value]:
    require(len(arguments) == 1, f"a {step['class_name']} of several inputs")
    inputs = arguments[0] if isinstance(arguments[0], list) else arguments
    require(all(isinstance(each, Value) for each in inputs), f"a {step['class_name']} called with arguments")
    return list(inputs)
