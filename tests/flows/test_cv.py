import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import compose, decomposition, impute, linear_model, metrics, preprocessing
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from tests.flows.support import (
    ESTIMATORS,
    NETWORKS,
    classification_table,
    command,
    grouped_table,
    predictions_of,
    scores_of,
    splits_of,
)

CV = ("cv", "table.csv", "--target", "y")
TINY = ("--model", f"net={NETWORKS}:tiny", "--epochs", 5, "--scale-target")


def plain_mse(table, splits, *steps):
    model = make_pipeline(preprocessing.StandardScaler(), *steps)
    return -cross_val_score(model, table.drop(columns="y"), table.y, cv=splits, scoring="neg_mean_squared_error")


def test_ridge_gives_plain_scikit_learns_scores_and_a_hand_calculated_interval(cli, table):
    summary = cli(*CV, "--model", "ridge", "--set", "ridge.alpha=3", "--splits", 30).summary
    expected = plain_mse(table, splits_of(summary["run"], "ridge", 120), linear_model.Ridge(3))
    np.testing.assert_allclose(scores_of(summary["run"], "ridge").mse, expected, rtol=1e-9)
    half = stats.t.ppf(0.975, 29) * expected.std(ddof=1) * np.sqrt(1 / 30 + 24 / 96)
    found = summary["models"]["ridge"]["metrics"]["mse"]
    assert (found["low"], found["high"]) == pytest.approx((expected.mean() - half, expected.mean() + half))
    assert json.loads(Path(summary["run"], "summary.json").read_text()) == summary
    assert "<svg" in Path(summary["run"], "report.html").read_text()


def test_logistic_on_gaps_and_categories_gives_plain_scikit_learns_scores(cli):
    frame = classification_table()
    frame.to_parquet("table.parquet")
    run = cli("cv", "table.parquet", "--target", "kind", "--model", "logistic", "--folds", 3, "--repeats", 2).summary
    numbers = make_pipeline(impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler())
    columns = compose.make_column_transformer((numbers, ["a", "b"]), (preprocessing.OneHotEncoder(), ["site"]))
    model, splits = make_pipeline(columns, linear_model.LogisticRegression()), splits_of(run["run"], "logistic", 150)
    expected = -cross_val_score(model, frame, frame.kind, cv=splits, scoring="neg_log_loss")
    np.testing.assert_allclose(scores_of(run["run"], "logistic").log_loss, expected, rtol=1e-6)


def test_a_transformer_is_fitted_inside_each_split(cli, table):
    run = cli(*CV, "--model", f"m={ESTIMATORS}:components+linear", "--splits", 3).summary["run"]
    expected = plain_mse(table, splits_of(run, "m", 120), decomposition.PCA(2), linear_model.LinearRegression())
    np.testing.assert_allclose(scores_of(run, "m").mse, expected, rtol=1e-9)


def test_a_log_target_is_scored_in_its_own_units(cli, table):
    run = cli(*CV, "--model", "linear", "--log-target", "--scale-target", "--splits", 3).summary["run"]
    logged = compose.TransformedTargetRegressor(linear_model.LinearRegression(), func=np.log1p, inverse_func=np.expm1)
    np.testing.assert_allclose(scores_of(run, "linear").mse, plain_mse(table, splits_of(run, "linear", 120), logged))


def test_every_built_in_learns_several_targets(cli, table):
    table.assign(z=table.a - table.c).to_csv("table.csv", index=False)
    models = ["linear", "ridge", "lasso", "elasticnet", "forest", "boosting", "svm", "knn", "mlp"]
    flags = [part for model in models for part in ("--model", model)]
    summary = cli(*CV, "--target", "z", *flags, "--splits", 2, "--set", "forest.n_estimators=10").summary
    for model in models:
        found = summary["models"][model]["metrics"]
        assert min(found["r2:y"]["mean"], found["r2:z"]["mean"]) > 0.3, model


