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
        names, texts = rows.columns.tolist(), np.flatnonzero(rows.dtypes.map(pd.api.types.is_object_dtype)).tolist()
        table = rows.set_axis(list(map(str, range(len(names)))), axis=1).to_parquet()
        about = {"columns": names, "objects": texts, "categories": _numbered_categories(rows)}
        probe = SavedStage({"probe": about}, files={"parquet": table})
    else:
        is_sparse = hasattr(rows, "toarray")
        dense = rows.toarray() if is_sparse else np.array(rows.tolist() if rows.dtype == object else rows)
        if dense.dtype == object:
            raise TypeError("its rows are Python objects")
        probe = SavedStage({"probe": {"sparse": is_sparse}}, {"probe rows": dense})
    probe.arrays["probe"] = answer(rows.copy())
    check_probe(probe, answer)
    return probe


def _numbered_categories(rows: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By place, the categories that are numbers, which Parquet gives back as plain numbers."""
    return {
        str(place): {"categories": dtype.categories.tolist(), "ordered": dtype.ordered}
        for place, dtype in enumerate(rows.dtypes)
        if isinstance(dtype, pd.CategoricalDtype) and pd.api.types.is_numeric_dtype(dtype.categories)
    }


def warn_of_no_probe(error: Exception) -> None:
    text = f"it is stored without a probe, so an upgrade could change its answers unnoticed: {describe(error)}"
    warnings.warn(Caution("no-probe", text), stacklevel=1)


def check_probe(saved: SavedStage, answer: Answer) -> None:
    if "probe" in saved.arrays and not agree(answer(_rows_in(saved)), saved.arrays["probe"], _TOLERANCE):
        raise ValueError(CHANGED)


def _rows_in(saved: SavedStage) -> Any:
    about = saved.about["probe"]
    if "columns" in about:
        rows = pd.read_parquet(io.BytesIO(saved.files["parquet"]))
        texts = {str(place): object for place in about["objects"]}
        categories = {place: pd.CategoricalDtype(**own) for place, own in about.get("categories", {}).items()}
        return rows.astype(texts | categories).set_axis(about["columns"], axis=1)
    if about["sparse"]:
        from scipy.sparse import csr_matrix

        return csr_matrix(saved.arrays["probe rows"])
    return saved.arrays["probe rows"].copy()
