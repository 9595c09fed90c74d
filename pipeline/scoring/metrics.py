"""The scores of one fit. They equal scikit-learn's, which would cost 1.5 s to import and 5 ms a fit."""

import math
from statistics import fmean

import numpy as np

from pipeline.data.dataset import Dataset, Schema
from pipeline.errors import InputError
from pipeline.messages import nearest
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
_LOSSES = {"mse", "rmse", "mae", "log_loss"}
_EPSILON = np.finfo(np.float64).eps
IMBALANCE = 4  # classes are imbalanced when the commonest has this many times the rows of the rarest


def metric_names(schema: Schema) -> list[str]:
    if schema.task == "classification":
        return list(CLASSIFICATION)
    several = schema.targets if len(schema.targets) > 1 else ()
    return [*REGRESSION, *(f"{metric}:{target}" for metric in REGRESSION for target in several)]


def headline_metric(dataset: Dataset, requested: str | None) -> str:
    """The metric by which models are compared: the one requested, or one that suits the target."""
    if requested is None:
        if dataset.schema.task == "regression":
            return "rmse"
        return "balanced_accuracy" if is_imbalanced(dataset) else "accuracy"
    names = metric_names(dataset.schema)
    if requested in names:
        return requested
    for name in names:
        if name.casefold() == requested.casefold():
            return name
    raise InputError(f"There is no metric {requested!r} for {dataset.schema.task}. {nearest(requested, names)}")


def is_imbalanced(dataset: Dataset) -> bool:
    if dataset.schema.task == "regression":
        return False
    counts = np.bincount(dataset.y)
    return bool(counts.max() >= IMBALANCE * counts[counts > 0].min())


def higher_is_better(name: str) -> bool:
    return name.partition(":")[0] not in _LOSSES


def score(schema: Schema, actual: np.ndarray, prediction: Prediction) -> dict[str, float]:
    """Every metric of `metric_names`, in that order. NaN marks one that these rows leave undefined."""
    if schema.task == "regression":
        return _regression_scores(schema, actual, prediction.values)
    scores = _label_scores(schema, actual, prediction.values)
    if prediction.probabilities is not None:
        scores["log_loss"] = _mean(_surprise(actual, prediction.probabilities))
    if prediction.confidence is not None:
        scores |= _rank_scores(schema, actual, prediction.confidence)
    return {name: scores.get(name, math.nan) for name in CLASSIFICATION}


