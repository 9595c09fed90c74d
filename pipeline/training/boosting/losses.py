"""What boosting minimises. A loss holds some rows' targets; scores are (outputs, rows)."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist

import numpy as np

from pipeline.training.spec import Rows


class SquaredError:
    def __init__(self, rows: Rows) -> None:
        self._y = np.ascontiguousarray(rows.y.T, float)
        self._weights = np.ones(len(rows.x)) if rows.weights is None else rows.weights / rows.weights.mean()

    def constant(self) -> np.ndarray:
        """The best score for all rows."""
        return self._y @ self._weights / len(self._weights)

    def total(self, scores: np.ndarray) -> float:
        return float(self._losses(scores).sum(axis=0) @ self._weights)

    def write_slopes(self, scores: np.ndarray, slopes: np.ndarray) -> None:
        gradient, hessian = self._slopes(scores)
        slopes[..., 0], slopes[..., 1] = gradient * self._weights, hessian * self._weights

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return np.square(scores - self._y)

    def _slopes(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        return scores - self._y, 1.0


class Spread(SquaredError):
    """A score is the logarithm of a positive target's mean, under the gamma deviance."""

    def constant(self) -> np.ndarray:
        return np.log(super().constant())

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return scores + self._y * np.exp(-scores)

    def _slopes(self, scores: np.ndarray) -> tuple[np.ndarray, float]:
        return 1 - self._y * np.exp(-scores), 1.0


class Pinball(SquaredError):
    """An output for each quantile of one target."""

    def __init__(self, levels: Sequence[float], rows: Rows) -> None:
        super().__init__(rows)
        normal = NormalDist()
        self._levels = np.array(levels)[:, None]
        self._densities = np.array([normal.pdf(normal.inv_cdf(level)) for level in levels])[:, None]

    def constant(self) -> np.ndarray:
        return np.quantile(self._y[0], self._levels[:, 0], weights=self._weights, method="inverted_cdf")

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return ((scores > self._y) - self._levels) * (scores - self._y)

    def _slopes(self, scores: np.ndarray) -> tuple[np.ndarray, float]:
        """It has no curvature, so the step is Newton's for normal errors of the size that the loss suggests."""
        deviations = self._losses(scores).mean(axis=1, keepdims=True) / self._densities
        return ((scores > self._y) - self._levels) * deviations / self._densities, 1.0


class LogLoss(SquaredError):
    """Of two classes, only the second has an output."""

    def __init__(self, classes: int, rows: Rows) -> None:
        super().__init__(Rows(rows.x, rows.y[:, None] == np.arange(classes == 2, classes), rows.weights))
        self._has_two = classes == 2

    def constant(self) -> np.ndarray:
        least = 0.5 / len(self._weights)  # a class that these rows lack stays possible
        shares = super().constant().clip(least, 1 - least * self._has_two)
        return np.log(shares / (1 - shares) if self._has_two else shares)

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return (self._log_sums(scores) - (scores * self._y).sum(axis=0))[None]

    def _slopes(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predicted = np.exp(scores - self._log_sums(scores))
        return predicted - self._y, predicted * (1 - predicted)

    def _log_sums(self, scores: np.ndarray) -> np.ndarray:
        top = np.maximum(scores[0], 0) if self._has_two else scores.max(axis=0)
        sums = np.exp(scores - top).sum(axis=0)
        return top + np.log(sums + np.exp(-top) if self._has_two else sums)


Loss = Callable[[Rows], SquaredError]


def loss_for(classes: int, quantiles: Sequence[float] = ()) -> Loss:
    return partial(LogLoss, classes) if classes else partial(Pinball, quantiles) if quantiles else SquaredError
