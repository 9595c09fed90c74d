"""Linear models and the constant one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.models.portable.base import Portable, Unsupported, likeliest, softmax, squeezed


class Linear(Portable):
    name = "linear"

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {}, {"coefficients": np.asarray(estimator.coef_), "intercept": np.asarray(estimator.intercept_)}

    def predict(self, x: np.ndarray) -> np.ndarray:
        x = x.clip(*self.arrays["limits"]) if "limits" in self.arrays else x  # of a blend's member
        return x @ self.arrays["coefficients"].T + self.arrays["intercept"]

    def restore(self, blank: Any) -> Any:
        blank.coef_, blank.intercept_ = self.arrays["coefficients"], self.arrays["intercept"][()]
        blank.n_features_in_ = self.about["features"]
        if len(self.classes_):
            blank.classes_ = self.classes_
        return blank


class Logistic(Linear):
    name = "logistic"

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        is_one_against_rest = estimator.solver == "liblinear" and len(estimator.classes_) > 2
        if is_one_against_rest or getattr(estimator, "multi_class", "") in ("ovr", "multinomial"):
            raise Unsupported("its probabilities are not a softmax")
        return super().parts_of(estimator)

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        return squeezed(super().predict(x))

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return softmax(self.decision_function(x))

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[likeliest(self.decision_function(x))]


class Constant(Portable):
    """`answer` holds each target's mean, or each class's share."""

    name = "constant"

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(about, arrays)
        self._answer = arrays["answer"]

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        if not hasattr(estimator, "classes_"):
            return {}, {"answer": np.ravel(estimator.constant_)}
        if estimator.strategy != "prior":
            raise Unsupported("its strategy is not the prior")
        return {}, {"answer": estimator.class_prior_}

    def predict_proba(self, x: Any) -> np.ndarray:
        return np.tile(self._answer, (x.shape[0], 1))

    def predict(self, x: Any) -> np.ndarray:
        answers = self.predict_proba(x)
        return self.classes_[answers.argmax(axis=1)] if len(self.classes_) else squeezed(answers)

    def restore(self, blank: Any) -> Any:
        from sklearn.dummy import DummyClassifier, DummyRegressor

        x = np.zeros((len(self.classes_) or 1, self.about["features"]))
        if len(self.classes_):  # any classifier is stored as this, if it was given one class
            return DummyClassifier().fit(x, self.classes_, self._answer)
        return DummyRegressor().fit(x, squeezed(self._answer[None]))
