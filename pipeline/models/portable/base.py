"""What the array forms of all estimators have in common."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.models.skops_files import SavedObject


class Unsupported(Exception):
    """Says why an estimator has no form as arrays."""


class Portable:
    """It answers as the estimator would, through those of scikit-learn's methods that the estimator has."""

    name: str  # in stores

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self.about, self.arrays = about, arrays
        self.classes_ = np.array(about.get("labels", ()))

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """JSON, and arrays."""
        raise NotImplementedError

    def predict(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def restore(self, blank: Any) -> Any:
        """Make an unfitted estimator of the installed scikit-learn into this model, for an export."""
        raise NotImplementedError

    def _fitted_on_anything(self, blank: Any, outputs: int = 1, **params: Any) -> Any:
        """One of its class, with all the attributes that this scikit-learn gives a fitted one of our shape."""
        rows = 2 * max(len(self.classes_), 2)
        x = np.random.default_rng(0).random((rows, self.about["features"]))
        y = np.resize(self.classes_, rows) if len(self.classes_) else np.tile(1 + x[:, :1], outputs).squeeze()
        return type(blank)(**params).fit(x, y).set_params(**blank.get_params())


def class_name(estimator: Any) -> str:
    return estimator.class_name if isinstance(estimator, SavedObject) else type(estimator).__name__


def softmax(decisions: np.ndarray) -> np.ndarray:
    """One decision for each row is the log-odds of the second of two classes."""
    logits = np.column_stack([np.zeros(len(decisions)), decisions]) if decisions.ndim == 1 else decisions
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def likeliest(decisions: np.ndarray) -> np.ndarray:
    return (decisions > 0).astype(int) if decisions.ndim == 1 else decisions.argmax(axis=1)


def squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns
