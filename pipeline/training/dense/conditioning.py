"""What `tabular` does to its rows before the network sees them, and the layers by which a fitted one does the same."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.training.dense.forward import DenseNetwork, squashed
from pipeline.training.dense.model import Architecture, Layer
from pipeline.training.spec import Rows

_FOLLOWS_TIME = 0.98  # as a correlation


@dataclass(frozen=True, eq=False)
class Conditioning:
    """Columns are squashed. The network cannot carry a trend on, so a column that is the time goes round it."""

    centre: np.ndarray
    spread: np.ndarray
    limits: np.ndarray  # (2, columns): of the time, those in training
    slopes: np.ndarray | None  # (columns, targets): of the targets on the time

    @classmethod
    def learn(cls, rows: Rows, clock: int | None) -> Self:
        """A column of two values becomes 0 and 1, so that a rare category stays small."""
        x = rows.x
        low, high = x.min(axis=0), x.max(axis=0)
        has_two = ((x == low) | (x == high)).all(axis=0)
        centre, spread = np.where(has_two, low, x.mean(axis=0)), np.where(has_two, high - low, x.std(axis=0))
        is_clock, slopes = np.arange(x.shape[1]) == clock, None
        if clock is not None and rows.y.ndim == 2 and spread[clock]:
            slopes = np.outer(is_clock, _lasting_slopes(rows, x[:, clock] - centre[clock]))
        limits = np.where(is_clock, [low, high], [[-np.inf], [np.inf]])
        return cls(centre, np.where(spread > 0, spread, np.inf), limits, slopes)

    def applied_to(self, rows: Rows) -> Rows:
        y = rows.y if self.slopes is None else rows.y - (rows.x - self.centre) @ self.slopes
        return Rows(squashed(rows.x, self.centre, self.spread, self.limits).astype(np.float32), y, rows.weights)

    def around(self, network: DenseNetwork) -> DenseNetwork:
        (first, *rest), place = network.architecture.layers, len(network.weights)
        layers = [first, Layer("squash", 0, first.units, (place, place + 1, place + 2))]
        layers += [replace(each, source=each.source + 1, others=tuple(n + 1 for n in each.others)) for each in rest]
        weights, output = [*network.weights, self.centre, self.spread, self.limits], network.architecture.outputs[0] + 1
        if self.slopes is not None:
            units = layers[output].units
            slopes = np.broadcast_to(self.slopes, (first.units, units))  # quantiles share their target's
            weights += [slopes, -self.centre @ slopes]
            layers.append(Layer("dense", 0, units, (place + 3, place + 4)))
            layers.append(Layer("add", output, units, parameter=1.0, others=(len(layers) - 1,)))
            output = len(layers) - 1
        return DenseNetwork(Architecture(tuple(layers), (output,)), weights, network.form)


def _lasting_slopes(rows: Rows, times: np.ndarray) -> np.ndarray:
    """For each target, the gentler of that of all rows and that of the latest third, or none if they disagree."""

    def slopes(chosen: np.ndarray) -> np.ndarray:
        weights = np.ones(len(times)) if rows.weights is None else rows.weights
        when, weights = times[chosen], weights[chosen] + 1e-12
        when = when - np.average(when, weights=weights)
        return (weights * when) @ rows.y[chosen] / ((weights * when) @ when or np.inf)

    overall, latest = slopes(np.isfinite(times)), slopes(times >= np.quantile(times, 2 / 3))
    return np.where(np.abs(latest) < np.abs(overall), latest, overall) * (latest * overall > 0)


def clock_among(x: np.ndarray, times: np.ndarray | None) -> int | None:
    """The column that rises with the time, if one does."""
    if times is None or not np.ptp(times):
        return None
    centred, when = x - x.mean(axis=0), (times - times.mean()) / times.std()
    likeness = when @ centred / (len(x) * centred.std(axis=0)).clip(1e-300)
    return int(likeness.argmax()) if likeness.max() > _FOLLOWS_TIME else None
