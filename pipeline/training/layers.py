"""Finding the layers inside a model, and standing in for their `call` while a function is traced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth."""
    found = {id(model): model}
    pending = [model]
    while pending:
        for value in vars(pending.pop()).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, keras.Layer) and id(item) not in found:
                    found[id(item)] = item
                    pending.append(item)
    return list(found.values())


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, ships with Keras."""
    return getattr(thing, "__module__", "").startswith("keras.")


@contextmanager
def calling(stand_ins: Mapping[keras.Layer, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, these layer objects run the given functions. Their classes are untouched."""
    own = {layer: vars(layer).get("call") for layer in stand_ins}
    for layer, call in stand_ins.items():
        vars(layer)["call"] = call
    try:
        yield
    finally:
        for layer, previous in own.items():
            if previous is None:
                del vars(layer)["call"]
            else:
                vars(layer)["call"] = previous