def test_every_built_in_classifies_and_chains_pass_on_encodings(cli):
    classification_table().to_csv("table.csv", index=False)
    models = ["mlp", "forest", "boosting", "svm", "knn", "autoencoder+logistic", "mlp+knn"]
    flags = [part for model in models for part in ("--model", model)]
    summary = cli(
        "cv", "table.csv", "--target", "kind", *flags, "--splits", 2, "--set", "forest.n_estimators=10"
    ).summary
    assert all(summary["models"][model]["metrics"]["accuracy"]["mean"] > 0.7 for model in models)
    stages = {(each["stage"], each["tag"], each["library"], each["device"]) for each in summary["stages"]}
    assert {("autoencoder", "TRAIN", "native", "cpu"), ("logistic", "ESTIMATE", "scikit-learn", "cpu")} < stages
    assert ("preprocess", "PREP", "numpy", "cpu") in stages


@pytest.mark.slow
def test_the_three_engines_give_the_same_scores(cli, table):
    runs = {name: cli(*CV, *TINY, "--splits", 3, "--engine", name).summary for name in ("keras", "compiled", "stacked")}
    for name, summary in runs.items():
        assert summary["models"]["net"]["engine"] == name
        np.testing.assert_allclose(
            scores_of(summary["run"], "net").mse, scores_of(runs["keras"]["run"], "net").mse, 1e-4
        )


@pytest.mark.slow
def test_groups_in_stacks_are_built_and_applied_in_parts_and_score_as_they_do_alone(cli, table):
    table.assign(shop=np.repeat([0, 1, 2], [25, 70, 25])).to_csv("table.csv", index=False)
    flags = ("cv", "table.csv", "--target", "y", "--by", "shop", "--model", "m=mlp+ridge", "--epochs", 3, "--splits", 4)
    stacked, alone = (cli(*flags, "--engine", engine).summary for engine in ("stacked", "native"))
    assert {each["stage"] for each in stacked["stages"]} > {"build mlp", "mlp", "apply mlp", "ridge"}
    found, expected = (predictions_of(each["run"], "m").sort_values(["split", "row"]) for each in (stacked, alone))
    np.testing.assert_allclose(found.predicted, expected.predicted, rtol=1e-4)


def test_nothing_about_the_test_rows_reaches_training(cli, table):
    pd.DataFrame({"split": 0, "row": range(20)}).to_csv("splits.csv", index=False)
    flags = (*CV, *TINY, "--epochs", 60, "--patience", 2, "--splits-file", "splits.csv")
    clean = cli(*flags).summary["run"]
    table.loc[0, "a"], table.loc[:19, "y"] = 1e9, table.y[:20].to_numpy()[::-1] * 100
    table.to_csv("table.csv", index=False)
    spoiled = cli(*flags).summary["run"]
    assert predictions_of(clean, "net").predicted[1:].tolist() == predictions_of(spoiled, "net").predicted[1:].tolist()
    curves = [pd.read_parquet(Path(run, "curves.parquet")).loss[0].tolist() for run in (clean, spoiled)]
    assert curves[0] == curves[1]
    assert len(curves[0]) < 60


def test_a_users_network_sees_the_target_unchanged(cli, table):
    flags = (*CV, "--model", f"net={NETWORKS}:constant", "--epochs", 1, "--splits", 2)
    summary = cli(*flags).summary
    predictions = predictions_of(summary["run"], "net")
    assert set(predictions.predicted) == {0.25}
    by_hand = ((table.y[predictions.row].to_numpy() - 0.25) ** 2).reshape(2, -1).mean(axis=1)
    np.testing.assert_allclose(scores_of(summary["run"], "net").mse, by_hand)
    assert any("--scale-target" in warning for warning in summary["warnings"])

    run = cli(*flags, "--scale-target").summary["run"]
    trained_on = table.y[splits_of(run, "net", 120)[0][0]]
    assert predictions_of(run, "net").predicted[0] == pytest.approx(trained_on.mean() + 0.25 * trained_on.std(ddof=0))


def test_probabilities_stay_aligned_when_a_middle_class_is_absent_from_training(cli):
    frame = classification_table().query("kind != 'bee' or index == 1").reset_index(drop=True)
    frame.to_csv("table.csv", index=False)
    summary = cli("cv", "table.csv", "--target", "kind", "--model", "logistic", "--folds", 4).summary
    predictions = predictions_of(summary["run"], "logistic")
    without_bees = predictions[predictions.split == predictions.query("actual == 'bee'").split.item()]
    assert (without_bees.proba_bee == 0).all()
    assert without_bees.query("actual == 'cat'").proba_cat.mean() > 0.8
    assert any("bee" in warning for warning in summary["warnings"])


