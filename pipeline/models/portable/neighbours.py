"""Nearest neighbours. They learn nothing but their rows, so any scikit-learn can be given those again."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.models.indices import check_range
from pipeline.models.portable.base import Portable, Unsupported

_PARAMETERS = ("n_neighbors", "weights", "algorithm", "leaf_size", "p", "metric")


class NeighboursRegressor(Portable):
    name = "neighbours"

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(about, arrays)
        if len(self.classes_):
            check_range(arrays["y"], len(self.classes_), "a class")

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        params = {name: getattr(estimator, name) for name in _PARAMETERS}
        params["algorithm"] = getattr(estimator, "_fit_method", params["algorithm"])  # each breaks ties in its own way
        params = {name: each.item() if isinstance(each, np.generic) else each for name, each in params.items()}
        if estimator.metric_params or not all(isinstance(each, str | int | float) for each in params.values()):
            raise Unsupported("its parameters are not all numbers and text")
        return {"params": params}, {"x": np.asarray(estimator._fit_X), "y": np.asarray(estimator._y)}

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._estimator.predict(x)

    def restore(self, blank: Any) -> Any:
        return self._estimator

    @cached_property
    def _estimator(self) -> Any:
        from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

        x, y = self.arrays["x"], self.arrays["y"]
        if len(self.classes_):
            return KNeighborsClassifier(**self.about["params"]).fit(x, self.classes_[y])
        return KNeighborsRegressor(**self.about["params"]).fit(x, y)


class NeighboursClassifier(NeighboursRegressor):
    name = "neighbours' classes"

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self._estimator.predict_proba(x)
