"""Row weights, a column as a rival, scorers and XGBoost through the commands, against the plain libraries."""

import runpy
from pathlib import Path

import dask.dataframe
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import pipeline
from tests.flows.support import (
    classification_table,
    grouped_table,
    predictions_of,
    regression_table,
    scores_of,
    splits_of,
)

CV = ("cv", "table.csv", "--target", "y", "--folds", 3, "--out", "run")
SCORER = """
from sklearn.metrics import make_scorer, mean_pinball_loss
pinball = make_scorer(mean_pinball_loss, greater_is_better=False, alpha=0.9)
"""


@pytest.fixture
def weighted(tmp_path):
    frame = regression_table()
    frame = frame.assign(w=np.resize([0, 0.5, 1, 6], len(frame)), last=frame.y + np.resize([9, 1, -1, 2], len(frame)))
    frame.to_csv(tmp_path / "table.csv", index=False)
    return frame


def test_weights_reach_the_fit_the_baseline_the_rival_and_the_scorer(cli, weighted):
    Path("scorers.py").write_text(SCORER)
    models = ("--model", "ridge", "--set", "ridge.alpha=30", "--model", "column:last", "--drop", "last")
    summary = cli(*CV, *models, "--weight", "w", "--metric", "scorers.py:pinball").summary
    assert (summary["metric"], summary["higher_is_better"], summary["best"]) == ("pinball", False, "column:last")
    x, y, w = weighted[list("abc")].to_numpy(), weighted.y.to_numpy(), weighted.w.to_numpy()
    for split, (train, test) in enumerate(splits_of("run", "ridge", len(y))):
        scaled = StandardScaler().fit(x[train]).transform(x)
        expected = {
            "ridge": Ridge(30).fit(scaled[train], y[train], w[train]).predict(scaled[test]),
            "baseline": np.full(len(test), np.quantile(y[train], 0.9, weights=w[train], method="inverted_cdf")),
            "column:last": weighted["last"][test],
        }
        for model, predicted in expected.items():
            scores = scores_of("run", model).iloc[split]
            assert scores.rmse == pytest.approx(sk.root_mean_squared_error(y[test], predicted, sample_weight=w[test]))
            assert scores.pinball == pytest.approx(
                sk.mean_pinball_loss(y[test], predicted, sample_weight=w[test], alpha=0.9)
            )


def test_a_network_learns_the_weighted_mean_and_stops_on_the_weighted_loss():
    y, weights = np.resize([0.0, 1.0], 200), np.resize([1.0, 9.0], 200)
    settings = {"folds": 2, "patience": 10, "task": "regression", "set": {"mlp.learning_rate": 0.01}}
    x = np.random.default_rng(0).normal(size=(200, 1))
    result = pipeline.cross_validate("mlp", x, y, weight=weights, **settings)
    assert result.predictions.predicted.mean() == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("cell", "model", "words"),
    [(-1, "ridge", "negative in 1 row"), (np.nan, "ridge", "missing or infinite"), (1, "knn", "weigh")],
)
def test_bad_weights_and_a_model_that_takes_none_are_refused(cli, weighted, cell, model, words):
    weighted.loc[4, "w"] = cell
    weighted.to_csv("table.csv", index=False)
    assert words in cli(*CV, "--model", model, "--weight", "w", code=2).err


def test_retrain_sees_new_weights_and_judges_by_them(cli):
    def retrain(frame):
        frame.to_csv("table.csv", index=False)
        return cli("retrain", "table.csv", "--target", "y", "--model", "ridge", "--weight", "w", "--store", "s").summary

    def slope():
        return np.diff(pipeline.load("s").predict(pd.DataFrame({"a": [0, 1], "b": 50, "c": -5})).predicted).item()

    first = regression_table().assign(w=1.0)
    assert [retrain(frame)["status"] for frame in (first, first, first.assign(w=[1, 2] * 60))] == [
        "promoted",
        "unchanged",
        "promoted",
    ]
    # Most new rows follow the old law, and those that count follow another.
    light, heavy = regression_table(300, 1).assign(w=1e-3), regression_table(100, 2, slope=4).assign(w=50.0)
    summary = retrain(pd.concat([first, light, heavy]))
    assert summary["status"] == "promoted"
    assert summary["held_out"]["score"] < 0.7 < 0.9 < summary["current_score"]
    assert slope() == pytest.approx(4, abs=0.2)


