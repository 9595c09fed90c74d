"""The rows on which a stored estimator of the user's own proves itself, and its answer to them.

A made-up value could be one that the estimator rejects. So each value is from training, but from a row of its own.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pipeline.results import SavedStage
from pipeline.training.forms import agree

CHANGED = "it does not predict what it did when it was trained"
_ROWS = 8
_MOST_CELLS = 100_000
_TOLERANCE = 1e-4

Answer = Callable[[Any], np.ndarray]


def mixed_rows(x: Any) -> Any:
    """A few rows like those of `x`."""
    count, width = x.shape[0], int(np.prod(x.shape[1:]))
    rows = int(np.clip(_MOST_CELLS // max(1, width), 1, _ROWS))
    donors = np.random.default_rng(0).integers(count, size=(rows, width))
    if isinstance(x, pd.DataFrame):
        columns = [x.iloc[donors[:, place], place].reset_index(drop=True) for place in range(width)]
        return pd.concat(columns, axis=1).set_axis(x.columns, axis=1)
    if hasattr(x, "toarray"):
        return type(x)(np.asarray(x[donors.ravel(), np.tile(np.arange(width), rows)]).reshape(rows, width))
    return np.take_along_axis(np.asarray(x).reshape(count, width), donors, axis=0).reshape(rows, *x.shape[1:])


def probed(rows: Any, answer: Answer) -> SavedStage:
    """What to store beside the estimator. Raises if the rows cannot be stored, or their answer is not repeatable."""
    if isinstance(rows, pd.DataFrame):
        names, texts = rows.columns.tolist(), np.flatnonzero(rows.dtypes.map(pd.api.types.is_object_dtype)).tolist()
        table = rows.set_axis(list(map(str, range(len(names)))), axis=1).to_parquet()
        probe = SavedStage({"probe": {"columns": names, "objects": texts}}, files={"parquet": table})
    else:
        is_sparse = hasattr(rows, "toarray")
        dense = rows.toarray() if is_sparse else np.array(rows.tolist() if rows.dtype == object else rows)
        if dense.dtype == object:
            raise TypeError("its rows are Python objects")
        probe = SavedStage({"probe": {"sparse": is_sparse}}, {"probe rows": dense})
    probe.arrays["probe"] = answer(rows.copy())
    check_probe(probe, answer)
    return probe


def check_probe(saved: SavedStage, answer: Answer) -> None:
    if "probe" in saved.arrays and not agree(answer(_rows_in(saved)), saved.arrays["probe"], _TOLERANCE):
        raise ValueError(CHANGED)


def _rows_in(saved: SavedStage) -> Any:
    about = saved.about["probe"]
    if "columns" in about:
        rows = pd.read_parquet(io.BytesIO(saved.files["parquet"]))
        return rows.astype({str(place): object for place in about["objects"]}).set_axis(about["columns"], axis=1)
    if about["sparse"]:
        from scipy.sparse import csr_matrix

        return csr_matrix(saved.arrays["probe rows"])
    return saved.arrays["probe rows"].copy()
