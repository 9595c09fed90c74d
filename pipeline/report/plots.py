"""The geometry of the report's plots. The template turns it into SVG."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

WIDTH, HEIGHT = 300, 230  # of the area inside the axes


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    logarithmic: bool = False  # then `low` and `high` are logarithms
    labels: tuple[str, ...] = ()  # that 0, 1, 2, ... stand for

    @classmethod
    def around(cls, title: str, values: np.ndarray, *, allow_logarithmic: bool = False) -> Self:
        """An axis with room for all finite `values`."""
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        logarithmic = allow_logarithmic and low > 0 and high > 30 * low
        if logarithmic:
            low, high = math.log10(low), math.log10(high)
        margin = max(0.04 * (high - low), 1e-6 * abs(high)) or 0.5
        return cls(title, low - margin, high + margin, logarithmic)

    def place(self, values: np.ndarray | float) -> np.ndarray:
        """Where `values` lie along the axis, from 0 to 1."""
        return ((np.log10(values) if self.logarithmic else np.asarray(values)) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The places and labels of a few round values."""
        if self.labels:
            room = 60 // len(self.labels)
            return [(float(self.place(place)), label[:room]) for place, label in enumerate(self.labels)]
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, 1) if self.logarithmic else step
        marks = [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]
        places = [(mark - self.low) / (self.high - self.low) for mark in marks]
        return list(zip(places, [_label(10**mark if self.logarithmic else mark) for mark in marks], strict=True))


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e12:
        thousands = int(math.log10(abs(value))) // 3
        return f"{value / 1000**thousands:g}{'kMG'[thousands - 1]}"
    return f"{value:g}"


@dataclass
class Plot:
    """Marks on two axes. A mark's style is a list of CSS classes."""

    title: str
    x: Axis
    y: Axis
    note: str = ""
    paths: list[tuple[str, str]] = field(default_factory=list)  # style, SVG path data
    legend: dict[str, str] = field(default_factory=dict)  # label -> style

    def line(self, x: np.ndarray, y: np.ndarray, style: str) -> None:
        if points := self._points(x, y):
            self.paths.append((f"line {style}", f"M{'L'.join(points)}h0"))  # "h0" shows a lone point

    def dots(self, x: np.ndarray, y: np.ndarray, style: str) -> None:
        # A path is a quarter of the size of circles. Several, drawn over each other, make crowded places darker.
        points, layers = self._points(x, y), 6
        for layer in range(min(layers, len(points))):
            self.paths.append((f"dots {style}", f"M{'h0M'.join(points[layer::layers])}h0"))

    def _points(self, x: np.ndarray, y: np.ndarray) -> list[str]:
        points = np.column_stack([WIDTH * self.x.place(x), HEIGHT * (1 - self.y.place(y))])
        return [f"{across:.1f} {down:.1f}" for across, down in points[np.isfinite(points).all(axis=1)].tolist()]
