"""Every call to cuML, cuDF and RMM. They are imported inside a GPU worker only, after its cap is known."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from pipeline.runtime import current_role


def is_cuml(estimator: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "cuml" for kind in type(estimator).__mro__)


@cache
def load() -> None:
    """Cap RMM, through which cuDF, cuML and CuPy all allocate, before the first of them starts."""
    import rmm

    if budget := current_role().estimator_memory:
        # Not a pool: freed memory goes back to the card, which a network may be sharing.
        rmm.mr.set_current_device_resource(rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), budget))
    importlib.import_module("cuml")


def prove_gpu() -> None:
    """Fit something, because importing cuML succeeds without a GPU."""
    load()
    from cuml.linear_model import Ridge

    x = np.arange(8.0).reshape(4, 2)
    Ridge().fit(to_device(x), to_device(x[:, 0]))


def to_device(array: Any) -> Any:
    """Rows as cuDF holds them: a Series for one dimension, else a DataFrame."""
    import cudf

    return cudf.Series(array) if array.ndim == 1 else cudf.DataFrame(array)


def to_host(result: Any) -> np.ndarray:
    """Whichever container cuML answered with, as a NumPy array."""
    if hasattr(result, "to_numpy"):  # cuDF
        return result.to_numpy()
    return result.get() if hasattr(result, "__cuda_array_interface__") else np.asarray(result)


def to_sklearn(estimator: Any) -> Any:
    """The same estimator as scikit-learn's. Converting a fitted one needs its GPU."""
    return estimator.as_sklearn()
