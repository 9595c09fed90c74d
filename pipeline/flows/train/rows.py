"""The rows of a training run as a store knows them: by their digests."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.data.dataset import take
from pipeline.data.row_hashes import array_digests, content_terms, row_digests
from pipeline.execution.experiment import Experiment
from pipeline.hashing import digest
from pipeline.memory import give_back_freed_memory


class Rows:
    """`given` is the input table or array. Its `identifying` columns tell one row from another."""

    def __init__(self, experiment: Experiment, given: Any, identifying: Sequence[str]) -> None:
        self._experiment, self._dataset, self._given = experiment, experiment.dataset, given
        self._identifying = identifying
        self._digests: dict[frozenset[str], np.ndarray] = {}
        self._kept: np.ndarray | None = None  # the positions that the table still has, after `release`

    def digests(self, columns: Sequence[str] = ()) -> np.ndarray:
        """A number for each position, from the row's values in `columns`; by default, in the identifying ones."""
        if (key := frozenset(columns or self._identifying)) not in self._digests:
            dataset, given = self._dataset, self._given
            if isinstance(given, pd.DataFrame):
                found = row_digests(given, columns or self._identifying, self._experiment.settings)[dataset.rows]
            else:
                targets = np.array(dataset.schema.classes)[dataset.y] if dataset.schema.classes else dataset.y
                found = array_digests(given[dataset.rows] if len(dataset) < given.shape[0] else given, targets.tolist())
            self._digests[key] = found
        return self._digests[key]

    @cached_property
    def contents(self) -> dict[str | None, int]:
        """For each group, a digest of its rows and their weights."""
        members = self._dataset.members
        terms = content_terms(self.digests(), self._dataset.weights)[np.concatenate(list(members.values()))]
        starts = np.cumsum([0, *map(len, members.values())])[:-1]
        return dict(zip(members, np.add.reduceat(terms, starts).tolist(), strict=True))

    def fingerprint(self, *parts: Any) -> str:
        """Of `parts` and all the rows, in any order. Without weights it is format 1's, whose decisions still count."""
        if not isinstance(self._given, pd.DataFrame):
            return digest(*parts, self._experiment.fingerprint())
        terms = content_terms(self.digests(), self._dataset.weights)
        return digest(*parts, [(by, np.sort(terms[rows])) for by, rows in self._dataset.members.items()])

    def as_given(self, positions: np.ndarray) -> Any:
        """These rows as `predict` would be given them."""
        places = self._dataset.rows[positions] if self._kept is None else np.searchsorted(self._kept, positions)
        rows = take(self._given, places)
        if isinstance(rows, pd.DataFrame) and "separator" in self._given.attrs:  # read from a file
            return pa.table([pa.array(rows.iloc[:, place]) for place in range(rows.shape[1])], list(rows))
        return rows

    def first(self, by: str | None) -> np.ndarray:
        return self._dataset.members[by][:4]

    def release(self, groups: Iterable[str | None]) -> None:
        """Keep only a table's digests and these groups' `first` rows. As text, it is many times the dataset."""
        if isinstance(self._given, pd.DataFrame):
            self.digests()
            self._kept = np.sort(np.concatenate(list(map(self.first, groups))))
            self._given = take(self._given, self._dataset.rows[self._kept])
            give_back_freed_memory()
