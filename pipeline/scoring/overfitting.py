"""Whether a network has learnt its training rows rather than the task."""

from collections.abc import Sequence

import numpy as np

from pipeline.scoring.metrics import Tested

TRAINING_ROWS = 1_000  # on which a fit's training error is measured
_LARGE_GAP = 0.2


def generalisation_gap(train: Tested, test: Tested, classes: int) -> float | None:
    """The squared error on held-out rows less that on training rows, as a share of a constant's error on those.

    It means overfitting only where rows are held out at random. For classes, the errors are the probabilities'.
    """

    def one_hot(values: np.ndarray) -> np.ndarray:
        return (values[:, None] == np.arange(classes)).astype(float) if classes else values

    def errors(side: Tested, answers: np.ndarray | None = None) -> np.ndarray:
        if answers is None:
            found = side.prediction
            answers = one_hot(found.values) if found.probabilities is None else found.probabilities
        return np.average((one_hot(side.actual) - answers) ** 2, axis=0, weights=side.weights)

    if not (len(train.actual) and len(test.actual)):
        return None
    constant = np.average(one_hot(train.actual), axis=0, weights=train.weights)
    gaps, spread = errors(test) - errors(train), errors(train, constant)
    if classes:
        gaps, spread = gaps.sum(keepdims=True), spread.sum(keepdims=True)
    return float(np.mean(gaps / spread)) if spread.all() else None


def has_overfitted(gap: float | None) -> bool:
    return gap is not None and gap > _LARGE_GAP


def typical_gap(gaps: Sequence[float | None]) -> float | None:
    """The median, which one fit's wild prediction does not move."""
    known = [gap for gap in gaps if gap is not None and np.isfinite(gap)]
    return float(np.median(known)) if known else None
