"""The scores of one fit. They equal scikit-learn's, which would cost 1.5 s to import and 5 ms a fit."""

import math
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from pipeline.data.dataset import Dataset, Schema
from pipeline.results import Prediction

BASELINE = "baseline"  # the constant model that every run includes
REGRESSION = ("mse", "rmse", "mae", "r2")
CLASSIFICATION = (
    "accuracy",
    "balanced_accuracy",
    "log_loss",
    "roc_auc",
    "precision",
    "recall",
    "f1",
    "average_precision",
)
RANKS = ("roc_auc", "average_precision")
ON_REQUEST = {"mape": "regression", "poisson_deviance": "regression", "brier": "classification"}
_LOSSES = {"mse", "rmse", "mae", "log_loss", "pinball", *ON_REQUEST}
_EPSILON = np.finfo(np.float64).eps


def metric_names(schema: Schema) -> list[str]:
    if schema.task == "classification":
        return list(CLASSIFICATION)
    several = schema.targets if len(schema.targets) > 1 else ()
    by_target = (f"{metric}:{target}" for metric in REGRESSION for target in several)
    return [*REGRESSION, *by_target, *["pinball"] * bool(schema.quantiles)]


def higher_is_better(name: str) -> bool:
    return name.partition(":")[0] not in _LOSSES


def range_of(name: str) -> tuple[float, float]:
    """The values that a metric can take, as far as they are known."""
    name = name.partition(":")[0]
    if name in _LOSSES or name.startswith("width"):
        return 0, math.inf
    if name in CLASSIFICATION or name.startswith("coverage"):
        return 0, 1
    return -math.inf, 1 if name == "r2" else 0 if name.startswith("neg_") else math.inf


class Tested(NamedTuple):
    """Some rows' targets, a model's answer for them, and any weights, which are above zero."""

    actual: np.ndarray
    prediction: Prediction
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray, prediction: Prediction) -> Self:
        """A row of no weight is as good as absent."""
        tested = cls(dataset.y[rows], prediction, dataset.weights_of(rows))
        return tested if tested.weights is None else tested.take(tested.weights > 0)

    def take(self, chosen: np.ndarray) -> Self:
        weights = None if self.weights is None else self.weights[chosen]
        return type(self)(self.actual[chosen], self.prediction.take(chosen), weights)


