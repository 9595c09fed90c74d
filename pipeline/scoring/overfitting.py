"""Whether a network has learnt its training rows rather than the task."""

from collections.abc import Sequence

import numpy as np

from pipeline.results import Prediction

TRAINING_ROWS = 1_000  # on which a fit's training error is measured
_LARGE_GAP = 0.2


def generalisation_gap(
    train: np.ndarray, fitted: Prediction, test: np.ndarray, predicted: Prediction, classes: int
) -> float | None:
    """The squared error on held-out rows less that on training rows, as a share of a constant's error on those.

    It means overfitting only where rows are held out at random. For classes, the errors are the probabilities'.
    """

    def one_hot(values: np.ndarray) -> np.ndarray:
        return (values[:, None] == np.arange(classes)).astype(float) if classes else values

    def errors(actual: np.ndarray, found: Prediction) -> np.ndarray:
        answers = one_hot(found.values) if found.probabilities is None else found.probabilities
        return np.mean((one_hot(actual) - answers) ** 2, axis=0)

    gaps, spread = errors(test, predicted) - errors(train, fitted), one_hot(train).var(axis=0)
    if classes:
        gaps, spread = gaps.sum(keepdims=True), spread.sum(keepdims=True)
    return float(np.mean(gaps / spread)) if spread.all() else None


def has_overfitted(gap: float | None) -> bool:
    return gap is not None and gap > _LARGE_GAP


def typical_gap(gaps: Sequence[float | None]) -> float | None:
    """The median, which one fit's wild prediction does not move."""
    known = [gap for gap in gaps if gap is not None and np.isfinite(gap)]
    return float(np.median(known)) if known else None
