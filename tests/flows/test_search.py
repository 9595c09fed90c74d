"""--tune, --ensemble, --interval and --importance, against plain scikit-learn and hand calculations."""

import json
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pipeline
from tests.flows.support import (
    MODULES,
    NETWORKS,
    classification_table,
    command,
    grouped_table,
    predictions_of,
    regression_table,
    run_export,
    splits_of,
)

CV = ("cv", "table.csv", "--target", "y", "--out", "run")
TUNED = ("--model", "ridge", "--tune", "ridge.alpha=0.01..1000:log", "--trials", 10, "--inner-folds", 3)
SPY = """
import json, os, uuid
from sklearn.linear_model import Ridge

class Spy(Ridge):
    def fit(self, x, y):
        self.rows_ = x[:, 0].tolist()
        return super().fit(x, y)

    def predict(self, x):
        with open(os.path.join(FOLDER, f"{uuid.uuid4().hex}.seen"), "w") as file:
            json.dump({"alpha": self.alpha, "train": self.rows_, "test": x[:, 0].tolist()}, file)
        return super().predict(x)

def spy(alpha=1.0):
    return Spy(alpha)
"""


UNLIKE = """
import keras

def net(n_features, stops=False, scales=False):
    own = [keras.layers.Normalization(mean=[50.0] * n_features, variance=[100.0] * n_features)] * scales
    model = keras.Sequential([keras.Input((n_features,)), *own, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model, [keras.callbacks.EarlyStopping()] * stops
"""


def spy_in(folder):
    """A model that writes down the first column of the rows that it is fitted on and asked about."""
    (folder / "spy.py").write_text(f"FOLDER = {str(folder)!r}\n{SPY}")

    def take():
        files = list(folder.glob("*.seen"))
        fits = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return fits

    return take


def ridge(alpha):
    return make_pipeline(StandardScaler(), Ridge(alpha))


def test_each_split_is_refitted_with_its_own_best_trial(cli, table):
    summary = cli(*CV, *TUNED).summary
    trials, x = pd.read_csv("run/trials.csv"), table[list("abc")]
    assert (summary["splits"], len(trials)) == (5, 50)
    assert list(trials)[:5] == ["model", "split", "trial", "score", "ridge.alpha"]
    assert set(trials.state) == {"finished", "dropped"}
    best = trials.loc[trials.groupby("split").score.idxmin(), "ridge.alpha"]
    expected = [
        ridge(alpha).fit(x.iloc[train], table.y[train]).predict(x.iloc[test])
        for alpha, (train, test) in zip(best, splits_of("run", "ridge", len(table)), strict=True)
    ]
    np.testing.assert_allclose(predictions_of("run", "ridge").predicted, np.concatenate(expected))
    assert "What the search chose" in Path("run/report.html").read_text()


def test_a_splits_test_rows_change_nothing_that_it_learns(table):
    sides, spoiled = [(np.arange(90), np.arange(90, 120))], table.copy()
    spoiled.loc[90:, "y"] *= -7
    settings = {"tune": {"ridge.alpha": "0.01..1000:log"}, "trials": 10, "ensemble": 3, "interval": 0.8}
    first, second = (pipeline.cross_validate("ridge", each, "y", cv=sides, **settings) for each in (table, spoiled))
    pd.testing.assert_frame_equal(first.trials, second.trials)
    pd.testing.assert_frame_equal(*(each.predictions.filter(like="predicted") for each in (first, second)))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["group", "time"])
