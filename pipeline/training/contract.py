"""What the engines are asked to do. Imports no Keras, so the driver may hold these records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Goal = Literal["regression", "classification", "reconstruction"]


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    patience: int | None = None


@dataclass(frozen=True)
class Network:
    """A network to fit many times."""

    name: str
    build: Callable[[], Any]  # returns a compiled model, or (model, callbacks)
    input_shape: tuple[int, ...]
    goal: Goal
    n_outputs: int  # targets, or classes
    encodes: bool  # hands its encoding to a later stage, instead of predicting
    schedule: Schedule


@dataclass(frozen=True)
class Rows:
    x: np.ndarray  # (rows, *input_shape)
    y: np.ndarray  # regression: (rows, targets) floats; classification: (rows,) class codes; unused in reconstruction
    weights: np.ndarray | None = None  # (rows,)


@dataclass(frozen=True)
class Replica:
    """One fit of a network. The seed fixes its starting weights, its row order and its random layers."""

    seed: int
    train: Rows
    validation: Rows | None = None
