"""Whether a worker that has served a run is still as a new one would be. It runs this itself."""

import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

# Of the variables that we and the libraries set as they are imported.
_PREFIXES = ("MANYFIT_", "DASK_", "KERAS_", "TF_", "TF2_", "TPU_", "XLA_", "JAX_", "KMP_", "TORCH", "ENABLE_RUNTIME_")


def has_changed(since: float) -> bool:
    """`since` is the time at which it was started."""
    return _has_changed_code(since) or _settings() != first_settings() or _has_reconfigured_a_library()


@cache
def first_settings() -> tuple[Any, ...]:
    """Call it before the first step."""
    return _settings()


def _settings() -> tuple[Any, ...]:
    return os.getcwd(), {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}


def _has_changed_code(since: float) -> bool:
    """A module that it has imported was edited, or any package was installed or removed."""
    modules = (module for module in sys.modules.copy().values() if type(module) is ModuleType)
    files = {file for module in modules if isinstance(file := vars(module).get("__file__"), str)}
    folders = [folder for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder)]
    try:
        found = map(os.stat, filter(os.path.isabs, [*folders, *files]))
        return any(max(each.st_mtime, each.st_ctime) >= since for each in found)
    except OSError:
        return True


def _has_reconfigured_a_library() -> bool:
    """Beyond the precision, which each stage sets for itself."""
    keras, tensorflow, torch = map(sys.modules.get, ("keras", "tensorflow", "torch"))
    return bool(
        (keras and (keras.config.epsilon(), keras.config.image_data_format()) != (1e-7, "channels_last"))
        or (tensorflow and tensorflow.config.functions_run_eagerly())
        or (torch and torch.get_float32_matmul_precision() != "highest")
    )