def test_inner_folds_obey_the_outer_rule(cli, tmp_path, rule):
    seen = spy_in(tmp_path)
    frame = regression_table().assign(a=np.arange(120) // 4 + 0.5, unit=np.arange(120) // 4)
    frame.to_csv("table.csv", index=False)
    features = "--feature", "a", "--feature", "b", "--no-scale"
    search = "--model", "spy.py:spy", "--tune", "spy.alpha=[1,2]", "--interval", 0.5, "--inner-folds", 2
    cli(*CV, *features, *search, f"--{rule}", "unit", "--folds", 2)
    fits = [fit for fit in seen() if fit["train"] != fit["test"] and len(fit["test"]) >= 4]
    assert len(fits) >= 2 * (4 + 2 + 1)
    assert not any(set(fit["train"]) & set(fit["test"]) for fit in fits)
    assert all(max(fit["train"]) < min(fit["test"]) for fit in fits) == (rule == "time")


@pytest.mark.slow
def test_workers_and_a_resumption_change_no_trial(cli, table, tmp_path):
    search = "--model", "mlp", "--tune", "mlp.learning_rate=1e-4..1:log", "--tune", "epochs=2..9", "--trials", 20
    flags = "cv", "table.csv", "--target", "y", *search, "--folds", 2, "--ensemble", 2
    cli(*flags, "--out", "run")
    command("-m", "pipeline", *flags, "--out", "alone", "--cpu-workers", 1, "--gpus", "none", cwd=tmp_path)
    expected = Path("alone/trials.csv").read_text()
    assert Path("run/trials.csv").read_text() == expected
    with closing(sqlite3.connect(next(Path("run").glob("*.sqlite")))) as saved, saved:
        assert saved.execute("DELETE FROM fits WHERE key < '8'").rowcount > 20
    cli(*flags, "--out", "run")
    assert Path("run/trials.csv").read_text() == expected


def test_a_trial_that_fails_loses_and_stops_nothing(cli, table):
    ran = cli(*CV, "--model", "ridge", "--tune", "ridge.alpha=[-1,1]", "--folds", 2)
    assert ran.summary["models"]["ridge"]["failed"] == 0
    assert pd.read_csv("run/trials.csv").state.tolist() == ["failed", "finished"] * 2
    assert "2 of 4 trials failed" in ran.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--tune", "ridge.alpha=5..1"), "lower end first"),
        (("--tune", "ridge.alpha=0..1:log"), "above zero"),
        (("--tune", "ridge.alpah=1..5"), "alpha"),
        (("--tune", "rigde.alpha=1..5"), "Did you mean 'ridge'"),
        (("--tune", "epochs=1..5"), "for networks"),
        (("--tune", "auto", "--trials", 10000, "--inner-folds", 100, "--splits", 1000), "over the limit"),
        (("--trials", 5), "needs --tune"),
        (("--interval", 0.999), "999 rows"),
    ],
)
def test_bad_searches_are_refused_before_any_fit(cli, table, flags, words):
    ran = cli(*CV, "--model", "ridge", *flags, code=2)
    assert words in ran.err
    assert "ridge: " not in ran.err.replace("ridge: preprocess", "").replace("Error: ridge: ", "")


def test_an_interval_is_the_conformal_quantile_on_the_scale_of_training():
    """With a fold for each row, the baseline's held-out errors can be written down."""
    y = np.random.default_rng(0).lognormal(size=30)
    x, sides = np.random.default_rng(1).normal(size=(30, 1)), [(np.arange(24), np.arange(24, 30))]
    settings = {"interval": 0.8, "inner_folds": 24, "log_target": True, "set": {"ridge.alpha": 1e15}}
    found = pipeline.cross_validate("ridge", x, y, cv=sides, **settings)
    logs = np.log1p(y[:24])
    radius = np.sort(np.abs(logs - (logs.sum() - logs) / 23))[20 - 1]  # 80% of 24 + 1
    low, high = np.expm1(logs.mean() + np.array([-radius, radius]))
    np.testing.assert_allclose(found.predictions[["predicted_low", "predicted_high"]], [[low, high]] * 6)
    assert found.scores.coverage.item() == pytest.approx(np.mean((low <= y[24:]) & (y[24:] <= high)))
    assert found.scores.width.item() == pytest.approx(high - low)


