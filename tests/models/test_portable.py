"""Built-ins as arrays, against scikit-learn's own estimators."""

import warnings

import numpy as np
import pytest

from pipeline.models import portable
from pipeline.models.estimators import ESTIMATORS, make_estimator
from pipeline.models.skops_files import SavedObject, from_skops, to_skops

FEW = {"forest": {"n_estimators": 3}, "boosting": {"max_iter": 3, "min_samples_leaf": 3}}
SHAPES = [("regression", 1), ("regression", 2), ("classification", 2), ("classification", 4)]
CASES = [
    (name, FEW.get(name, {}), task, outputs)
    for name, entry in ESTIMATORS.items()
    for task, outputs in SHAPES
    if getattr(entry, task) and entry.library == "sklearn"
]
CASES += [("svm", {"kernel": kernel, "coef0": 0.3}, "classification", 3) for kernel in ("linear", "poly", "sigmoid")]
CASES += [("boosting", {"max_iter": 3, "loss": loss}, "regression", 1) for loss in ("poisson", "absolute_error")]
CASES += [
    ("knn", {"weights": "distance", "p": 1}, "regression", 1),
    ("lasso", {"fit_intercept": False}, "regression", 1),
]


def fitted(name, params, task, outputs, gaps=False):
    random = np.random.default_rng(0)
    x = random.normal(size=(160, 3)).round(1)
    y = np.exp(x[:, :outputs] + random.normal(0, 0.3, (160, 1))).squeeze()
    labels = 2 * (np.floor(x[:, 0] + x[:, 1]).astype(int) % outputs)
    x[::7, 0] = np.nan if gaps else x[::7, 0]
    estimator = make_estimator(name, params, task, outputs, seed=0, gpu=False)
    return estimator.fit(x[:80], (y if task == "regression" else labels)[:80]), x


def assert_alike(found, expected, x):
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(expected, method):
            np.testing.assert_allclose(getattr(found, method)(x), getattr(expected, method)(x), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("name", "params", "task", "outputs"), CASES)
def test_arrays_answer_as_the_estimator_does_and_become_it_again(name, params, task, outputs):
    estimator, x = fitted(name, params, task, outputs)
    for source in (estimator, SavedObject.of(to_skops(estimator))):
        model = portable.from_estimator(source)
        assert_alike(portable.from_arrays(model.about, model.arrays), estimator, x)
    with warnings.catch_warnings(action="ignore"):
        restored = model.restore(make_estimator(name, params, task, outputs, seed=0, gpu=False))
    assert_alike(from_skops(to_skops(restored)), estimator, x)
    if name == "forest":
        np.testing.assert_allclose(restored.feature_importances_, estimator.feature_importances_, rtol=1e-4)


@pytest.mark.parametrize("name", FEW)
def test_trees_send_gaps_the_same_way(name):
    estimator, x = fitted(name, FEW[name], "regression", 1, gaps=True)
    assert_alike(portable.from_estimator(estimator), estimator, x)


def test_what_we_cannot_evaluate_is_declined():
    estimator, _ = fitted("svm", {"break_ties": True}, "classification", 3)
    with pytest.raises(portable.Unsupported, match="break_ties"):
        portable.from_estimator(estimator)
