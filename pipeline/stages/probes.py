"""The rows on which a stored estimator of the user's own proves itself, and its answer to them."""

import io
import warnings
from typing import Any

import numpy as np
import pandas as pd

from pipeline.base.messages import Caution
from pipeline.errors import describe
from pipeline.results import SavedStage
from pipeline.stages.probe_rows import Answer
from pipeline.training.forms import agree

CHANGED = "it does not predict what it did when it was trained"
_TOLERANCE = 1e-4


def probed(rows: Any, answer: Answer) -> SavedStage:
    """What to store beside the estimator. Raises if the rows cannot be stored, or their answer is not repeatable."""
    if isinstance(rows, pd.DataFrame):
        probe = _saved_frame(rows)
    else:
        is_sparse = hasattr(rows, "toarray")
        dense = rows.toarray() if is_sparse else np.array(rows.tolist() if rows.dtype == object else rows)
        if dense.dtype == object:
            raise TypeError("its rows are Python objects")
        probe = SavedStage({"probe": {"sparse": is_sparse}}, {"probe rows": dense})
    probe.arrays["probe"] = answer(rows.copy())
    check_probe(probe, answer)
    return probe


def warn_of_no_probe(error: Exception) -> None:
    text = f"it is stored without a probe, so an upgrade could change its answers unnoticed: {describe(error)}"
    warnings.warn(Caution("no-probe", text), stacklevel=1)


def check_probe(saved: SavedStage, answer: Answer) -> None:
    if "probe" in saved.arrays and not agree(answer(_rows_in(saved)), saved.arrays["probe"], _TOLERANCE):
        raise ValueError(CHANGED)


def _rows_in(saved: SavedStage) -> Any:
    about = saved.about["probe"]
    if "columns" in about:
        return _frame_in(saved)
    if about["sparse"]:
        from scipy.sparse import csr_matrix

        return csr_matrix(saved.arrays["probe rows"])
    return saved.arrays["probe rows"].copy()


def _saved_frame(rows: pd.DataFrame) -> SavedStage:
    """Parquet keeps only categories of text, so a column of others goes as its codes, and they go as a table."""
    table = rows.set_axis(list(map(str, range(rows.shape[1]))), axis=1)
    categorical = {place: column.cat for place, column in table.select_dtypes("category").items()}
    coded = {place: column for place, column in categorical.items() if column.categories.inferred_type != "string"}
    about = {
        "columns": rows.columns.tolist(),
        "objects": np.flatnonzero(rows.dtypes.map(pd.api.types.is_object_dtype)).tolist(),
        "ordered": {place: column.ordered for place, column in coded.items()},
    }
    tables = {f"{place}.parquet": pd.DataFrame({place: column.categories}) for place, column in coded.items()}
    tables["parquet"] = table.assign(**{place: column.codes for place, column in coded.items()})
    return SavedStage({"probe": about}, files={suffix: each.to_parquet() for suffix, each in tables.items()})


def _frame_in(saved: SavedStage) -> pd.DataFrame:
    about = saved.about["probe"]
    rows = pd.read_parquet(io.BytesIO(saved.files["parquet"]))
    for place, is_ordered in about.get("ordered", {}).items():
        categories = pd.read_parquet(io.BytesIO(saved.files[f"{place}.parquet"]))[place]
        rows[place] = pd.Categorical.from_codes(rows[place], categories.array, is_ordered)
    texts = {str(place): object for place in about["objects"]}
    return rows.astype(texts).set_axis(about["columns"], axis=1)