def score(
    schema: Schema, actual: np.ndarray, prediction: Prediction, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Every metric of `metric_names`, in that order. NaN marks one that these rows leave undefined."""
    tested = Tested(actual, prediction, weights)
    if schema.task == "regression":
        return _regression_scores(schema, tested)
    scores = _label_scores(schema, tested)
    if prediction.probabilities is not None:
        scores["log_loss"] = _mean(_surprise(actual, prediction.probabilities), weights)
    if prediction.confidence is not None:
        scores |= _rank_scores(schema, actual, prediction.confidence, weights)
    return {name: scores.get(name, math.nan) for name in CLASSIFICATION}


def plain_loss(schema: Schema, tested: Tested) -> float:
    """The log loss, the pinball loss, or else the squared error as a share of each target's variance."""
    if schema.quantiles:
        return _mean(_pinball(schema, tested), tested.weights)
    if (probabilities := tested.prediction.probabilities) is not None:
        return _mean(_surprise(tested.actual, probabilities), tested.weights)
    errors, variance = _residuals(tested)
    return float(np.nansum(_means(np.square(errors), tested.weights) / variance))


def requested_score(name: str, tested: Tested) -> float:
    """One of `ON_REQUEST`."""
    return _mean(_requested_losses(name, tested), tested.weights)


def _requested_losses(name: str, tested: Tested) -> np.ndarray:
    actual, prediction, _ = tested
    if name == "brier":
        if prediction.probabilities is None:
            return np.full(len(actual), np.nan)
        classes = prediction.probabilities.shape[1]
        squares = np.square(prediction.probabilities - (actual[:, None] == np.arange(classes))).sum(axis=1)
        return squares / 2 if classes == 2 else squares
    predicted = prediction.values.reshape(actual.shape)
    if name == "mape":
        return (np.abs(predicted - actual) / np.maximum(np.abs(actual), _EPSILON)).mean(axis=1)
    with np.errstate(all="ignore"):
        deviances = 2 * (np.where(actual > 0, actual * np.log(actual / predicted), 0) - actual + predicted)
    return np.where(predicted < 0, np.inf, deviances).mean(axis=1)


def _residuals(tested: Tested) -> tuple[np.ndarray, np.ndarray]:
    """The errors, (rows, targets), and each target's variance, which is NaN for a constant target."""
    # Shaping both alike keeps (n,) against (n, 1) from broadcasting to (n, n).
    actual = np.asarray(tested.actual, np.float64).reshape(len(tested.actual), -1)
    variance = _means(np.square(actual - _means(actual, tested.weights)), tested.weights)
    errors = tested.prediction.values.reshape(actual.shape) - actual
    return errors, np.where((actual != actual[0]).any(axis=0), variance, np.nan)


def _regression_scores(schema: Schema, tested: Tested) -> dict[str, float]:
    errors, variance = _residuals(tested)
    mse = _means(np.square(errors), tested.weights)
    by_target = np.array([mse, np.sqrt(mse), _means(np.abs(errors), tested.weights), 1 - mse / variance])
    values = by_target.mean(axis=1).tolist() + (by_target.ravel().tolist() if len(mse) > 1 else [])
    values += [_mean(_pinball(schema, tested), tested.weights)] if schema.quantiles else []
    return dict(zip(metric_names(schema), values, strict=True))


def _pinball(schema: Schema, tested: Tested) -> np.ndarray:
    """Each row's, as the mean over the quantiles. An answer that lacks those stands for all of them."""
    quantiles = tested.prediction.quantiles
    errors = (tested.prediction.values if quantiles is None else quantiles) - tested.actual
    return (((errors > 0) - np.array(schema.quantiles)) * errors).mean(axis=1)


def _label_scores(schema: Schema, tested: Tested) -> dict[str, float]:
    actual, predicted, weights = tested.actual, tested.prediction.values, tested.weights
    right, classes = actual == predicted, len(schema.classes)
    present, claimed = (np.bincount(codes, weights, classes) for codes in (actual, predicted))
    caught = np.bincount(actual, right if weights is None else right * weights, classes)
    recall = caught / np.where(present > 0, present, 1)
    scores = {"accuracy": _mean(right, weights), "balanced_accuracy": _mean(recall[present > 0])}
    positive = schema.positive
    if positive is not None and not present[positive]:
        return scores
    about = np.flatnonzero(present + claimed) if positive is None else np.array([positive])
    return scores | {
        "precision": _mean((caught / np.where(claimed > 0, claimed, 1))[about]),
        "recall": _mean(recall[about]),
        "f1": _mean(2 * caught[about] / (present + claimed)[about]),
    }


def _rank_scores(
    schema: Schema, actual: np.ndarray, confidence: np.ndarray, weights: np.ndarray | None
) -> dict[str, float]:
    scores: dict[str, float] = {}
    present = np.flatnonzero(np.bincount(actual)).tolist()
    if len(present) < 2:
        return scores
    positive = schema.positive
    # Of two classes, scikit-learn ranks by the second. The first's probabilities, one minus those, may round into ties.
    by_area = [1] if len(schema.classes) == 2 else present
    by_precision = [code for code in present if positive in (None, code)]
    ranks = {}
    for code in {*by_area, *by_precision}:
        member = actual == code
        own = None if weights is None else weights[member]
        ranks[code] = [_mean(each, own) for each in _rank_members(member, confidence[:, code], weights)]
    scores["roc_auc"] = fmean(ranks[code][0] for code in by_area)
    if precisions := [ranks[code][1] for code in by_precision]:
        scores["average_precision"] = fmean(precisions)
    return scores


def _surprise(actual: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each row's log loss."""
    given = probabilities[np.arange(len(actual)), actual].astype(np.float64)
    return -np.log(given.clip(_EPSILON, 1 - _EPSILON))


def _rank_members(
    member: np.ndarray, confidence: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a class: the share of other rows ranked below it, and the precision at its threshold.

    Their means are the area under the ROC curve and the average precision. A tie counts as half below.
    """
    own = confidence[member]

    def weigh(among: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The weight of these rows below each member, that not above it, and that of all."""
        order = np.argsort(confidence[among])
        sums = np.arange(len(order) + 1) if weights is None else np.append(0, np.cumsum(weights[among][order]))
        ordered = confidence[among][order]
        return sums[ordered.searchsorted(own, "left")], sums[ordered.searchsorted(own, "right")], sums[-1]

    (below, not_above, others), (missed, _, members) = weigh(~member), weigh(member)
    found = members - missed
    return (below + not_above) / (2 * others), found / (found + others - below)


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    if weights is not None:
        return float(values @ weights / weights.sum())
    return float(values.sum()) / len(values)  # on short arrays, `mean` takes several times as long


def _means(columns: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return columns.mean(axis=0) if weights is None else weights @ columns / weights.sum()


def row_losses(
    schema: Schema, actual: np.ndarray, prediction: Prediction, metric: str, weights: np.ndarray | None = None
) -> np.ndarray:
    """One loss for each row, times its weight, for paired tests on one set of rows. NaN where the metric is undefined.

    Their mean is the metric if lower is better and one minus it otherwise; `rmse` has the squared errors.
    """
    losses = _unweighted_losses(schema, Tested(actual, prediction, weights), metric)
    return losses if weights is None else losses * weights / weights.mean()


def _unweighted_losses(schema: Schema, tested: Tested, metric: str) -> np.ndarray:
    actual, prediction, _ = tested
    if metric in ON_REQUEST:
        return _requested_losses(metric, tested)
    if math.isnan(score(schema, *tested)[metric]):
        return np.full(len(actual), np.nan)
    if metric == "pinball":
        return _pinball(schema, tested)
    if schema.task == "regression":
        errors, variance = _residuals(tested)
        name, _, target = metric.partition(":")
        losses = np.abs(errors) if name == "mae" else np.square(errors) / (variance if name == "r2" else 1)
        return losses[:, schema.targets.index(target)] if target else losses.mean(axis=1)
    if metric == "accuracy":
        return (actual != prediction.values).astype(np.float64)
    if metric == "log_loss":
        assert prediction.probabilities is not None
        return _surprise(actual, prediction.probabilities)
    codes = _averaged_classes(schema, actual, prediction.values, metric)
    return sum((_class_losses(code, tested, metric) for code in codes), np.zeros(len(actual))) / len(codes)


def _averaged_classes(schema: Schema, actual: np.ndarray, predicted: np.ndarray, metric: str) -> list[int]:
    positive = schema.positive
    if positive is not None and metric not in ("balanced_accuracy", "roc_auc"):
        return [positive]
    return (np.union1d(actual, predicted) if metric in ("precision", "recall", "f1") else np.unique(actual)).tolist()


def _class_losses(code: int, tested: Tested, metric: str) -> np.ndarray:
    """One class's shortfall from a perfect score, charged to the rows that cause it."""
    actual, prediction, weights = tested
    member, claimed = actual == code, prediction.values == code
    if metric in RANKS:
        assert prediction.confidence is not None
        area, precision = _rank_members(member, prediction.confidence[:, code], weights)
        losses = np.zeros(len(actual))
        losses[member] = 1 - (area if metric == "roc_auc" else precision)
        return losses / _mean(member, weights)
    counted = {"precision": claimed, "f1": member.astype(int) + claimed}.get(metric, member)
    return counted * (member != claimed) / _mean(counted, weights) if counted.any() else np.ones(len(actual))
