import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from pipeline.models.estimators import gpu_obstacle, make_estimator


def test_logistics_c_weighs_the_loss_against_the_penalty_in_every_scikit_learn():
    x, signs = np.array([-2.0, -1, 0.5, 1, 3]), np.array([-1, 1, -1, 1, 1])
    params = {"C": 0.2, "fit_intercept": False, "tol": 1e-10}
    fitted = make_estimator("logistic", params, "classification", 2, seed=0, gpu=False).fit(x[:, None], signs)
    by_hand = minimize_scalar(lambda w: w**2 / 2 + 0.2 * np.log1p(np.exp(-signs * w * x)).sum()).x
    assert fitted.coef_.item() == pytest.approx(by_hand, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "params", "task", "outputs", "words"),
    [
        ("ridge", {"positive": True}, "regression", 1, "'positive'"),
        ("knn", {"p": 1}, "regression", 1, "'p'"),
        ("lasso", {}, "regression", 2, "one target"),
        ("svm", {}, "classification", 3, "more than two classes"),
        ("boosting", {}, "regression", 1, "no such model"),
    ],
)
def test_what_cuml_cannot_do_is_named(name, params, task, outputs, words):
    assert words in gpu_obstacle(name, params, task, outputs)
    assert gpu_obstacle("ridge", {"alpha": 2}, "regression", outputs) == ""