def test_balanced_class_weights_are_scikit_learns_and_the_verdict_shows_recall(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=600), "fraud": np.arange(600) % 20 == 0})
    frame.assign(x=frame.x + frame.fraud).to_csv("table.csv", index=False)
    flags = (
        "cv",
        "table.csv",
        "--target",
        "fraud",
        "--model",
        "logistic",
        "--model",
        "mlp",
        "--folds",
        3,
        "--epochs",
        9,
    )
    plain, weighted = cli(*flags).summary, cli(*flags, "--class-weight", "balanced").summary
    assert "recall" in plain["verdict"]
    model = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression(class_weight="balanced"))
    x, splits = pd.read_csv("table.csv")[["x"]], splits_of(weighted["run"], "logistic", 600)
    expected = cross_val_score(model, x, frame.fraud, cv=splits, scoring=metrics.make_scorer(metrics.recall_score))
    np.testing.assert_allclose(scores_of(weighted["run"], "logistic").recall, expected)
    recalls = [summary["models"]["mlp"]["metrics"]["recall"]["mean"] for summary in (plain, weighted)]
    assert recalls[0] < 0.2 < 0.5 < recalls[1]


def test_a_failed_fit_is_recorded_and_the_rest_are_kept(cli, table):
    table.loc[0, "y"] = 999
    table.to_csv("table.csv", index=False)
    done = cli(*CV, "--model", f"m={ESTIMATORS}:troubled", "--folds", 4, code=1)
    scores = scores_of(done.summary["run"], "m")
    assert (done.summary["models"]["m"]["failed"], scores.mse.notna().sum()) == (3, 1)
    assert scores.error.dropna().str.contains(r"ArithmeticError: too large \(user_estimators.py, line \d+\)").all()


def test_a_diverging_network_fails_by_name_beside_a_sound_one(cli, table):
    summary = cli(*CV, *TINY, "--grid", "tiny.rate=[0.01,1e30]", "--splits", 2, code=1).summary
    assert [model["failed"] for model in summary["models"].values()] == [0, 2, 0]
    assert "finite" in summary["models"]["net[rate=1e+30]"]["errors"][0]["message"]


def test_a_grid_is_compared_on_identical_splits(cli, table):
    done = cli(*CV, "--model", "ridge", "--grid", "ridge.alpha=[1,1.001,500]", "--splits", 10, "--out", "run")
    first, last = (scores_of("run", f"ridge[alpha={alpha}]").rmse for alpha in (1, 500))
    [pair] = [
        each for each in done.summary["comparisons"] if (each["a"], each["b"]) == ("ridge[alpha=1]", "ridge[alpha=500]")
    ]
    assert pair["difference"] == pytest.approx((first - last).mean())
    assert "optimistic" in done.summary["verdict"]


def test_each_group_scores_as_it_does_alone_and_small_ones_are_listed(cli):
    frame = grouped_table({"../x": 60, "=1+1": 75, "<b>": 2, "A": 50, "a": 50})
    frame.loc[frame.shop == "a", "y"] = np.nan
    frame.to_csv("table.csv", index=False)
    frame[frame.shop == "=1+1"].to_csv("alone.csv", index=False)
    flags = ("--target", "y", "--by", "shop", *TINY, "--epochs", 30, "--patience", 2, "--splits", 2)
    together, alone = cli("cv", "table.csv", *flags).summary, cli("cv", "alone.csv", *flags).summary
    assert set(together["skipped_groups"]) == {"<b>", "a"}
    assert together["groups"]["=1+1"] == alone["groups"]["=1+1"]
    assert set(scores_of(together["run"], "net").by) == {"../x", "'=1+1", "A"}
    assert "<b>" not in Path(together["run"], "report.html").read_text().partition("Skipped")[2][:300]


