"""A stand-in for cuML: scikit-learn behind cuML's interface, which fits only on a GPU's worker.

It departs from scikit-learn in the ways that are named in the file $CUML_DEVIATIONS, which it reads for each fit.
The first five are cuML's own, by its source. It logs each fit's input beside that file.
"""

import copy
import inspect
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import cudf
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.class_weight import compute_sample_weight

_FOREST = {"n_estimators": 100, "max_depth": None, "min_samples_leaf": 1, "min_samples_split": 2, "bootstrap": True}
_SVM = {"C": 1.0, "kernel": "rbf", "gamma": "scale", "tol": 1e-3, "cache_size": 1024.0}
_CLASSES = {
    "linear_model.LinearRegression": {"fit_intercept": True},
    "linear_model.Ridge": {"alpha": 1.0, "fit_intercept": True, "solver": "auto"},
    "linear_model.LogisticRegression": {"C": 1.0, "max_iter": 1000, "tol": 1e-4, "class_weight": None},
    "ensemble.RandomForestRegressor": _FOREST | {"max_features": 1.0, "random_state": None},
    "ensemble.RandomForestClassifier": _FOREST | {"max_features": "sqrt", "random_state": None, "class_weight": None},
    "svm.SVC": _SVM | {"class_weight": None},
    "neighbors.KNeighborsRegressor": {"n_neighbors": 5, "weights": "uniform"},
    "preprocessing.StandardScaler": {"with_mean": True, "with_std": True},
    "decomposition.PCA": {"n_components": None, "whiten": False},
    "decomposition.FactorAnalysis": {"n_components": None},  # as for UMAP, we know no equivalent
}


def _has(deviation):
    return deviation in Path(os.environ["CUML_DEVIATIONS"]).read_text().split()


def _on_host(x):
    return x.to_pandas() if isinstance(x, cudf.DataFrame) else x


class Base(BaseEstimator):
    def __init__(self, **params):
        vars(self).update(self.defaults, **params)

    def get_params(self, deep=True):
        return {name: getattr(self, name) for name in self.defaults}

    def __sklearn_tags__(self):
        return self.twin().__sklearn_tags__()

    def __getattr__(self, name):
        if name in ("classes_", "n_features_in_") and "fitted_" in vars(self):
            return getattr(self.fitted_, name)
        raise AttributeError(name)

    def fit(self, X, y=None, sample_weight=None):
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            raise RuntimeError("cudaErrorNoDevice")
        with Path(os.environ["CUML_DEVIATIONS"]).with_suffix(".log").open("a") as log:
            log.write(f"{type(self).__name__} {type(X).__module__.partition('.')[0]}\n")
        if _has("small-card") and X.shape[0] > 1000:
            raise MemoryError("std::bad_alloc: out_of_memory")
        if _has("crash") and X.shape[0] > 4:
            os._exit(1)
        x, params = _on_host(X), self._as_it_reads(X.shape[1], y, sample_weight)
        weights = {} if sample_weight is None or _has("ignores-weights") else {"sample_weight": sample_weight}
        self.fitted_ = self.twin(**params).fit(x, y, **weights)
        if (type(self).__name__ == "LinearRegression" and _has("collinear")) or _has("collinear-everywhere"):
            self.fitted_.coef_ += np.linalg.svd(x - np.mean(x, axis=0))[2][-1]
            self.fitted_.intercept_ = np.mean(y - x @ self.fitted_.coef_)
        return self

    def _as_it_reads(self, columns, y, weights):
        name, params = type(self).__name__, self.get_params()
        del params["output_type"]
        if name == "LogisticRegression" and _has("mean-loss"):
            weights = compute_sample_weight(params["class_weight"], y) * (1 if weights is None else weights)
            params["C"] /= weights.mean()
        if name == "StandardScaler" and _has("uncentred"):
            params["with_mean"] = False
        if name == "SVC" and _has("ovo"):
            params["decision_function_shape"] = "ovo"
        if name == "KNeighborsRegressor" and _has("brute"):
            params["algorithm"] = "brute"
        if params.get("class_weight") == "balanced_subsample" and _has("forest"):
            raise ValueError("class_weight must be a dict, 'balanced', or None")
        if isinstance(share := params.get("max_features"), int | float) and _has("forest"):
            share = share / columns if isinstance(share, int) else share
            params["max_features"] = int(np.float32(share) * np.float32(columns))
        if params.get("alpha") == 0:  # its SVD drops tiny singular values
            params["alpha"] = 1e-6
        return params

    def as_sklearn(self):
        converted = copy.deepcopy(self.fitted_)
        if hasattr(converted, "algorithm"):
            converted.algorithm = "auto"
        if _has("bad-conversion"):
            for tree in converted.estimators_:
                tree.tree_.value[:] += 0.3
        return converted


def _method(name):
    def call(self, x):
        output = getattr(self.fitted_, name)(_on_host(x))
        is_frame = isinstance(x, cudf.DataFrame)
        return cudf.from_pandas(import_module("pandas").DataFrame(output).squeeze(axis=1)) if is_frame else output

    return call


def _define(path, defaults):
    package, name = path.split(".")
    twin = getattr(import_module(f"sklearn.{package}"), name)
    methods = [each for each in ("predict", "predict_proba", "decision_function", "transform") if hasattr(twin(), each)]
    members = {each: _method(each) for each in methods}
    if "transform" in members:
        members["fit_transform"] = lambda self, x, y=None: self.fit(x).transform(x)
    if "sample_weight" not in inspect.signature(twin.fit).parameters:
        members["fit"] = lambda self, x, y=None: Base.fit(self, x, y)
    members |= {"twin": twin, "defaults": defaults | {"output_type": None}, "__module__": f"cuml.{package}"}
    globals()[name] = kind = type(name, (Base,), members)
    setattr(sys.modules.setdefault(kind.__module__, ModuleType(kind.__module__)), name, kind)


for _path, _defaults in _CLASSES.items():
    _define(_path, _defaults)
