"""Support vector machines, with the arrays and signs of scikit-learn's public attributes."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.models.indices import check_range
from pipeline.models.portable.base import Portable, Unsupported, squeezed

_CELLS = 1_000_000  # of the kernel's matrix, at once


class SvmRegressor(Portable):
    name = "svm"

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(about, arrays)
        check_range(arrays["counts"], len(arrays["vectors"]) + 1, "a support vector")

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        if estimator.kernel not in ("linear", "poly", "rbf", "sigmoid"):
            raise Unsupported("its kernel is your own")
        kernel = {"kernel": estimator.kernel, "degree": int(estimator.degree), "coef0": float(estimator.coef0)}
        arrays = {"vectors": estimator.support_vectors_, "coefficients": estimator.dual_coef_}
        arrays |= {"intercept": estimator.intercept_, "counts": estimator._n_support, "rows": estimator.support_}
        return kernel | {"gamma": float(estimator._gamma)}, {name: np.asarray(each) for name, each in arrays.items()}

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._margins(x)[:, 0]

    def restore(self, blank: Any) -> Any:
        fitted, arrays = self._fitted_on_anything(blank), self.arrays
        fitted.support_, fitted.support_vectors_ = arrays["rows"], arrays["vectors"]
        fitted.dual_coef_, fitted.intercept_ = arrays["coefficients"], arrays["intercept"]
        sign = -1 if len(self.classes_) == 2 else 1  # LIBSVM's own is for the first class
        fitted._dual_coef_, fitted._intercept_ = sign * fitted.dual_coef_, sign * fitted.intercept_
        fitted._n_support, fitted._gamma = arrays["counts"], self.about["gamma"]
        return fitted

    def _margins(self, x: np.ndarray) -> np.ndarray:
        step = max(1, _CELLS // max(1, len(self.arrays["vectors"])))
        pieces = [self._sums(self._kernel(x[start : start + step])) for start in range(0, len(x), step)]
        return np.vstack(pieces) + self.arrays["intercept"]

    def _sums(self, kernel: np.ndarray) -> np.ndarray:
        return kernel @ self.arrays["coefficients"].T

    def _kernel(self, x: np.ndarray) -> np.ndarray:
        vectors, kind, gamma = self.arrays["vectors"], self.about["kernel"], self.about["gamma"]
        x = np.asarray(x, float)
        products = x @ vectors.T
        if kind == "linear":
            return products
        if kind == "rbf":
            return np.exp(-gamma * (np.square(x).sum(axis=1)[:, None] + np.square(vectors).sum(axis=1) - 2 * products))
        shifted = gamma * products + self.about["coef0"]
        return shifted ** self.about["degree"] if kind == "poly" else np.tanh(shifted)


class SvmClassifier(SvmRegressor):
    """A margin for each pair of classes. The vectors are in the order of their classes."""

    name = "svm's classes"

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        # Between two classes, the shape and the ties make no difference.
        is_plain = len(estimator.classes_) == 2 or (
            estimator.decision_function_shape == "ovr" and not estimator.break_ties
        )
        if getattr(estimator, "probability", False) is True or not is_plain:
            raise Unsupported("it sets probability, break_ties or decision_function_shape")
        return super().parts_of(estimator)

    def predict(self, x: np.ndarray) -> np.ndarray:
        margins = self._margins(x)
        if len(self.classes_) == 2:
            return self.classes_[(margins[:, 0] >= 0).astype(int)]
        return self.classes_[self._votes(margins > 0).argmax(axis=1)]

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        """Among more than two classes: the votes, with their ties broken by the margins."""
        margins = self._margins(x)
        if len(self.classes_) == 2:
            return squeezed(margins)
        confidence = margins @ (self._firsts - self._seconds)
        return self._votes(margins >= 0) + confidence / (3 * (np.abs(confidence) + 1))

    def _sums(self, kernel: np.ndarray) -> np.ndarray:
        edges, coefficients = np.cumsum([0, *self.arrays["counts"]]), self.arrays["coefficients"]
        own = [kernel[:, start:end] @ coefficients[:, start:end].T for start, end in itertools.pairwise(edges)]
        return np.column_stack([own[first][:, second - 1] + own[second][:, first] for first, second in self._pairs])

    def _votes(self, first_wins: np.ndarray) -> np.ndarray:
        return first_wins @ self._firsts + ~first_wins @ self._seconds

    @property
    def _pairs(self) -> np.ndarray:
        return np.array(list(itertools.combinations(range(len(self.classes_)), 2)))

    @property
    def _firsts(self) -> np.ndarray:
        """(pairs, classes)"""
        return np.eye(len(self.classes_))[self._pairs[:, 0]]

    @property
    def _seconds(self) -> np.ndarray:
        return np.eye(len(self.classes_))[self._pairs[:, 1]]
