"""Some whole groups of a table, which is all that a worker needs to fit and score them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.data.dataset import Dataset, Features, take
from pipeline.errors import InputError

Digests = Mapping[frozenset[str], np.ndarray | InputError]  # of each row, by the columns that tell rows apart


class Runs(Mapping[str | None, np.ndarray]):
    """The positions of groups that lie one after another. Unlike a dict of arrays, it costs nothing to send.

    They are listed in `order`, if that is not the one in which they lie.
    """

    def __init__(self, sizes: Mapping[str | None, int], order: Sequence[str | None] = ()) -> None:
        self.sizes = {by: sizes[by] for by in order} or sizes
        self.starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))

    def __getitem__(self, by: str | None) -> np.ndarray:
        return np.arange(self.starts[by], self.starts[by] + self.sizes[by])

    def __contains__(self, by: object) -> bool:
        return by in self.sizes

    def __iter__(self) -> Iterator[str | None]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)


def sizes_of(dataset: Dataset) -> Mapping[str | None, int]:
    members = dataset.members
    return members.sizes if isinstance(members, Runs) else {by: len(rows) for by, rows in members.items()}


@dataclass(frozen=True, eq=False)
class Part:
    """`raw` and `views` are as in an experiment. `given` is the input table or array, or some rows of it."""

    dataset: Dataset
    raw: Any = None
    views: Mapping[int, Dataset] = field(default_factory=dict)
    digests: Digests = field(default_factory=dict)
    given: Any = None
    places: np.ndarray | None = None  # of each position in `given`, if that is not the position itself

    def digests_by(self, columns: Sequence[str]) -> np.ndarray:
        """Raises InputError if the table lacks one of them."""
        if isinstance(found := self.digests[frozenset(columns)], InputError):
            raise found
        return found

    def as_given(self, positions: np.ndarray) -> Any:
        """These rows as `predict` would be given them."""
        rows = self._given_at(positions)
        if "separator" not in getattr(self.given, "attrs", ()):
            return rows
        import pyarrow as pa  # since they were read from a file

        return pa.table([pa.array(rows.iloc[:, place]) for place in range(rows.shape[1])], list(rows))

    def take(self, groups: Sequence[str | None]) -> "Part":
        """Each group's rows keep their order, so its splits and fits are what they would be in the whole table."""
        members = [self.dataset.members[by] for by in groups]
        positions, whole = np.concatenate(members), self.dataset

        def taken(values: Any) -> Any:
            return values if values is None or isinstance(values, InputError) else take(values, positions)

        dataset = replace(
            whole,
            features=whole.features.take(positions),
            members=Runs(dict(zip(groups, map(len, members), strict=True))),
            **{name: taken(getattr(whole, name)) for name in _BY_ROW},
        )
        views = {chain: view_of(dataset, view, view.features.take(positions)) for chain, view in self.views.items()}
        digests = {columns: taken(each) for columns, each in self.digests.items()}
        return Part(dataset, taken(self.raw), views, digests, None if self.given is None else self._given_at(positions))

    def to_fit(self) -> "Part":
        """Without what tells its rows apart."""
        return Part(self.dataset, self.raw, self.views)

    def _given_at(self, positions: np.ndarray) -> Any:
        return take(self.given, positions if self.places is None else self.places[positions])


_BY_ROW = ("y", "rows", "groups", "times", "weights")


def view_of(dataset: Dataset, like: Dataset, features: Features) -> Dataset:
    """The dataset's rows with other features."""
    return replace(dataset, schema=like.schema, roles=like.roles, features=features)


def joined(parts: Sequence[Part]) -> Part:
    """Of parts whose groups lie one after another, and whose inputs are data frames."""
    import pandas as pd

    def together(values: list[Any]) -> Any:
        if values[0] is None or isinstance(values[0], InputError):
            return values[0]
        return pd.concat(values) if isinstance(values[0], pd.DataFrame) else np.concatenate(values)

    def features(datasets: list[Dataset]) -> Features:
        return Features(
            *(together([getattr(each.features, name) for each in datasets]) for name in ("numbers", "codes"))
        )

    first, datasets = parts[0], [part.dataset for part in parts]
    dataset = replace(
        first.dataset,
        features=features(datasets),
        members=Runs({by: size for each in datasets for by, size in sizes_of(each).items()}),
        **{name: together([getattr(each, name) for each in datasets]) for name in _BY_ROW},
    )
    views = {n: view_of(dataset, view, features([part.views[n] for part in parts])) for n, view in first.views.items()}
    digests = {columns: together([part.digests[columns] for part in parts]) for columns in first.digests}
    return Part(dataset, together([part.raw for part in parts]), views, digests, together([p.given for p in parts]))
