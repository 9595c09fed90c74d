"""A model's input: some rows of the table, in the form that its first stage takes."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from pipeline.data import category_means
from pipeline.data.dataset import Dataset, Features, LeftOut, Schema, take
from pipeline.data.preprocessing import Statistics, learn_statistics, preprocess
from pipeline.errors import InputError


@dataclass(frozen=True, eq=False)
class Input(ABC):
    schema: Schema
    x: Any
    roles: Mapping[str, str] = field(default_factory=dict)  # what became of each of the table's columns
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # see `own_columns`

    is_encoded: ClassVar[bool]

    @property
    @abstractmethod
    def width(self) -> int:
        """The numbers in one row, as the first stage gets it."""

    @property
    @abstractmethod
    def numbers(self) -> Any:
        """All rows' quantities, before any preprocessing."""

    @property
    def columns(self) -> list[Any]:
        """The names of a data frame that is passed as it is."""
        return list(self.x) if hasattr(self.x, "iloc") else []

    @property
    def series(self) -> list[Any]:
        """The columns themselves."""
        return [column for _, column in self.x.items()] if self.columns else []

    @abstractmethod
    def learn(
        self, rows: np.ndarray, *, scale: bool, unscaled: Sequence[int] = (), dataset: Dataset | None = None
    ) -> Statistics | None:
        """The preprocessing that these training rows give, if any. Without their `dataset`, it learns no means."""

    @abstractmethod
    def prepared(self, statistics: Statistics | None, rows: np.ndarray) -> Any:
        """These rows for the first stage."""

    def prepared_for_training(self, statistics: Statistics | None, rows: np.ndarray, dataset: Dataset) -> Any:
        """The rows that gave the `statistics`, none of which may show its own target."""
        return self.prepared(statistics, rows)

    @abstractmethod
    def fingerprint(self, dataset: Dataset) -> str:
        """Of this input together with the targets, groups and weights of its rows."""

    @abstractmethod
    def _names(self) -> list[str]:
        """The table's column behind each place of a prepared row."""

    def places(self) -> dict[str, list[int]]:
        """The places that each of the table's columns fills in a prepared row."""
        places = defaultdict(list)
        for place, name in enumerate(self._names()):
            places[name].append(place)
        return dict(places)

    def explain_width(self) -> str:
        """Why it has another number of columns than the table; empty if it has as many."""
        return ""


class Encoded(Input):
    """Features that we have parsed, and that each fit imputes, standardises and encodes."""

    x: Features
    is_encoded = True

    @classmethod
    def of(cls, dataset: Dataset) -> "Encoded":
        return cls(dataset.schema, dataset.features, dataset.roles)

    @property
    def width(self) -> int:
        return self.schema.width

    @property
    def numbers(self) -> np.ndarray:
        return self.x.numbers

    def learn(
        self, rows: np.ndarray, *, scale: bool, unscaled: Sequence[int] = (), dataset: Dataset | None = None
    ) -> Statistics:
        statistics = learn_statistics(self.x, self.schema, rows, scale=scale, unscaled=unscaled)
        if dataset is None or not self.schema.mean_places:
            return statistics
        keys, means = category_means.learn(self.x, self.schema, dataset, rows)
        return replace(statistics, mean_keys=keys, means=means)

    def prepared(self, statistics: Statistics | None, rows: np.ndarray) -> np.ndarray:
        assert statistics
        return preprocess(self.x, self.schema, statistics, rows)

    def prepared_for_training(self, statistics: Statistics | None, rows: np.ndarray, dataset: Dataset) -> np.ndarray:
        x = self.prepared(statistics, rows)
        if places := self.schema.mean_places:
            x[:, places] = category_means.cross_fitted(self.x, self.schema, dataset, rows)
        return x

    def fingerprint(self, dataset: Dataset) -> str:
        return replace(dataset, schema=self.schema, features=self.x).fingerprint()

    def _names(self) -> list[str]:
        return [self.schema.encoded_features[place] for place in self.schema.input_order]

    def explain_width(self) -> str:
        features = self.schema.features
        widths = {each.name: len(each.number_names + each.indicator_names + each.category_names) for each in features}
        changes = [f"{name!r} became {width}" for name, width in widths.items() if width != 1]
        changes += [f"{name!r} was {role}" for name, role in self.roles.items() if isinstance(role, LeftOut)]
        if not changes:
            return ""
        more = f" and {len(changes) - 8} more" * (len(changes) > 8)
        return (
            f"Of the table's columns, {', '.join(changes[:8])}{more}: text and booleans are one-hot encoded, dates "
            "are expanded, and gaps and sentinels get an indicator. --raw makes a boolean one column of 0 and 1."
        )


class AsGiven(Input):
    """The caller's own X, or a file's own columns: a data frame, an array of any rank, or a sparse matrix."""

    is_encoded = False

    @property
    def width(self) -> int:
        return math.prod(self.x.shape[1:])

    @property
    def numbers(self) -> Any:
        return self.x

    def learn(
        self, rows: np.ndarray, *, scale: bool, unscaled: Sequence[int] = (), dataset: Dataset | None = None
    ) -> None:
        return None

    def prepared(self, statistics: Statistics | None, rows: np.ndarray) -> Any:
        is_all = hasattr(self.x, "iloc") and len(rows) == len(self.x) and (rows == np.arange(len(rows))).all()
        return self.x.copy() if is_all else take(self.x, rows)

    def fingerprint(self, dataset: Dataset) -> str:
        import joblib

        return dataset.fingerprint() + joblib.hash(self.x)

    def _names(self) -> list[str]:
        if self.schema.inputs:
            return [each.name for each in self.schema.inputs for _ in range(each.size)]
        if self.x.ndim != 2:
            raise InputError(
                f"--importance shuffles a table's columns, and X has the shape {self.x.shape}. Leave it out."
            )
        return list(map(str, self.columns)) or [f"x{place}" for place in range(self.x.shape[1])]
