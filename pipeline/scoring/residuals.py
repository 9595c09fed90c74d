"""A model's errors under the one loss by which tables are watched: squared errors, or for classes the Brier score."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.results import Prediction
from pipeline.scoring.comparisons import SkillScore
from pipeline.spec.summaries import HeldOut, Usual

_LEAST_LOSS = 0.002  # of the constant's. Beside a loss of nearly nothing, any error would be huge
_FEWEST_ROWS = 5  # to show a lead


@dataclass(frozen=True, eq=False)
class Residuals:
    """Both are (rows, outputs). A target is in units of its spread, and a class is 0 or 1."""

    actual: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray, prediction: Prediction, spread: Sequence[float]) -> Self:
        actual = _outputs(dataset, dataset.y[rows], spread)
        predicted = prediction.probabilities
        if predicted is None:
            predicted = _outputs(dataset, prediction.values, spread)
        return cls(actual, actual - predicted)

    @property
    def losses(self) -> np.ndarray:
        """A prediction that is no number is infinitely wrong."""
        return np.nan_to_num(np.square(self.errors).sum(axis=1), nan=np.inf, posinf=np.inf)

    @property
    def lead(self) -> SkillScore | None:
        """The share of the variation among these rows that it explains. A level that has moved is no part of it."""
        if len(self.actual) < _FEWEST_ROWS:
            return None
        return SkillScore.of(_variation(self.errors), _variation(self.actual))

    @property
    def correlation(self) -> float:
        """Zero if either side never varies."""
        with np.errstate(all="ignore"):
            actual, predicted = (each - each.mean(axis=0) for each in (self.actual, self.actual - self.errors))
            found = (actual * predicted).sum() / np.linalg.norm(actual) / np.linalg.norm(predicted)
        return float(found) if np.isfinite(found) else 0.0


def spread_of(dataset: Dataset, rows: np.ndarray) -> list[float]:
    """Of each target: its mean distance from its median."""
    if dataset.schema.classes:
        return []
    y = dataset.y[rows]
    return np.abs(y - np.median(y, axis=0)).mean(axis=0).tolist()


def usual_of(dataset: Dataset, rows: np.ndarray, spread: Sequence[float], held: Residuals | None) -> Usual:
    """For a model that is trained on `rows`. Without any `held` out, it is taken to be no better than a constant."""
    constant = _constants_loss(dataset, rows, spread)
    if not (held and len(held.actual) and np.isfinite(loss := float(held.losses.mean()))):
        return {"loss": constant, "lead": None}
    lead = held.lead
    return {"loss": max(loss, _LEAST_LOSS * constant), "lead": asdict(lead) if lead else None}


def usual_before_format_3(dataset: Dataset, rows: np.ndarray, spread: Sequence[float], held_out: HeldOut) -> Usual:
    """From its headline. A lead in another loss says only that it should not fall behind the constant."""
    constant = _constants_loss(dataset, rows, spread)
    lead, score = held_out.get("lead"), held_out.get("score")
    loss = constant * (1 - lead["share"]) if lead else constant
    if score is not None and held_out["metric"] in ("rmse", "mse") and len(spread) == 1:
        loss = (score**2 if held_out["metric"] == "rmse" else score) / (spread[0] or 1) ** 2
    level = lead | {"share": 0.0, "error": 0.0} if lead and held_out.get("ahead") else None
    return {"loss": max(loss, _LEAST_LOSS * constant), "lead": level}


def _constants_loss(dataset: Dataset, rows: np.ndarray, spread: Sequence[float]) -> float:
    return float(_variation(_outputs(dataset, dataset.y[rows], spread)).mean())


def _outputs(dataset: Dataset, values: np.ndarray, spread: Sequence[float]) -> np.ndarray:
    if classes := len(dataset.schema.classes):
        return (values[:, None] == np.arange(classes)).astype(float)
    return values.reshape(-1, len(spread)) / [each or 1 for each in spread]


def _variation(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.square(values - values.mean(axis=0)).sum(axis=1)
