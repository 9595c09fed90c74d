"""manyfit: fit one Keras, PyTorch or scikit-learn model many times, in seconds, on any mix of GPUs and CPUs.

The names in `__all__` are the public API. They are imported on first use, so that workers and commands start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.version import __version__ as __version__

if TYPE_CHECKING:
    from pipeline.api.cluster import map, start_cluster
    from pipeline.api.estimators import Classifier, Regressor
    from pipeline.api.fit import cross_validate, retrain, train
    from pipeline.api.stored_model import load
    from pipeline.errors import InputError, RunError

__all__ = [
    "Classifier",
    "InputError",
    "Regressor",
    "RunError",
    "cross_validate",
    "load",
    "map",
    "retrain",
    "start_cluster",
    "train",
]

_HOMES = {
    "InputError": "errors",
    "RunError": "errors",
    "Classifier": "api.estimators",
    "Regressor": "api.estimators",
    "cross_validate": "api.fit",
    "train": "api.fit",
    "retrain": "api.fit",
    "load": "api.stored_model",
    "map": "api.cluster",
    "start_cluster": "api.cluster",
}


if not TYPE_CHECKING:  # or an editor would take any misspelt name for one of ours

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"manyfit has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
