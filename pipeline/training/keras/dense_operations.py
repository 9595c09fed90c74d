"""Keras's layers that join tensors, and the operations that stand between layers, as parts of a dense architecture."""

from collections.abc import Sequence
from typing import Any

from keras import layers

from pipeline.training.dense.graph import Graph, NotDense, Value, require


def joined(graph: Graph, layer: Any, inputs: Sequence[Value]) -> Value | None:
    """None if it is no such layer."""
    kind = type(layer)
    if kind is layers.Concatenate:
        return graph.concatenate(inputs, layer.axis)
    if kind is layers.Multiply:
        return graph.multiply(inputs)
    if kind in (layers.Add, layers.Subtract):
        return graph.add(inputs, 1 if kind is layers.Add else -1)
    if kind is layers.Average:
        return graph.multiply([graph.add(inputs), 1 / len(inputs)])
    return None


def operated(graph: Graph, operation: Any, arguments: Sequence[Any]) -> Value:
    """Keras exports the functions of `keras.ops` and not their classes, so these go by name."""
    match type(operation).__name__, arguments:
        case "Add", [_, _]:
            return graph.add(arguments)
        case "Subtract", [_, _]:
            return graph.add(arguments, -1)
        case "Multiply", [_, _]:
            return graph.multiply(arguments)
        case "Divide" | "TrueDivide", [x, int() | float() as number] if number:
            return graph.multiply([x, 1 / number])
        case "Concatenate", [list(inputs)]:
            return graph.concatenate(inputs, operation.axis)
        case "GetItem", [Value() as x, key]:
            return graph.index(x, key)
        case "Cast", [Value() as x]:
            require(operation.dtype in ("int32", "int64"), f"a cast to {operation.dtype}")
            return x._replace(is_integer=True)
    raise NotDense(f"the operation {type(operation).__name__}")
