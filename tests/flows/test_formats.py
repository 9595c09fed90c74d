"""Stores that earlier code and older libraries wrote. write_stores.py made most of them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.base.installed import installed_version
from pipeline.store.model_store import Store
from tests.flows.support import regression_table, run_export
from tests.flows.write_stores import days, table
from tests.libraries import skip_before

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).with_name(f"format{number}") for number in (1, 2, 3))
NEWER_FILES = "the fixture's files are newer than their reader"
RETRAIN = ("retrain", "table.csv", "--target", "y", "--store", "store")


def assert_predicts_as_it_did(store, **options):
    expected = pd.read_csv(store.with_suffix(".csv"))
    answers = [column for column in expected if column.startswith(("predicted", "proba_", "quantile_", "version"))]
    found = pipeline.load(store, **options).predict(expected.drop(columns=answers))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4, obj=store.name)


@pytest.mark.parametrize("name", ["groups", "chain", "code"])
def test_stores_of_format_1_predict_what_they_did(name):
    skip_before("keras", "3.16", NEWER_FILES)
    assert_predicts_as_it_did(FORMAT_1 / name, trust_code=name == "code")


@pytest.mark.parametrize("name", ["trees", "ensemble", "inputs", "xgboost"])
def test_stores_of_format_2_predict_what_they_did(name):
    if writer := {"inputs": ("keras", "3.16"), "xgboost": ("xgboost", "3.2")}.get(name):
        skip_before(*writer, NEWER_FILES)
    assert_predicts_as_it_did(FORMAT_2 / name)


@pytest.mark.parametrize("name", ["blend", "ensemble", "inputs", "module", "nights", "quantiles", "trees", "xgboost"])
def test_stores_of_format_3_predict_what_they_did(name):
    if name == "xgboost":
        skip_before("xgboost", "3.2", NEWER_FILES)
    assert_predicts_as_it_did(FORMAT_3 / name)


@pytest.mark.parametrize("name", ["categories", "own", "pickled", "wrapped"])
def test_a_users_estimator_of_format_3_predicts_what_it_did(name):
    skip_before("scikit-learn", "1.9", NEWER_FILES)
    assert_predicts_as_it_did(FORMAT_3 / name, trust_code=True)


def test_every_built_in_of_format_3_predicts_what_it_did(tmp_path):
    shutil.unpack_archive(FORMAT_3 / "built-ins.zip", tmp_path)
    stores = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert len(stores) == 24
    for store in stores:
        assert_predicts_as_it_did(store)


def test_a_pickled_estimator_of_format_3_predicts_what_it_did():
    estimator = pickle.loads((FORMAT_3 / "regressor.pickle").read_bytes())
    rows = pd.read_csv(FORMAT_3 / "regressor.csv")
    np.testing.assert_allclose(estimator.predict(rows.drop(columns="predicted")), rows.predicted, atol=1e-4)


def test_a_store_of_format_3_knows_its_rounded_rows_and_its_nights(cli):
    shutil.copytree(FORMAT_3 / "nights", "store")
    pd.concat([pd.read_parquet(FORMAT_3 / "nights.parquet"), days(860)[840:]]).round(3).to_csv("table.csv", index=False)
    assert cli("retrain", "table.csv", "--store", "store", "--strict").summary["status"] == "promoted"
    decisions = cli("models", "history", "--store", "store").summary["decisions"]
    assert [each["live"]["rows"] for each in decisions[1:]] == [40, 20]
    cli("models", "rollback", "--store", "store")
    shutil.copy(FORMAT_3 / "nights.csv", "store.csv")
    assert_predicts_as_it_did(Path("store"))


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_every_built_in_outlives_the_libraries_that_fitted_it(folder, tmp_path):
    shutil.unpack_archive(folder / "old-libraries.zip", tmp_path)
    stores, libraries = [path for path in tmp_path.iterdir() if path.is_dir()], {}
    for store in stores:
        libraries |= Store(store).manifest(1)["libraries"]
        assert_predicts_as_it_did(store)
    assert (len(stores), libraries["scikit-learn"], libraries["keras"]) == (20, "1.6.1", "3.10.0")


@pytest.mark.slow
def test_a_forest_of_an_old_scikit_learn_is_exported_as_one_of_this(cli):
    from skops.io import get_untrusted_types, load

    shutil.unpack_archive(FORMAT_1 / "old-libraries.zip")
    cli("models", "export", "--store", "forest-y", "--out", "exported")
    [file] = Path("exported").rglob("*.skops")
    assert len(load(file, trusted=get_untrusted_types(file=file)).estimators_) == 3
    expected = pd.read_csv("forest-y.csv")
    expected[["a", "b", "site"]].to_csv("rows.csv", index=False)
    run_export("rows.csv", "plain.csv")
    np.testing.assert_allclose(pd.read_csv("plain.csv").predicted, expected.predicted)


def test_a_store_of_format_1_still_recognises_its_rows(cli):
    skip_before("keras", "3.16", NEWER_FILES)
    shutil.copytree(FORMAT_1 / "groups", "store")
    pd.concat([pd.read_csv(FORMAT_1 / "groups.csv").iloc[:, :-2], regression_table(30).assign(shop="new")]).to_csv(
        "table.csv", index=False
    )
    flags = ("--by", "shop", "--set", "mlp.hidden=[4]", "--set", "mlp.learning_rate=0.02")
    groups = cli(*RETRAIN, *flags).summary["groups"]
    recorded = json.loads(Path("store/versions/000001/manifest.json").read_text())["libraries"]
    upgraded = any(installed_version(name) != version for name, version in recorded.items() if name != "manyfit")
    old = "promoted" if upgraded else "unchanged"
    assert {by: each["status"] for by, each in groups.items()} == {"new": "added", "p": old, "q": old}
    assert [json.loads(path.read_text())["format"] for path in sorted(Path("store").glob("**/man*.json"))] == [3, 1, 3]
    expected = pd.read_csv(FORMAT_1 / "groups.csv")
    assert cli("models", "rollback", "--store", "store").summary["version"] == 1
    for version in [None] if upgraded else [None, 2]:
        found = pipeline.load("store", version=version).predict(expected.iloc[:, :-2])
        np.testing.assert_allclose(found.predicted, expected.predicted, atol=1e-4)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
@pytest.mark.parametrize(("name", "target"), [("ridge-y", "y"), ("logistic-kind", "kind")])
def test_an_old_store_is_watched_retrains_by_its_own_settings_and_rolls_back(cli, folder, name, target):
    shutil.unpack_archive(folder / "old-libraries.zip")
    rows = pd.concat([table(60, 0), table(40, 3)], ignore_index=True)
    spoiled = rows.y + 50 if target == "y" else rows.kind.replace({"ant": "cat", "cat": "ant"})
    rows.assign(**{target: spoiled}).to_csv("table.csv", index=False)
    assert cli("retrain", "table.csv", "--store", name, "--strict", code=3).summary["test"] == "table"
    rows.to_csv("table.csv", index=False)
    summary = cli("retrain", "table.csv", "--store", name, "--strict").summary
    assert (summary["status"], summary["version"], summary["live"]["rows"]) == ("promoted", 2, 40)
    assert list(summary["models"]) == [name.partition("-")[0], "baseline"]
    cli("models", "rollback", "--store", name)
    assert_predicts_as_it_did(Path(name))
