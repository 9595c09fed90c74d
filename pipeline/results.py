"""The plain records in which a finished fit travels from a worker to scores, folders and reports."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Prediction:
    """A model's answer for some rows, in the target's own units."""

    values: np.ndarray  # regression: (rows, targets) floats; classification: (rows,) class codes
    probabilities: np.ndarray | None = None  # (rows, classes), in the order of the schema's classes
    decisions: np.ndarray | None = None  # (rows, classes): confidence on any scale, where it ranks better than those

    @property
    def confidence(self) -> np.ndarray | None:
        """What ranks the rows for each class."""
        return self.probabilities if self.decisions is None else self.decisions


@dataclass
class Curve:
    """One network's loss after each epoch."""

    loss: np.ndarray
    validation_loss: np.ndarray | None = None


@dataclass
class FitResult:
    """One model on one split of one group. Either `error` is empty or there is no prediction."""

    model: str
    split: int
    by: str | None
    key: str  # digest of everything that determines this fit; equal keys may be reused
    n_train: int
    test: np.ndarray  # positions in the dataset
    prediction: Prediction | None = None
    engine: str | None = None
    error: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)  # by the name of the network's stage
    reused: bool = False


@dataclass
class Kept:
    """A fitted chain as a store keeps it. docs/formats.md describes the parts."""

    stages: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    estimators: dict[str, bytes] = field(default_factory=dict)  # file name -> skops
    networks: dict[str, bytes] = field(default_factory=dict)  # signature -> .keras, shared between fits
