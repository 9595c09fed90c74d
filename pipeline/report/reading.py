"""Small digests of a run's Parquet files, which are read a piece at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_PROBABILITY = "proba_"
# Evenly spaced in log-odds, which keeps a confident model's probabilities apart.
_THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-20, 20, 4001)))


def _pieces(path: Path, model: str, columns: Sequence[str]) -> Iterator[pa.Table]:
    """One model's rows."""
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            names = file.metadata.row_group(index).column(0).statistics
            if names is None or not names.has_min_max or names.min <= model <= names.max:
                piece = file.read_row_group(index, ["model", *columns])
                yield piece.filter(pc.equal(piece["model"], model)).drop_columns("model")


def sample(path: Path, model: str, columns: Sequence[str], size: int) -> pa.Table | None:
    """Up to `size` of a model's rows, each as likely as any other. None if it has none."""
    random = np.random.default_rng(0)
    kept, tickets = None, np.empty(0)
    for piece in _pieces(path, model, columns):
        tickets = np.concatenate([tickets, random.random(len(piece))])
        drawn = np.argsort(tickets)[:size]
        kept, tickets = (piece if kept is None else pa.concat_tables([kept, piece])).take(drawn), tickets[drawn]
    return kept if len(tickets) else None


def class_labels(path: Path) -> list[str]:
    return [name.removeprefix(_PROBABILITY) for name in pq.read_schema(path).names if name.startswith(_PROBABILITY)]


def confusion_counts(path: Path, model: str, labels: Sequence[str]) -> np.ndarray:
    """A model's predictions over all splits, counted by (actual, predicted) class."""
    counts = np.zeros((len(labels), len(labels)), np.int64)
    for piece in _pieces(path, model, ["actual", "predicted"]):
        actual, predicted = (pc.index_in(column, pa.array(labels)).to_numpy() for column in piece.columns)
        np.add.at(counts, (actual, predicted), 1)
    return counts


def precision_recall(path: Path, model: str, label: str) -> tuple[np.ndarray, np.ndarray] | None:
    """One class's precision and recall as the threshold falls, over all splits. None without probabilities."""
    claimed, caught = np.zeros((2, len(_THRESHOLDS) + 1), np.int64)
    for piece in _pieces(path, model, ["actual", _PROBABILITY + label]):
        piece = piece.drop_null()
        bins = len(_THRESHOLDS) - _THRESHOLDS.searchsorted(piece.column(1).to_numpy())
        claimed += np.bincount(bins, minlength=len(claimed))
        caught += np.bincount(bins[pc.equal(piece["actual"], label).to_numpy()], minlength=len(caught))
    if not caught.any():
        return None
    steps = caught > 0
    return caught.cumsum()[steps] / claimed.cumsum()[steps], caught.cumsum()[steps] / caught.sum()