def test_importance_agrees_with_scikit_learns_and_is_by_input_column(cli):
    frame = regression_table(1500)
    frame = frame.assign(town=np.resize(["p", "q", "r"], len(frame)), y=frame.y + np.resize([0, 2, 4], len(frame)))
    frame.to_csv("table.csv", index=False)
    cli(*CV, "--model", "ridge", "--importance", "--folds", 3)
    found = pd.read_csv("run/importance.csv").set_index("column")
    assert list(found.index) == ["a", "town", "b", "c"]
    assert (found.low[:3] > 0).all()
    x, theirs = pd.get_dummies(frame.drop(columns="y"), dtype=float), []
    for train, test in splits_of("run", "ridge", len(frame)):
        model = ridge(1).fit(x.iloc[train], frame.y[train])
        scoring = {"scoring": "neg_root_mean_squared_error", "random_state": 0}
        theirs.append(permutation_importance(model, x.iloc[test], frame.y[test], **scoring).importances_mean[:3])
    np.testing.assert_allclose(found["mean"][list("abc")], np.mean(theirs, axis=0), rtol=0.06, atol=0.01)


@pytest.mark.slow
def test_a_stored_ensemble_is_the_mean_of_its_members_everywhere(cli):
    frame = grouped_table({"north": 60, "south": 50})
    frame.to_csv("table.csv", index=False)
    training = "train", "table.csv", "--target", "y", "--by", "shop", "--store", "store"
    summary = cli(*training, *TUNED, "--ensemble", 3, "--interval", 0.9).summary
    [search] = summary["models"]["ridge"]["searches"]
    expected = [
        np.mean([ridge(each["ridge.alpha"]).fit(x, y).predict(x) for each in search["members"]], axis=0)
        for x, y in ((part[list("abc")], part.y) for _, part in frame.groupby("shop"))
    ]
    cli("predict", "table.csv", "--store", "store", "--out", "out.csv")
    cli("models", "export", "--store", "store", "--out", "exported")
    served = pd.read_csv("out.csv").filter(like="predicted")
    np.testing.assert_allclose(served.predicted, np.concatenate(expected))
    assert 0.85 < frame.y.between(served.predicted_low, served.predicted_high).mean() < 1
    np.testing.assert_allclose(runpy.run_path("exported/predict.py")["predict"](frame), served)
    assert len(pd.read_csv(next(Path("store").rglob("trials.csv")))) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tune"),
    [
        ("mlp", "mlp.hidden=[[4],[5,3]]"),
        ("autoencoder+logistic", "autoencoder.encoding=[2,3]"),
        ("svm", "svm.C=[1,3]"),
        (f"{NETWORKS}:tunable", "tunable.units=[3,5]"),
        (f"{MODULES}:classifier", "classifier.width=[3,5]"),
    ],
    ids=["mlp", "chain", "svm", "keras", "pytorch"],
)
def test_every_kind_is_tuned_stored_and_exported_as_an_ensemble(cli, tmp_path, model, tune):
    frame = classification_table()
    frame.to_csv("table.csv", index=False)
    search = "--model", model, "--tune", tune, "--ensemble", 4, "--inner-folds", 2, "--epochs", 30
    summary = cli("train", "table.csv", "--target", "kind", "--store", "store", *search).summary
    assert summary["models"][model]["failed"] == 0
    cli("predict", "table.csv", "--store", "store", "--out", "out.csv", "--trust-code")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    run_export("table.csv", "script.csv")
    served, exported = pd.read_csv("out.csv"), pd.read_csv("script.csv")
    assert (served.predicted == frame.kind).mean() > 0.6
    assert served.predicted.tolist() == exported.predicted.tolist()
    np.testing.assert_allclose(served.filter(like="proba"), exported.filter(like="proba"), atol=1e-5)


@pytest.mark.slow
def test_members_differ_by_seed_and_the_first_is_the_single_fit(table):
    def predicted(**settings):
        found = pipeline.cross_validate("mlp", table, "y", splits=1, epochs=3, **settings)
        return found.predictions.predicted

    single, pair, many = predicted(), predicted(ensemble=2), predicted(ensemble=40)
    assert 0 < np.std(pair - many) < np.std(single - many)


