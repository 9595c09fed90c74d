"""Every call to cuML, cuDF and RMM. They are imported inside a GPU worker only, after its cap is known."""

import copy
import importlib
import sys
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np

from pipeline.base.role import current_role
from pipeline.data.target_transform import balanced_weights
from pipeline.errors import InputError
from pipeline.models.estimators import params_of, steps_of


def is_cuml(estimator: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "cuml" for kind in type(estimator).__mro__)


def uses_cuml(estimator: Any) -> bool:
    """Itself, or in a part such as a step of a `Pipeline` or a choice of a search."""
    return "cuml" in sys.modules and _holds_cuml([estimator, params_of(estimator)])


def _holds_cuml(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_cuml, value.values() if isinstance(value, dict) else value))
    return is_cuml(value)


@cache
def load() -> None:
    """Cap RMM, through which cuDF, cuML and CuPy all allocate, before the first of them starts."""
    import rmm

    if budget := current_role().estimator_memory:
        # Not a pool: freed memory goes back to the card, which a network may be sharing.
        rmm.mr.set_current_device_resource(rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), budget))
    importlib.import_module("cuml")


def oldest_capability() -> tuple[int, int]:
    """Of the cards that the installed build has code for."""
    return (7, 5) if any(metadata.distributions(name="cuml-cu13")) else (7, 0)


def check_gpu() -> None:
    """Fit something, because importing cuML succeeds without a GPU."""
    load()
    from cuml.linear_model import Ridge

    x = np.arange(8.0).reshape(4, 2)
    Ridge().fit(x, x[:, 0])


def pose_to_cuml(
    name: str, estimator: Any, y: np.ndarray, weights: np.ndarray | None, columns: int
) -> np.ndarray | None:
    """Set a built-in's parameters whose meaning in cuML depends on the data. Returns the rows' weights for it."""
    params = estimator.get_params()
    if name == "forest" and isinstance(count := params["max_features"], int | np.integer):
        estimator.set_params(max_features=min(1.0, (count + 0.5) / columns))  # it rounds count / columns × columns down
    if name != "logistic":
        return weights
    if params["class_weight"] is not None:
        weights = _with_class_weights(params["class_weight"], y, weights)
    # It divides the loss by the weights' sum, and the penalty by the number of rows.
    estimator.set_params(class_weight=None, C=params["C"] * (1 if weights is None else float(weights.mean())))
    return weights


def _with_class_weights(by_class: Any, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if by_class == "balanced":
        return balanced_weights(y, weights)
    return np.array([by_class.get(code, 1.0) for code in range(y.max() + 1)])[y] * (1 if weights is None else weights)


def rows_for(estimator: Any, rows: Any) -> Any:
    """A data frame becomes cuDF's, unless a step that is not cuML's would refuse that.

    cuML's trees split at the data's own values, and scikit-learn's round each row to float32 before they compare. A
    stored forest that had learnt in float64 would send rows that sit on a threshold down the wrong branch.
    """
    if not uses_cuml(estimator):
        return rows
    steps, is_frame = _steps(estimator), hasattr(rows, "iloc")
    if is_cuml(steps[-1]) and hasattr(steps[-1], "as_treelite"):
        rows = rows.astype(dict.fromkeys(rows.select_dtypes("float64"), np.float32) if is_frame else np.float32)
    return importlib.import_module("cudf").from_pandas(rows) if is_frame and all(map(is_cuml, steps)) else rows


def _steps(estimator: Any) -> list[Any]:
    return [step for _, step in steps_of(estimator) if step is not None and not isinstance(step, str)]


def to_host(result: Any) -> np.ndarray:
    """Whichever container cuML answered with, as a NumPy array."""
    if hasattr(result, "to_numpy"):  # cuDF
        return result.to_numpy()
    return result.get() if hasattr(result, "__cuda_array_interface__") else np.asarray(result)


def to_sklearn(estimator: Any) -> Any:
    """The same fitted estimator or Pipeline as scikit-learn's. Converting needs its GPU."""
    if not uses_cuml(estimator):
        return estimator
    if hasattr(estimator, "steps"):
        converted = copy.copy(estimator)
        converted.steps = [(name, to_sklearn(step)) for name, step in estimator.steps]
        return converted
    if not hasattr(estimator, "as_sklearn"):
        raise InputError(f"a {type(estimator).__name__} that is fitted by cuML cannot be stored")
    return estimator.as_sklearn()
