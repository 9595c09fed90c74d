"""The best constant prediction under a headline metric, which is what a model must beat."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.results import Prediction
from pipeline.scoring.metric_set import MetricSet, PackedMetrics

_OF_THE_MEAN = {"mse", "rmse", "r2", "poisson_deviance", "accuracy", "balanced_accuracy", "log_loss", "brier"}
_OF_THE_MEAN |= {"roc_auc", "average_precision"}
_POINTS = 7  # that are tried at once, of which the best one's neighbours bound the next round
_MOST_ROUNDS = 12
_MOST_ROWS = 20_000  # on which a constant is scored
_MOST_CLASSES = 20


def suits_the_mean(metric: str) -> bool:
    """Whether no constant is better than the mean, or than the classes' shares and the commonest."""
    return metric.partition(":")[0] in _OF_THE_MEAN


def unless_the_mean_suits(metrics: PackedMetrics | None) -> PackedMetrics | None:
    """The metrics by which a constant must be chosen, if any."""
    return None if not metrics or suits_the_mean(metrics.unpacked.headline) else metrics


def best_constant(dataset: Dataset, rows: np.ndarray, metrics: MetricSet | None) -> Prediction:
    """One row, learned from these."""
    y, weights = dataset.y[rows], dataset.weights_of(rows)
    if classes := dataset.schema.classes:
        sizes = np.bincount(y, weights, len(classes))
        shares = sizes[None] / sizes.sum()
        commonest = np.argsort(-sizes, kind="stable")[: _MOST_CLASSES if metrics else 1].tolist()
        labels = commonest + [dataset.schema.positive] * bool(metrics and dataset.schema.positive is not None)
        answers = [Prediction(np.array([label]), shares) for label in labels]
        return min(answers, key=_loss_on(rows, metrics)) if metrics else answers[0]
    if dataset.schema.quantiles:
        return constant_quantiles(y, weights, dataset.schema.quantiles)
    constant = np.average(y, axis=0, weights=weights)[None]
    for target in range(y.shape[1]) if metrics else ():
        assert metrics
        constant[0, target] = _best_value(y[:, target], weights, constant, target, _loss_on(rows, metrics), metrics)
    return Prediction(constant)


def constant_quantiles(y: np.ndarray, weights: np.ndarray | None, levels: Sequence[float]) -> Prediction:
    """Those with the least pinball loss."""
    return Prediction.of_quantiles(np.quantile(y[:, 0], levels, weights=weights, method="inverted_cdf")[None])


def _loss_on(rows: np.ndarray, metrics: MetricSet) -> Callable[[Prediction], float]:
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]

    def loss(constant: Prediction) -> float:
        score = metrics.headline_score(rows, constant.take(np.zeros(len(rows), int)))
        return math.inf if math.isnan(score) else -score if metrics.higher_is_better else score

    return loss


def _best_value(
    y: np.ndarray,
    weights: np.ndarray | None,
    constant: np.ndarray,
    target: int,
    loss: Callable[[Prediction], float],
    metrics: MetricSet,
) -> float:
    if metrics.headline.partition(":")[0] == "mae":
        return float(np.median(y) if weights is None else np.quantile(y, 0.5, weights=weights, method="inverted_cdf"))

    def loss_at(value: float) -> float:
        return loss(Prediction(np.where(np.arange(constant.shape[1]) == target, value, constant)))

    # By the target's own quantiles, which suit any scale, and hold the optimum of most losses that have corners.
    ordered, low, high = np.sort(y), 0.0, len(y) - 1.0
    for _ in range(_MOST_ROUNDS):
        places = np.linspace(low, high, _POINTS)
        values = np.interp(places, np.arange(len(y)), ordered)
        best = int(np.argmin(list(map(loss_at, values))))
        low, high = places[max(0, best - 1)], places[min(_POINTS - 1, best + 1)]
        if high - low < 0.1:
            break
    return min(constant[0, target], ordered[round(places[best])], values[best], key=loss_at)
