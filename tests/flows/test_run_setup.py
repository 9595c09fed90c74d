"""A run says how it was set up."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import manyfit
from tests.flows.support import NETWORKS, classification_table, scores_of
from tests.report.test_report import MARKUP, Page


def shrunk(strength=3.0, intercept=True):
    return Ridge(alpha=strength, fit_intercept=intercept)


def test_defaults_are_recorded_in_the_summary_and_the_report(cli, table):
    flags = (
        "--model",
        "mlp",
        "--model",
        "ridge",
        "--set",
        "mlp.hidden=[4]",
        "--patience",
        5,
        "--grid",
        "ridge.alpha=[2,5]",
    )
    summary = cli("cv", "table.csv", "--target", "y", *flags, "--folds", 2, "--batch-size", 64, "--out", "run").summary
    settings = summary["settings"]
    assert [settings[name] for name in ("epochs", "batch_size", "folds", "seed")] == [100, 64, 2, 0]
    assert not {"splits", "trials", "scheduler"} & set(settings)
    mlp, *ridges, _ = (model["parameters"] for model in summary["models"].values())
    assert mlp == {"mlp.hidden": [4], "mlp.activation": "relu", "mlp.dropout": 0.0, "mlp.learning_rate": 0.001}
    assert [(each["ridge.alpha"], each["ridge.fit_intercept"]) for each in ridges] == [(2, True), (5, True)]
    assert summary["libraries"]["scikit-learn"] == sklearn.__version__
    assert {"python", "manyfit", "keras", "dask"} <= set(summary["libraries"])
    text = Page(Path("run/report.html").read_text(encoding="utf-8")).text
    for shown in ("epochs 100", "mlp.hidden [4]", f"scikit-learn {sklearn.__version__}"):
        assert shown in text


@pytest.mark.parametrize(
    "flags",
    [("--splits", 3, "--seed", 4), ("--time", "b"), ("--tune", "ridge.alpha=[1,99]", "--interval", 0.8, "--folds", 2)],
)
def test_the_recorded_settings_repeat_the_run(cli, table, flags):
    settings = cli("cv", "table.csv", "--target", "y", "--model", "ridge", *flags, "--out", "run").summary["settings"]
    assert "epochs" not in settings
    again = manyfit.cross_validate(settings.pop("model"), settings.pop("data"), **settings)
    np.testing.assert_allclose(again.scores.rmse, scores_of("run", "ridge").rmse)
    assert ("ridge.alpha" in again.summary["models"]["ridge"]["parameters"]) == ("--tune" not in flags)


@pytest.mark.slow
def test_a_network_beside_a_tuned_one_records_its_epochs(cli, table):
    models = "--model", "mlp", "--model", f"own={NETWORKS}:tiny"
    search = "--tune", "auto", "--trials", 2, "--folds", 2, "--inner-folds", 2
    summary = cli("cv", "table.csv", "--target", "y", *models, *search, "--out", "run").summary
    found = {name: model["parameters"].get("epochs") for name, model in summary["models"].items()}
    assert found == {"mlp": None, "own": 100, "baseline": None}
    assert "epochs" not in summary["settings"]


def test_a_store_records_a_functions_parameters(table, tmp_path):
    summary = manyfit.train(shrunk, table, "y", store=tmp_path / "s", set={"shrunk.intercept": False})
    expected = {"shrunk.strength": 3.0, "shrunk.intercept": False}
    assert summary["models"]["shrunk"]["parameters"] == expected
    assert summary["settings"]["model"] == ["shrunk=<function>"]
    assert json.loads((tmp_path / "s/versions/000001/manifest.json").read_text())["parameters"] == expected


def test_parameters_that_json_lacks_are_recorded(tmp_path):
    frame = classification_table().drop(columns="site")
    y = pd.factorize(frame.pop("kind"))[0]
    forest = RandomForestClassifier(np.int64(3), class_weight=dict(zip(np.unique(y), [1, 2, 3], strict=True)))
    manyfit.cross_validate({"f": forest}, frame, y, cv=2, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    found = {name.partition(".")[2]: value for name, value in summary["models"]["f"]["parameters"].items()}
    assert (found["n_estimators"], found["class_weight"]) == (3, {"0": 1, "1": 2, "2": 3})
    assert "splits" not in summary["settings"]


def test_a_notebook_shows_the_scores_as_a_table_and_a_plot(table):
    result = manyfit.cross_validate({MARKUP: "ridge"}, table, "y", splits=7)
    page = Page(result._repr_html_())
    assert f"{MARKUP} {result.scores.rmse.mean():.4g}" in page.text
    assert page.html.count("<circle") == 2 * 7
    assert "onclick" not in page.attributes


def test_the_recorded_models_are_the_ones_that_ran(cli, table):
    Path("sub").mkdir()
    Path("sub/m.py").write_text("from sklearn.linear_model import Lasso\ndef build(): return Lasso(0.5)")
    models = '["m.py:build", "knn=ridge", "column:a"]'
    Path("sub/f.toml").write_text(f'data="../table.csv"\ntarget="y"\nfolds=2\nmodel={models}\ngrid.ridge.alpha=[1,99]')
    first = cli("cv", "sub/f.toml").summary
    settings = first["settings"]
    assert settings["model"] == ["m.py:build=sub/m.py:build", "knn=ridge", "column:a"]
    again = manyfit.cross_validate(settings.pop("model"), settings.pop("data"), **settings).summary
    assert list(again["models"]) == list(first["models"])
    assert all(model["metrics"] == first["models"][name]["metrics"] for name, model in again["models"].items())


@pytest.mark.parametrize(
    ("cv", "expected"), [(2, 2), (TimeSeriesSplit(2, gap=7), "gap=7"), ([(range(60), range(60, 120))], "<list>")]
)
def test_python_objects_are_not_recorded_as_something_else(table, cv, expected):
    result = manyfit.cross_validate({"forest": Ridge()}, table, "y", cv=cv, weight=table.b)
    settings = result.summary["settings"]
    assert (settings["model"], settings["weight"]) == (["forest=<Ridge>"], "<Series>")
    assert str(expected) in str(settings["cv"])


def test_secrets_and_data_stay_out_of_a_run(table, tmp_path):
    def build(hub_token="s3cret", options=({"api_key": "s3cret"},), lookup=table, words=range(500), password=""):
        return Ridge()

    more = {"set": {"build.password": "s3cret"}, "out": tmp_path / "run"}
    summary = manyfit.cross_validate(build, table, "y", splits=1, **more).summary
    recorded = list(summary["models"]["build"]["parameters"].values())
    assert recorded == ["<hidden>", [{"api_key": "<hidden>"}], "<DataFrame>", "<range>", "<hidden>"]
    assert not [path for path in (tmp_path / "run").iterdir() if b"s3cret" in path.read_bytes()]


def test_a_pipelines_parts_are_recorded_without_their_addresses(table):
    encoder = OneHotEncoder(dtype=np.dtype("f4"), handle_unknown="ignore")
    model = make_pipeline(FunctionTransformer(np.round), encoder, RidgeCV(alphas=np.array([0.5, 2])))
    summary = manyfit.cross_validate({"p": model}, table, "y", splits=1).summary
    found = {name.partition(".")[2]: value for name, value in summary["models"]["p"]["parameters"].items()}
    names = "functiontransformer__func", "onehotencoder__dtype", "ridgecv__alphas", "ridgecv"
    assert [found[name] for name in names] == ["round", "float32", [0.5, 2], "<RidgeCV>"]


def test_defaults_that_depend_on_the_run_are_true(table):
    result = manyfit.cross_validate("mlp", table, "y", splits=1, patience=1, scale=None)
    settings = result.summary["settings"]
    assert (settings["validation_size"], settings["scale"], settings["scale_target"]) == (0.1, True, True)
    settings = manyfit.cross_validate(Ridge(), table, "y", splits=1).summary["settings"]
    assert (settings["scale"], settings["scale_target"]) == (False, False)


def test_a_network_that_gets_a_large_array_as_it_is_is_told(table):
    def warnings(**more):
        x, y = table[["a", "b"]].to_numpy() * 20, table.a.to_numpy()
        found = manyfit.cross_validate(f"{NETWORKS}:tiny", x, y, splits=1, epochs=1, **more)
        return [each for each in found.summary["warnings"] if "array X" in each]

    with pytest.warns(UserWarning, match="Add scale=True to standardise it, or scale=False if"):
        assert len(warnings()) == 1
    assert warnings(scale=True) == warnings(scale=False) == []


def test_a_result_can_be_pickled(table, tmp_path):
    result = manyfit.cross_validate("ridge", table, "y", splits=2, out=tmp_path / "run")
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).predictions, result.predictions)
