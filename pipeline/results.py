"""The plain records in which a finished fit travels from a worker to scores, folders and reports."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.base.redaction import holds_secret

# Every output is an array with a row for each row. These tables say what else is to be known of one.
IN_TARGET_UNITS = ("values", "bounds")  # for regression, with the targets on the last axis
PER_CLASS = {"probabilities": 0.0, "decisions": -np.inf}  # with what a class gets that the model does not know


@dataclass
class Prediction:
    """A model's answer for some rows. Whatever stores, joins or averages one goes by its `outputs`."""

    values: np.ndarray  # regression: (rows, targets) floats; classification: (rows,) class codes
    probabilities: np.ndarray | None = None  # (rows, classes), in the order of the schema's classes
    decisions: np.ndarray | None = None  # (rows, classes): confidence on any scale, where it ranks better than those
    bounds: np.ndarray | None = None  # (rows, 2, targets): the ends of a prediction interval, or NaN for none
    quantiles: np.ndarray | None = None  # (rows, quantiles) of the one target, in ascending order

    @classmethod
    def of_quantiles(cls, quantiles: np.ndarray) -> "Prediction":
        """Sorting is the least change after which they do not cross."""
        return cls(np.median(quantiles, axis=1, keepdims=True), quantiles=np.sort(quantiles))

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """Those that it has, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    @property
    def confidence(self) -> np.ndarray | None:
        """What ranks the rows for each class."""
        return self.probabilities if self.decisions is None else self.decisions

    def take(self, rows: np.ndarray | slice) -> "Prediction":
        return Prediction(**{name: array[rows] for name, array in self.outputs.items()})

    def among(self, codes: np.ndarray, classes: int) -> "Prediction":
        """In a list of so many classes, in which its own have these `codes`. One that is not in it has -1."""
        outputs = {"values": codes[self.values]}
        for name in PER_CLASS.keys() & self.outputs.keys():
            outputs[name] = np.full((len(self.values), classes), PER_CLASS[name])
            outputs[name][:, codes[codes >= 0]] = self.outputs[name][:, codes >= 0]
        return Prediction(**outputs)


def combined(predictions: Sequence[Prediction], combine: Callable[[list[Any]], np.ndarray]) -> Prediction:
    """One prediction from several, output by output. It lacks what any of them lacks."""
    outputs = {name: [getattr(each, name) for each in predictions] for name in predictions[0].outputs}
    shared = {name: parts for name, parts in outputs.items() if all(part is not None for part in parts)}
    return Prediction(**{name: combine(parts) for name, parts in shared.items()})


@dataclass
class Curve:
    """One network's loss after each epoch."""

    loss: np.ndarray
    validation_loss: np.ndarray | None = None


@dataclass(frozen=True)
class SavedStage:
    """A fitted stage as a store keeps it: JSON, arrays and files, never a pickle."""

    # JSON. The keys `kind`, `needs_code`, `network`, `sklearn` and `has_secret` are taken.
    about: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # by suffix
    needs_code: bool = False  # loading runs the user's code, or a library's function
    architecture: bytes = b""  # a .keras file, kept once for all fits with the same `about["network"]`
    kind: str = ""  # that loads it; by default the one that fitted it
    late_files: dict[str, str] = field(default_factory=dict)  # sources that its code imported by a computed name

    @property
    def has_secret(self) -> bool:
        return self.about.get("has_secret", False)

    def checked_for(self, secrets: Collection[str]) -> "SavedStage":
        """Marked, if its files hold any of them."""
        is_held = any(holds_secret(file, secrets) for file in (self.architecture, *self.files.values()))
        return replace(self, about=self.about | {"has_secret": True}) if is_held else self


@dataclass(frozen=True)
class FitArtifact:
    """A fitted chain as a store keeps it. docs/reference/stores.md describes the parts."""

    stages: tuple[SavedStage, ...] = ()  # of an ensemble, those of each member in turn
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # of the preprocessing
    target: dict[str, np.ndarray] = field(default_factory=dict)  # its transform
    interval: dict[str, np.ndarray] = field(default_factory=dict)  # its calibration
    # Of a bagged model: its members' `shares` and their places among the recipe's `members`, and its `prior`.
    blend: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class FitResult:
    """One model on one split of one group. Either `error` is empty or there is no prediction."""

    model: str
    split: int
    by: str | None
    key: str  # if it is to be saved: a digest of everything that determines this fit
    n_train: int
    test: np.ndarray  # positions in the dataset
    prediction: Prediction | None = None
    engine: str | None = None
    error: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)  # by the name of the network's stage
    reused: bool = False
    artifact: FitArtifact | None = None  # for a store
    gap: float | None = None  # for a chain that ends in a network: see `generalisation_gap`
    shuffled: Prediction | None = None  # for --importance: with each column shuffled in turn
    held_out: Prediction | None = None  # of a fit on an inner fold: for the rows that it stopped on
    shares: dict[str, float] = field(default_factory=dict)  # of each learner in a blend

    def failed(self, error: str) -> "FitResult":
        return FitResult(self.model, self.split, self.by, self.key, self.n_train, self.test, None, self.engine, error)