def test_only_what_changed_is_fitted_again(cli, table):
    Path("model.py").write_text(
        "from sklearn.linear_model import Ridge\nfrom knobs import ALPHA\ndef m(): return Ridge(ALPHA)"
    )
    Path("knobs.py").write_text("ALPHA = 1")

    def reused(*flags):
        summary = cli(*CV, "--model", "m=model.py:m", "--out", "run", *flags).summary
        return {name: model["reused"] for name, model in summary["models"].items() if name != "baseline"}

    assert reused("--splits", 3) == {"m": 0}
    assert reused("--splits", 5, "--model", "knn") == {"m": 3, "knn": 0}
    assert reused("--splits", 5, "--no-scale") == {"m": 0}
    assert reused("--splits", 5, "--seed", 1) == {"m": 0}
    assert reused("--splits", 5, "--fresh") == {"m": 0}
    Path("knobs.py").write_text("ALPHA = 9")
    assert reused("--splits", 5) == {"m": 0}
    expected = plain_mse(table, splits_of("run", "m", 120), linear_model.Ridge(9))
    np.testing.assert_allclose(scores_of("run", "m").mse, expected)  # not served from a warm worker's cache
    table.assign(y=table.y + 1).to_csv("table.csv", index=False)
    assert reused("--splits", 5) == {"m": 0}


def test_a_flow_file_finds_its_paths_and_yields_to_flags(cli, cluster, table):
    Path("flow").mkdir()
    Path("flow/model.py").write_text("from sklearn.linear_model import Ridge\ndef m(alpha): return Ridge(alpha)")
    Path("flow/f.toml").write_text(
        'data = "../table.csv"\ntarget = "y"\nmodel = "model.py:m"\nfolds = 9\nscale = false\n[set]\nm.alpha = 7'
    )
    done = cli("cv", "flow/f.toml", "--splits", 2, "--scale", "--out", "run", as_json=False)
    expected = plain_mse(table, splits_of("run", "model.py:m", 120), linear_model.Ridge(7))
    np.testing.assert_allclose(scores_of("run", "model.py:m").mse, expected)
    assert f"{expected.mean():#.4g}" in done.out
    assert all(words in done.err for words in ("number: a, b and c", "cpu-0", "m (ESTIMATE, CPU)", "2 of 2 fits"))


@pytest.mark.processes
def test_one_worker_gives_the_scores_of_two_and_the_driver_imports_no_backend(cli, table, tmp_path):
    flags = (*CV[1:], *TINY, "--model", f"forest={ESTIMATORS}:unseeded_forest", "--splits", 6)
    script = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: open('imported', 'w').write(' '.join(sys.modules)))\n"
        "runpy.run_module('pipeline.flows.cv', run_name='__main__')"
    )
    alone = command("-c", script, *flags, "--cpu-workers", 1, "--gpus", "none", "--json", cwd=tmp_path)
    imported = set(Path("imported").read_text().split())
    assert "pandas" in imported
    assert not imported & {"tensorflow", "keras", "jax", "cuml", "dask_cuda", "sklearn"}
    assert not any(noise in alone.stderr for noise in ("absl", "distributed.", "cuInit", "WARNING"))
    shared = cli("cv", *flags).summary
    for model in ("net", "forest"):
        assert scores_of(alone.summary["run"], model).mse.tolist() == scores_of(shared["run"], model).mse.tolist()


@pytest.mark.slow
def test_what_dask_draws_from_random_meanwhile_changes_no_fit(cli, cluster, table):
    def start_drawing(dask_worker):
        import random

        from tornado.ioloop import PeriodicCallback

        dask_worker.periodic_callbacks["draw"] = callback = PeriodicCallback(random.random, 1)
        callback.start()

    Path("drawn.py").write_text(
        "import random, time\nfrom sklearn.linear_model import Ridge\n"
        "def m():\n    time.sleep(0.02)\n    return Ridge(random.uniform(1, 99))"
    )
    flags = (*CV, *TINY, "--model", "m=drawn.py:m", "--splits", 6)
    quiet = cli(*flags).summary["run"]
    cluster.client.run(start_drawing)
    try:
        noisy = cli(*flags).summary["run"]
    finally:
        cluster.client.run(lambda dask_worker: dask_worker.periodic_callbacks.pop("draw").stop())
    assert Path(noisy, "scores.csv").read_text() == Path(quiet, "scores.csv").read_text()


def test_the_command_imports_no_numpy_before_it_can_start_workers():
    code = "import sys, pipeline.cli.app; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
