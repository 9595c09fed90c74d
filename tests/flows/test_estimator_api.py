"""`Regressor` and `Classifier` inside scikit-learn's own tools."""

import os
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from xgboost import XGBClassifier, XGBRegressor

import pipeline
from pipeline import Classifier, InputError, Regressor
from tests.flows.support import NETWORKS, classification_table, command, grouped_table, regression_table

# A weight of two is not a second copy of the row, which would be in another batch.
EXCEPTIONS = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"], "batches"
)
TABLE = regression_table()
X, Y = TABLE.drop(columns="y"), TABLE.y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Regressor, pytest.param(Classifier, marks=pytest.mark.slow)])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(epochs=20), expected_failed_checks=EXCEPTIONS, on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 45


def test_a_search_over_a_built_in_equals_one_over_scikit_learns_own():
    weights = np.arange(len(Y)) % 3 + 0.5
    ours = GridSearchCV(Regressor("ridge"), {"alpha": [0.1, 300]}).fit(X, Y)
    plain = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [0.1, 300]}).fit(X, Y)
    assert ours.cv_results_["mean_test_score"] == pytest.approx(plain.cv_results_["mean_test_score"])
    weighted = Regressor(Ridge(), model__alpha=50).fit(X, Y, sample_weight=weights)
    assert weighted.predict(X) == pytest.approx(Ridge(50).fit(X, Y, weights).predict(X))


def test_a_builders_parameters_are_the_estimators():
    def build(n_features, width=4, seed=None):
        return Ridge(width)

    estimator = Regressor(build, epochs=3)
    assert (estimator.get_params()["width"], estimator.get_params()["batch_size"]) == (4, 32)
    assert clone(estimator.set_params(model__width=1).set_params(width=9)).get_params(deep=False) == {
        "model": build,
        "epochs": 3,
        "width": 9,
    }
    for name, message in {"widht": "Did you mean 'width'", "cpu_workers": "one fit", "random_state": "'seed'"}.items():
        with pytest.raises(InputError, match=message):
            estimator.set_params(**{name: 1})
    chained = Regressor("autoencoder+ridge", epochs=2, encoding=2, ridge__alpha=1e9).fit(X, Y)
    assert chained.predict(X) == pytest.approx(Y.mean(), abs=1e-3)


def test_labels_come_back_as_they_were_given_with_their_probabilities():
    table = classification_table().dropna()
    x, y = table[["a", "b"]].to_numpy(), table.kind.map({"ant": "NA", "bee": "10", "cat": "9"}).to_numpy(object)
    ours, plain = Classifier(LogisticRegression()).fit(x, y), LogisticRegression().fit(x, y)
    assert ours.classes_.tolist() == plain.classes_.tolist()
    assert ours.predict(x).tolist() == plain.predict(x).tolist()
    assert ours.predict_proba(x) == pytest.approx(plain.predict_proba(x))


def test_it_fits_what_train_stores_and_a_store_is_an_estimator(tmp_path):
    table = classification_table()
    x, y = table.drop(columns="kind"), table.kind.map({"ant": 10, "bee": 9, "cat": 2})
    fitted = Classifier("mlp", epochs=30, hidden=[8], learning_rate=0.01, seed=3).fit(x, y)
    settings = {"epochs": 30, "set": {"mlp.hidden": [8], "mlp.learning_rate": 0.01}, "task": "classification"}
    pipeline.train("mlp", x, y, store=tmp_path / "store", seed=3, **settings)
    stored = pipeline.load(tmp_path / "store").as_estimator()
    assert stored.classes_.tolist() == [2, 9, 10]
    assert np.array_equal(stored.predict_proba(x), fitted.predict_proba(x))
    assert len(fitted.history_["loss"]) == 30
    importance = permutation_importance(stored, x, y, random_state=0).importances_mean
    assert importance[:2].min() > 0.2 > abs(importance[2])
    with pytest.raises(InputError, match="came from a store"):
        clone(stored).fit(x, y)


def test_one_model_for_each_group():
    table = grouped_table({"north": 40, "south": 30})
    predicted = Regressor("linear", by="shop").fit(table.drop(columns="y"), table.y).predict(table.drop(columns="y"))
    south = table[table.shop == "south"]
    assert predicted[40:] == pytest.approx(Ridge(1e-9).fit(south[list("abc")], south.y).predict(south[list("abc")]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "custom"])
def test_a_keras_model_in_a_pipeline_leaves_the_process_as_it_was_and_pickles(name, tmp_path):
    own = {"with_lambda": True} if name == "custom" else {}
    model = make_pipeline(StandardScaler(), Regressor(f"{NETWORKS}:{name}", epochs=150, scale_target=True, **own))

    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            os.getenv("KERAS_BACKEND"),
            os.getenv("TF_XLA_FLAGS"),
        )

    before = state()
    assert cross_val_score(model, X, Y, cv=2).min() > 0.5
    predicted = model.fit(X, Y).predict(X)
    assert state() == before
    (tmp_path / "model.pickle").write_bytes(pickle.dumps((model, X)))
    script = "import pickle; model, x = pickle.load(open('model.pickle', 'rb')); print(model.predict(x)[0])"
    assert float(command("-c", script, cwd=tmp_path).stdout) == pytest.approx(predicted[0])


@pytest.mark.parametrize("labels", [[1, 2], ["churn", "stay"], [10, 9]])
def test_a_parameter_that_names_a_class_means_that_label(labels):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 2)), random.choice(labels, 100)
    plain = LogisticRegression(class_weight={labels[0]: 20})
    ours, plain = pipeline.Classifier(plain).fit(x, y), plain.fit(x, y)
    np.testing.assert_allclose(ours.predict_proba(x), plain.predict_proba(x), atol=1e-6)
    np.testing.assert_allclose(ours.decision_function(x), plain.decision_function(x), atol=1e-6)
    assert ours.predict(x).tolist() == plain.predict(x).tolist()


def test_xgboosts_own_parameters_mean_what_they_do_there():
    random = np.random.default_rng(0)
    x = random.poisson(1, (200, 2)).astype(float)
    y, labels = x[:, 0] + random.random(200) + 5 * (x[:, 0] == 0), random.choice(["churn", "stay"], 200, p=[0.2, 0.8])
    params = {"n_estimators": 5, "missing": 0, "objective": "reg:tweedie", "tweedie_variance_power": 1.2}
    ours = pipeline.Regressor("xgboost", scale=False, set={f"xgboost.{name}": each for name, each in params.items()})
    np.testing.assert_allclose(ours.fit(x, y).predict(x), XGBRegressor(**params).fit(x, y).predict(x), rtol=1e-6)
    params = {"n_estimators": 5, "scale_pos_weight": 9}
    ours = pipeline.Classifier("xgboost", scale=False, **params).fit(x, labels).predict_proba(x)
    np.testing.assert_allclose(
        ours[:, ::-1], XGBClassifier(**params).fit(x, labels == "churn").predict_proba(x), atol=1e-6
    )


def test_predicting_needs_no_weights():
    frame = pd.DataFrame({"w": [1.0, 2, 3, 1, 2, 3], "a": [0.5, 3, 1, 7, 2, 4]})
    fitted = pipeline.Regressor("linear", weight="w").fit(frame, 2 * frame.a)
    np.testing.assert_allclose(fitted.predict(frame[["a"]]), 2 * frame.a)
