"""Test sets that are too small for a metric: the rmse of one row is its mae, and one class has no roc_auc.

Such metrics are computed once, on the held-out predictions of all splits together.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.base.messages import Caution, plain_list
from pipeline.data.dataset import Dataset, Schema
from pipeline.results import FitResult, Prediction, combined
from pipeline.scoring import intervals
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.metrics import ON_REQUEST, RANKS

# Without weights, a mean over splits of these is right, however small the splits.
_ROW_MEANS = ("mse", "mae", "accuracy", "log_loss", "pinball", *ON_REQUEST, *intervals.OVERALL)
_MOST_LEFT_OUT = 0.1  # the share of splits that may simply be left out, which keeps the intervals


def is_too_small(dataset: Dataset, test: np.ndarray) -> bool:
    counted = test if dataset.weights is None else test[dataset.weights[test] > 0]
    actual = dataset.y[counted]
    return len(actual) <= 1 or (bool(dataset.schema.classes) and actual.min() == actual.max())


def needs_pooling(too_small: Sequence[bool]) -> bool:
    """Given whether each split is too small."""
    return len(too_small) > 1 and sum(too_small) > _MOST_LEFT_OUT * len(too_small)


def needing_several_rows(dataset: Dataset, metrics: Sequence[str]) -> list[str]:
    return [name for name in metrics if dataset.weights is not None or name.partition(":")[0] not in _ROW_MEANS]


def explanation(schema: Schema, too_small: Sequence[bool], metrics: Sequence[str]) -> Caution:
    ranks = " The baseline's roc_auc and average_precision are those of chance." * bool(schema.classes)
    return Caution(
        "small-splits-pooled",
        f"{sum(too_small):,} of {len(too_small):,} splits test on one {'class' if schema.classes else 'row'}, which is "
        f"too little for {plain_list(metrics, 8)}. These come from the pooled held-out predictions of all splits, and "
        f"have no interval; the scores of single splits should not be averaged.{ranks}",
    )


def together(results: Sequence[FitResult]) -> tuple[np.ndarray, Prediction]:
    """The test rows and the predictions of successful fits as one, whatever the order in which they came."""
    results = sorted(results, key=lambda result: (result.split, result.by or ""))
    predictions = [result.prediction for result in results if result.prediction is not None]
    return np.concatenate([result.test for result in results]), combined(predictions, np.concatenate)


def chance(dataset: Dataset, metrics: MetricSet, test: np.ndarray) -> dict[str, float]:
    """A classifier's scores on these rows if it knows their class shares and nothing else.

    The baseline is no measure of that here: it trains on fewer rows of exactly the class that is held out, so that
    pooled, it ranks every row the wrong way round.
    """
    sizes = np.bincount(dataset.y[test], dataset.weights_of(test), len(dataset.schema.classes))
    shares = sizes / (sizes.sum() or 1)
    return metrics.score(test, Prediction(np.full(len(test), shares.argmax()), np.tile(shares, (len(test), 1))))


def ranks_at_chance(dataset: Dataset, metrics: MetricSet, test: np.ndarray) -> dict[str, float]:
    by_chance = chance(dataset, metrics, test) if dataset.schema.classes else {}
    return {name: value for name, value in by_chance.items() if name in RANKS}
