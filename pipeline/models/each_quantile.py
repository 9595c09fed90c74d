"""`boosting` under --quantiles. scikit-learn's predicts one at a time."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone


class EachQuantile(RegressorMixin, BaseEstimator):
    def __init__(self, estimator: Any, quantiles: Sequence[float]) -> None:
        self.estimator = estimator
        self.quantiles = quantiles

    def fit(self, x: Any, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        copies = (clone(self.estimator).set_params(quantile=level) for level in self.quantiles)
        self.estimators_ = [each.fit(x, y, sample_weight) for each in copies]
        self.n_features_in_ = x.shape[1]
        return self

    def predict(self, x: Any) -> np.ndarray:
        return np.column_stack([each.predict(x) for each in self.estimators_])
