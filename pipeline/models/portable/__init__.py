"""The built-in estimators as arrays that we evaluate, so that a stored one outlives scikit-learn's versions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.models.portable.base import Portable, Unsupported, class_name
from pipeline.models.portable.linear import Constant, Linear, Logistic
from pipeline.models.portable.neighbours import NeighboursClassifier, NeighboursRegressor
from pipeline.models.portable.svm import SvmClassifier, SvmRegressor
from pipeline.models.portable.trees import BoostingClassifier, BoostingRegressor, ForestClassifier, ForestRegressor

__all__ = ["Portable", "Unsupported", "from_arrays", "from_estimator"]


class EachTarget(Portable):
    """One model for each target, or for each quantile."""

    name = "each target"

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(about, arrays)
        self.parts = [from_arrays(part, _under(f"{place}/", arrays)) for place, part in enumerate(about["parts"])]

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        parts = list(map(from_estimator, estimator.estimators_))
        arrays = {f"{place}/{name}": each for place, part in enumerate(parts) for name, each in part.arrays.items()}
        return {"parts": [part.about for part in parts]}, arrays

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([part.predict(x) for part in self.parts])

    def restore(self, blank: Any) -> Any:
        from sklearn.base import clone

        blank.estimators_ = [part.restore(clone(blank.estimator)) for part in self.parts]
        blank.n_features_in_ = self.about["features"]
        return blank


_BY_CLASS: dict[str, type[Portable]] = {
    **dict.fromkeys(("LinearRegression", "Ridge", "RidgeCV", "Lasso", "ElasticNet"), Linear),
    **dict.fromkeys(("DummyRegressor", "DummyClassifier"), Constant),
    "LogisticRegression": Logistic,
    "RandomForestRegressor": ForestRegressor,
    "RandomForestClassifier": ForestClassifier,
    "HistGradientBoostingRegressor": BoostingRegressor,
    "HistGradientBoostingClassifier": BoostingClassifier,
    "SVR": SvmRegressor,
    "SVC": SvmClassifier,
    "KNeighborsRegressor": NeighboursRegressor,
    "KNeighborsClassifier": NeighboursClassifier,
    **dict.fromkeys(("MultiOutputRegressor", "EachQuantile"), EachTarget),
}
_BY_NAME = {form.name: form for form in _BY_CLASS.values()}


def from_estimator(estimator: Any) -> Portable:
    """From a fitted built-in, or from its `SavedObject`. Raises `Unsupported` for one that has no such form."""
    if isinstance(estimator, Portable):
        return estimator
    try:
        form = _BY_CLASS[class_name(estimator)]
        about, arrays = form.parts_of(estimator)
        about |= {"form": form.name, "features": int(getattr(estimator, "n_features_in_", None) or 1)}
        if hasattr(estimator, "classes_"):
            about["labels"] = np.asarray(estimator.classes_).tolist()
    except (AttributeError, LookupError, ValueError) as error:
        raise Unsupported(f"this scikit-learn keeps it in an unknown form ({error!r})") from None
    return form(about, arrays)


def from_arrays(about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Portable:
    return _BY_NAME[about["form"]](about, arrays)


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