def _residuals(actual: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The errors, (rows, targets), and each target's variance, which is NaN for a constant target."""
    # Shaping both alike keeps (n,) against (n, 1) from broadcasting to (n, n).
    actual = np.asarray(actual, np.float64).reshape(len(actual), -1)
    variance = np.where((actual != actual[0]).any(axis=0), actual.var(axis=0), np.nan)
    return predicted.reshape(actual.shape) - actual, variance


def _regression_scores(schema: Schema, actual: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    errors, variance = _residuals(actual, predicted)
    mse = np.square(errors).mean(axis=0)
    by_target = np.array([mse, np.sqrt(mse), np.abs(errors).mean(axis=0), 1 - mse / variance])
    values = by_target.mean(axis=1).tolist() + (by_target.ravel().tolist() if len(mse) > 1 else [])
    return dict(zip(metric_names(schema), values, strict=True))


def _label_scores(schema: Schema, actual: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    right = actual == predicted
    present, claimed, caught = (
        np.bincount(codes, minlength=len(schema.classes)) for codes in (actual, predicted, actual[right])
    )
    recall = caught / np.maximum(present, 1)
    scores = {"accuracy": _mean(right), "balanced_accuracy": _mean(recall[present > 0])}
    positive = schema.positive
    if positive is not None and not present[positive]:
        return scores
    about = np.flatnonzero(present + claimed) if positive is None else np.array([positive])
    return scores | {
        "precision": _mean(caught[about] / np.maximum(claimed[about], 1)),
        "recall": _mean(recall[about]),
        "f1": _mean(2 * caught[about] / (present + claimed)[about]),
    }


def _rank_scores(schema: Schema, actual: np.ndarray, confidence: np.ndarray) -> dict[str, float]:
    scores: dict[str, float] = {}
    present = np.flatnonzero(np.bincount(actual)).tolist()
    if len(present) < 2:
        return scores
    positive = schema.positive
    # Of two classes, scikit-learn ranks by the second. The first's probabilities, one minus those, may round into ties.
    by_area = [1] if len(schema.classes) == 2 else present
    by_precision = [code for code in present if positive in (None, code)]
    ranks = {code: _rank_members(actual == code, confidence[:, code]) for code in {*by_area, *by_precision}}
    scores["roc_auc"] = fmean(_mean(ranks[code][0]) for code in by_area)
    if precisions := [_mean(ranks[code][1]) for code in by_precision]:
        scores["average_precision"] = fmean(precisions)
    return scores


def _surprise(actual: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each row's log loss."""
    given = probabilities[np.arange(len(actual)), actual].astype(np.float64)
    return -np.log(given.clip(_EPSILON, 1 - _EPSILON))


def _rank_members(member: np.ndarray, confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a class: the share of other rows ranked below it, and the precision at its threshold.

    Their means are the area under the ROC curve and the average precision. A tie counts as half below.
    """
    own = confidence[member]
    others = np.sort(confidence[~member])
    below, not_above = others.searchsorted(own, "left"), others.searchsorted(own, "right")
    found = len(own) - np.sort(own).searchsorted(own, "left")
    return (below + not_above) / (2 * len(others)), found / (found + len(others) - below)


def _mean(values: np.ndarray) -> float:
    return float(values.sum()) / len(values)  # on short arrays, `mean` takes several times as long


def row_losses(schema: Schema, actual: np.ndarray, prediction: Prediction, metric: str) -> np.ndarray:
    """One loss for each row, for paired tests on one set of rows. All NaN where the metric is undefined.

    Their mean is the metric if lower is better and one minus it otherwise; `rmse` has the squared errors.
    """
    if math.isnan(score(schema, actual, prediction)[metric]):
        return np.full(len(actual), np.nan)
    if schema.task == "regression":
        errors, variance = _residuals(actual, prediction.values)
        name, _, target = metric.partition(":")
        losses = np.abs(errors) if name == "mae" else np.square(errors) / (variance if name == "r2" else 1)
        return losses[:, schema.targets.index(target)] if target else losses.mean(axis=1)
    if metric == "accuracy":
        return (actual != prediction.values).astype(np.float64)
    if metric == "log_loss":
        assert prediction.probabilities is not None
        return _surprise(actual, prediction.probabilities)
    codes = _averaged_classes(schema, actual, prediction.values, metric)
    return sum((_class_losses(code, actual, prediction, metric) for code in codes), np.zeros(len(actual))) / len(codes)


def _averaged_classes(schema: Schema, actual: np.ndarray, predicted: np.ndarray, metric: str) -> list[int]:
    positive = schema.positive
    if positive is not None and metric not in ("balanced_accuracy", "roc_auc"):
        return [positive]
    return (np.union1d(actual, predicted) if metric in ("precision", "recall", "f1") else np.unique(actual)).tolist()


def _class_losses(code: int, actual: np.ndarray, prediction: Prediction, metric: str) -> np.ndarray:
    """One class's shortfall from a perfect score, charged to the rows that cause it."""
    member, claimed = actual == code, prediction.values == code
    if metric in RANKS:
        assert prediction.confidence is not None
        area, precision = _rank_members(member, prediction.confidence[:, code])
        losses = np.zeros(len(actual))
        losses[member] = 1 - (area if metric == "roc_auc" else precision)
        return losses / member.mean()
    counted = {"precision": claimed, "f1": member.astype(int) + claimed}.get(metric, member)
    return counted * (member != claimed) / counted.mean() if counted.any() else np.ones(len(actual))
