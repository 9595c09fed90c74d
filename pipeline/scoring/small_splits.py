"""Test sets that are too small for a metric: the rmse of one row is its mae, and one class has no roc_auc.

Such metrics are computed once, on the held-out predictions of all splits together.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.data.dataset import Schema
from pipeline.messages import listing
from pipeline.results import FitResult, Prediction
from pipeline.scoring.metrics import RANKS, score

_ROW_MEANS = ("mse", "mae", "accuracy", "log_loss")  # a mean over splits of these is right, however small the splits
_MOST_LEFT_OUT = 0.1  # the share of splits that may simply be left out, which keeps the intervals


def is_too_small(schema: Schema, actual: np.ndarray) -> bool:
    return len(actual) == 1 or (bool(schema.classes) and actual.min() == actual.max())


def needs_pooling(too_small: Sequence[bool]) -> bool:
    """Given whether each split is too small."""
    return len(too_small) > 1 and sum(too_small) > _MOST_LEFT_OUT * len(too_small)


def needs_several_rows(metric: str) -> bool:
    return metric.partition(":")[0] not in _ROW_MEANS


def explanation(schema: Schema, too_small: Sequence[bool], metrics: Sequence[str]) -> str:
    ranks = " The baseline's roc_auc and average_precision are those of chance." * bool(schema.classes)
    return (
        f"{sum(too_small):,} of {len(too_small):,} splits test on one {'class' if schema.classes else 'row'}, which is "
        f"too little for {listing(metrics, 8)}. These come from the pooled held-out predictions of all splits, and "
        f"have no interval; the scores of single splits should not be averaged.{ranks}"
    )


def together(results: Sequence[FitResult]) -> tuple[np.ndarray, Prediction]:
    """The test rows and the predictions of successful fits as one, whatever the order in which they came."""
    results = sorted(results, key=lambda result: (result.split, result.by or ""))
    predictions = [result.prediction for result in results if result.prediction is not None]

    def joined(parts: list[np.ndarray | None]) -> np.ndarray | None:
        given = [part for part in parts if part is not None]
        return np.concatenate(given) if len(given) == len(parts) else None

    return np.concatenate([result.test for result in results]), Prediction(
        np.concatenate([each.values for each in predictions]),
        joined([each.probabilities for each in predictions]),
        joined([each.decisions for each in predictions]),
    )


def chance(schema: Schema, actual: np.ndarray) -> dict[str, float]:
    """A classifier's scores on these rows if it knows their class shares and nothing else.

    The baseline is no measure of that here: it trains on fewer rows of exactly the class that is held out, so that
    pooled, it ranks every row the wrong way round.
    """
    shares = np.bincount(actual, minlength=len(schema.classes)) / len(actual)
    return score(schema, actual, Prediction(np.full(len(actual), shares.argmax()), np.tile(shares, (len(actual), 1))))


def ranks_at_chance(schema: Schema, actual: np.ndarray) -> dict[str, float]:
    return {name: value for name, value in chance(schema, actual).items() if name in RANKS} if schema.classes else {}
