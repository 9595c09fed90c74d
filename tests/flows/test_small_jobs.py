"""Which jobs stay in the caller's process, and that they give what workers do."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR

import pipeline
from pipeline.cluster.inline import open_inline
from tests.flows.support import grouped_table, regression_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = regression_table()


class Started(Exception):
    pass


class OwnRidge(Ridge):
    pass


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*_):
        raise Started

    monkeypatch.setattr("pipeline.execution.session.open_cluster", refuse)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("ridge", {"fit_timeout": 9}),
        ("ridge", {"dashboard": "0"}),
        ("ridge", {"cpu_workers": 1}),
        ("ridge", {"gpus": "all"}),
        ("ridge", {"metric": lambda actual, predicted: 0.0}),
        ("forest", {"set": {"forest.n_estimators": 5000}}),
        ("forest", {"set": {"forest.verbose": 1}}),
        ("mlp", {"engine": "compiled"}),
        ("mlp", {"set": {"mlp.activation": "celu"}}),
        ("mlp", {"set": {"mlp.hidden": [2000, 2000]}, "epochs": 1}),
        (lambda: Ridge(), {}),
        (OwnRidge(), {}),
        (make_pipeline(FunctionTransformer(lambda x: x), Ridge()), {}),
        (make_pipeline(StandardScaler(), SVR(kernel="poly")), {}),
        (RandomForestRegressor(5, n_jobs=2), {}),
    ],
)
def test_anything_unknown_or_long_goes_to_the_workers(no_workers, model, settings):
    with pytest.raises(Started):
        pipeline.cross_validate(model, TABLE, "y", folds=2, **settings)


def test_a_job_that_its_table_shows_to_be_large_moves_to_the_workers(monkeypatch):
    frame, opened = grouped_table({f"shop{number}": 12 for number in range(12)}), []
    monkeypatch.setattr("pipeline.execution.session.open_cluster", lambda *_: opened.append(1) or open_inline())
    monkeypatch.setattr("pipeline.execution.small_jobs.CLUSTER_START_SECONDS", 0.03)
    pipeline.cross_validate("ridge", frame, "y", drop="shop", folds=2)
    assert not opened
    assert len(pipeline.cross_validate("ridge", frame, "y", by="shop", folds=2).predictions) == len(frame)
    assert opened == [1]


def test_every_command_stays_for_a_small_table(no_workers, cli, table):
    cli("train", "table.csv", "--target", "y", "--model", "mlp", "--epochs", 2, "--store", "s")
    regression_table(150).to_csv("table.csv", index=False)
    cli("retrain", "table.csv", "--store", "s")
    assert cli("predict", "table.csv", "--store", "s", "--out", "p.csv").summary["rows"] == 150
    assert "Workers: none" in cli("cv", "table.csv", "--target", "y", "--model", "ridge").err
    with pytest.raises(Started):
        cli("cv")


def test_the_callers_choices_of_what_is_an_error_fail_no_fit(no_workers):
    with warnings.catch_warnings(action="error", category=RuntimeWarning), np.errstate(under="raise"):
        result = pipeline.cross_validate("logistic", TABLE.assign(y=TABLE.a > 0), "y", folds=2, set={"logistic.C": 1e9})
    assert result.summary["models"]["logistic"]["failed"] == 0


@pytest.mark.processes
def test_scores_are_those_of_workers_to_the_bit(cluster):
    models = {"mlp": "mlp", "ridge": "ridge", "own": make_pipeline(StandardScaler(), RandomForestRegressor(5))}
    here, there = (
        pipeline.cross_validate(models, TABLE, "y", folds=3, epochs=5, set={"mlp.dropout": 0.1}, client=client)
        for client in (None, cluster)
    )
    assert {each["worker"] for each in here.summary["stages"]} == {"external"}
    pd.testing.assert_frame_equal(here.predictions, there.predictions, check_exact=True)
