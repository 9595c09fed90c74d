"""All that a scoreboard keeps of one fit. A worker can make it, without pandas."""

import math
from typing import NamedTuple

from pipeline.data.dataset import Dataset
from pipeline.results import FitResult
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.small_splits import is_too_small


class FitScores(NamedTuple):
    scores: tuple[float, ...]  # one for each metric
    n_train: int
    n_test: int
    too_small: bool
    error: str
    engine: str | None
    reused: bool
    gap: float | None
    shares: dict[str, float]


def scores_of(dataset: Dataset, metrics: MetricSet, result: FitResult) -> FitScores:
    scores = (math.nan,) * len(metrics.names)
    if result.prediction is not None:
        scores = tuple(metrics.score(result.test, result.prediction).values())
    sizes = result.n_train, len(result.test), is_too_small(dataset, result.test)
    return FitScores(scores, *sizes, result.error, result.engine, result.reused, result.gap, result.shares)
