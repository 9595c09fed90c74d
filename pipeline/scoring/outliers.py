"""Splits whose score is so far from the others' that it decides the mean."""

from collections.abc import Sequence

import numpy as np

from pipeline.scoring.metrics import higher_is_better
from pipeline.scoring.wording import figure, listing

_DEVIATIONS = 15  # median absolute ones, which is ten standard deviations of a normal distribution
_FEWEST_SPLITS = 3


def far_splits(model: str, metric: str, scores: np.ndarray, splits: Sequence[int]) -> list[str]:
    """A warning that names them, if there are any."""
    if np.count_nonzero(~np.isnan(scores)) < _FEWEST_SPLITS:
        return []
    median = np.nanmedian(scores)
    shortfall = median - scores if higher_is_better(metric) else scores - median
    large = 0.3 if higher_is_better(metric) else median  # a loss must double
    far = np.flatnonzero(shortfall > max(_DEVIATIONS * np.nanmedian(np.abs(shortfall)), large, 1e-9))
    if not len(far):
        return []
    far = far[np.argsort(-shortfall[far], kind="stable")]
    named = listing([f"split {splits[place]} ({figure(scores[place])})" for place in far.tolist()], 3)
    return [
        f"The {metric} of {model} is far worse in {named} than in the median split ({figure(median)}), which pulls "
        "the mean and widens its interval. Look for an extreme row among the test rows there."
    ]