def test_a_column_stays_a_feature_of_the_others_and_may_hold_classes(cli):
    frame = classification_table()
    frame.assign(y=frame.kind, kind=np.where(frame.index % 5, frame.kind, "ant")).to_csv("table.csv", index=False)
    summary = cli(*CV, "--model", "old=column:kind", "--model", "logistic").summary
    assert summary["models"]["old"]["metrics"]["accuracy"]["mean"] == pytest.approx(1 - 0.2 * 2 / 3)
    assert summary["columns"]["kind"].startswith("categor")
    assert "Did you mean 'kind'" in cli(*CV, "--model", "column:kinde", code=2).err


def test_xgboost_equals_the_library_on_weighted_classes(cli):
    frame = classification_table().dropna().drop(columns="site").reset_index(drop=True)
    frame.assign(w=frame.index % 3 + frame.index % 2).rename(columns={"kind": "y"}).to_csv("table.csv", index=False)
    cli(*CV, "--model", "xgboost", "--set", "xgboost.n_estimators=5", "--weight", "w", "--no-scale")
    x, y, w = frame[["a", "b"]].to_numpy(), frame.kind.factorize(sort=True)[0], pd.read_csv("table.csv").w.to_numpy()
    found = predictions_of("run", "xgboost").filter(like="proba_")
    plain = [
        XGBClassifier(n_estimators=5).fit(x[train], y[train], sample_weight=w[train]).predict_proba(x[test])
        for train, test in splits_of("run", "xgboost", len(y))
    ]
    np.testing.assert_allclose(found, np.vstack(plain), atol=1e-6)


@pytest.mark.slow
def test_xgboost_by_group_is_stored_and_exported_without_trust(cli):
    frame = grouped_table({"north": 40, "south": 30})
    frame.to_csv("table.csv", index=False)
    cli("train", "table.csv", "--target", "y", "--by", "shop", "--model", "xgboost", "--no-scale", "--store", "store")
    cli("predict", "table.csv", "--store", "store", "--out", "out.csv")
    cli("models", "export", "--store", "store", "--out", "exported")
    plain = [
        XGBRegressor().fit(part[list("abc")], part.y).predict(part[list("abc")]) for _, part in frame.groupby("shop")
    ]
    for found in (pd.read_csv("out.csv"), runpy.run_path("exported/predict.py")["predict"](frame)):
        np.testing.assert_allclose(found.predicted, np.concatenate(plain), rtol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [lambda frame: polars.from_pandas(frame).lazy(), pa.table, lambda frame: dask.dataframe.from_pandas(frame, 3)],
    ids=["polars", "arrow", "dask"],
)
def test_other_libraries_frames_keep_names_types_and_guards(weighted, convert):
    frame = weighted.assign(id=range(len(weighted)), town=pd.Categorical(np.resize(["10", "9", "x"], len(weighted))))
    expected, found = (
        pipeline.cross_validate("ridge", each, "y", weight="w", drop="last", folds=2)
        for each in (frame, convert(frame))
    )
    assert found.summary["columns"]["id"] == "left out: row counter"
    assert found.summary["columns"] == expected.summary["columns"]
    assert found.scores.rmse.tolist() == expected.scores.rmse.tolist()


@pytest.mark.parametrize(
    "scorer", [sk.make_scorer(sk.hinge_loss, response_method="decision_function"), sk.get_scorer("neg_log_loss")]
)
def test_a_scorer_gets_the_method_that_it_asks_for(scorer):
    frame = regression_table()
    x, y, sides = frame[["a", "c"]], frame.y > frame.y.median(), [(np.arange(80), np.arange(80, 120))]
    found = pipeline.cross_validate(LogisticRegression(), x, pa.array(y), cv=sides, metric=scorer)
    expected = scorer(LogisticRegression().fit(x[:80], y[:80]), x[80:], y[80:])
    assert found.scores[found.summary["metric"]].item() == pytest.approx(abs(expected))
