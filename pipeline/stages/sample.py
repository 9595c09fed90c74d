"""The few rows of a model's input that inspection passes down its chain."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base.messages import Caution, Notice, quoted_list
from pipeline.data.dataset import Column
from pipeline.data.input import Input

_SAMPLE_ROWS = 2_000
CHECKED_ROWS = 1_000  # that a stage fits on both devices


class Sample:
    """`x` is the input of the stage that is being inspected. The sample also collects what the stages find."""

    def __init__(self, source: Input, train: np.ndarray, *, scale: bool, size: int = _SAMPLE_ROWS) -> None:
        self.input = source  # of the first stage
        self.rows = np.sort(np.random.default_rng(0).permutation(train)[:size])
        self.unscaled: tuple[int, ...] = ()
        self.warnings: list[Caution] = []
        self.libraries: set[str] = set()
        self._scale = scale
        self.x = self.first_input(self.rows)

    def first_input(self, rows: np.ndarray) -> Any:
        statistics = self.input.learn(self.rows, scale=self._scale, unscaled=self.unscaled)
        return self.input.prepared(statistics, rows)

    def unscaled_rows(self) -> Any:
        return self.input.prepared(self.input.learn(self.rows, scale=False), self.rows)

    def scaled_columns(self) -> list[int]:
        """The places in the first stage's input that we standardise."""
        schema = self.input.schema
        scaled = set(range(len(schema.scalable))) - set(schema.unscaled)
        is_scaling = self._scale and self.input.is_encoded
        return [place for place, column in enumerate(schema.input_order) if column in scaled and is_scaling]

    def names(self, places: Sequence[int]) -> str:
        """Of the table's columns behind some of those, for a message."""
        schema = self.input.schema
        return quoted_list(dict.fromkeys(schema.scalable[schema.input_order[place]] for place in sorted(places)))

    def stop_scaling(self, places: Sequence[int], part: str = "") -> None:
        """Give the first stage these as they are, now and in every fit. If some `part` of it needs that, say so."""
        if not places:
            return
        self.unscaled += tuple(self.input.schema.input_order[place] for place in places)
        self.x = self.first_input(self.rows)
        if part:
            text = (
                f"is given {self.names(places)} unscaled, because {part} expects raw values. "
                "To ask for that yourself, name them with --raw, or use --no-scale."
            )
            self.warnings.append(Notice("left-unscaled", text, self.names(places)))

    def extreme_rows(self) -> Any:
        """The first stage's input for some rows, and for those in which any column is at its least or greatest."""
        values = self.input.numbers
        if hasattr(values, "toarray"):
            return self.x
        values = np.asarray(values, np.float64).reshape(len(values), math.prod(values.shape[1:]))
        gaps = np.isnan(values)
        least = np.where(gaps, np.inf, values).argmin(axis=0)
        greatest = np.where(gaps, -np.inf, values).argmax(axis=0)
        rows = self.first_input(np.unique(np.concatenate([self.rows[:256], least, greatest])))
        for place, column in self.coded_columns().items():  # a fit has more categories than a sample
            rows[0, place] = len(column.categories)
        return rows

    def coded_columns(self) -> dict[int, Column]:
        """The columns that the first stage gets as codes, by their place in its input."""
        schema = self.input.schema
        coded = {column.input: column for column in schema.features if column.is_coded}
        takers = [schema.encoded_inputs[place] for place in schema.input_order]
        return {place: coded[name] for place, name in enumerate(takers) if name in coded}