@pytest.mark.slow
def test_retrain_keeps_the_search_until_it_changes_and_never_judges_on_its_rows(cli, tmp_path):
    seen = spy_in(tmp_path)

    def retrain(rows, space):
        regression_table(400).head(rows).to_csv("table.csv", index=False)
        search = "--model", "spy.py:spy", "--tune", f"spy.alpha={space}", "--inner-folds", 2, "--no-scale"
        summary = cli("retrain", "table.csv", "--target", "y", "--store", "store", *search).summary
        assert summary["status"] == "promoted", summary["reason"]
        # The serving model is watched on all the new rows, which judges the table and no candidate.
        new = set(regression_table(400).a[rows - summary["live"]["rows"] : rows])
        fits = [fit for fit in seen() if set(fit["test"]) != new]
        searched = {row for fit in fits if fit["alpha"] > 100 for row in fit["train"] + fit["test"]}
        asked = {row for fit in fits if len(fit["test"]) > 8 and len(fit["train"]) > rows / 2 for row in fit["test"]}
        return searched if len(searched) > rows / 3 else set(), asked

    first, judges = retrain(200, "[1,1000]")
    assert first
    assert judges
    assert not first & judges
    for rows in (202, 320):
        searched, judges = retrain(rows, "[1,1000]")
        assert judges
        assert not searched
        assert not first & judges
    searched, judges = retrain(400, "[1,2000]")
    assert searched
    assert not searched & judges


def test_importance_takes_x_as_it_is_for_an_estimator():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["used", "idle"])
    found = pipeline.cross_validate(Ridge(1e-9), x, x.used.to_numpy(), cv=2, importance=True).importance
    assert found.set_index("column")["mean"].to_dict() == pytest.approx({"used": 2**0.5, "idle": 0}, abs=0.2)


@pytest.mark.slow
def test_inner_folds_keep_the_gap_of_a_callers_splitter(tmp_path):
    take, x = spy_in(tmp_path), np.column_stack([np.arange(90.0), np.sin(np.arange(90))])
    settings = {"cv": TimeSeriesSplit(2, gap=4), "tune": {"spy.alpha": [1, 2]}, "inner_folds": 2}
    pipeline.cross_validate(f"{tmp_path / 'spy.py'}:spy", x, x[:, 1], **settings)
    assert {min(fit["test"]) - max(fit["train"]) - 1 for fit in take()} == {4}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lasso", "elasticnet", "svm"])
def test_auto_suits_any_unit_of_the_target_and_a_wide_table(model):
    random = np.random.default_rng(0)
    hidden = random.normal(size=(120, 2))
    x = hidden @ random.normal(size=(2, 1000 if model == "svm" else 5))
    for unit in (1e-5, 1e5):
        found = pipeline.cross_validate(model, x, unit * hidden[:, 0], cv=2, tune="auto", trials=16)
        assert found.scores.r2.min() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("stops", "--validation-size"), ("scales", "--no-scale")])
def test_trials_that_need_other_preparation_are_refused(cli, table, name, words):
    Path("mine.py").write_text(UNLIKE)
    search = *CV, "--model", "mine.py:net", "--tune", f"net.{name}=[false, true]", "--epochs", 1, "--folds", 2
    assert words in cli(*search, code=2).err
    cli(*search, "--inner-folds", 2, "--no-scale", "--validation-size", 0.2)


@pytest.mark.slow
def test_few_groups_and_an_ensemble_of_equal_classifiers_get_warnings(cli):
    regression_table(100).assign(site=np.arange(100) % 6).to_csv("table.csv", index=False)
    assert (
        "only 4 values of --group"
        in cli(*CV, "--model", "ridge", "--group", "site", "--folds", 3, "--interval", 0.9).err
    )
    classification_table(100).to_csv("kinds.csv", index=False)
    ran = cli("cv", "kinds.csv", "--target", "kind", "--model", "logistic", "--folds", 2, "--ensemble", 2)
    assert "same under every seed" in ran.err


@pytest.mark.parametrize(
    ("tune", "remedy"),
    [
        ({"ridge__alpha": [1, 2]}, "Pipeline.step__alpha"),
        ({"Pipeline.alpha": [1, 2]}, "Did you mean 'Pipeline.ridge__alpha'"),
        ({"Pipeline.ridge__alpha": (0.01, 100)}, "Write '0.01..100' for a range"),
    ],
)
def test_a_mistaken_space_for_a_pipeline_gets_its_remedy(table, tune, remedy):
    with pytest.raises(pipeline.InputError, match=remedy):
        pipeline.cross_validate(make_pipeline(StandardScaler(), Ridge()), table, "y", tune=tune)
