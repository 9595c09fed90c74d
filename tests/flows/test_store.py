import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pipeline
from pipeline.flows.predict import flow as predict_flow
from pipeline.models.skops_files import foreign_types
from pipeline.store.model_store import Store
from tests.flows.support import ESTIMATORS, NETWORKS, classification_table, command, grouped_table, regression_table

TRAIN = ("train", "table.csv", "--target", "y", "--store", "store")
PREDICT = ("predict", "table.csv", "--store", "store", "--out", "out.csv")


def plain_ridge(frame, alpha=1.0):
    return (
        make_pipeline(StandardScaler(), Ridge(alpha))
        .fit(frame[["a", "b", "c"]], frame.y)
        .predict(frame[["a", "b", "c"]])
    )


def predicted(name="out.csv"):
    return pd.read_csv(name).predicted.to_numpy()


def test_predictions_are_scikit_learns_in_order_whatever_the_pieces_or_column_order(cli, table, monkeypatch):
    assert cli(*TRAIN, "--model", "ridge").summary["version"] == 1
    monkeypatch.setattr(predict_flow, "_PIECE_ROWS", 7)
    table[["c", "a", "b"]].assign(postcode="02134", note='say "hi", twice', version="x").to_csv(
        "table.csv", index=False
    )
    assert cli(*PREDICT).summary["rows"] == 120
    written = pd.read_csv("out.csv", dtype=str)
    assert list(written) == ["c", "a", "b", "postcode", "note", "input_version", "predicted", "version"]
    assert written.iloc[:, :6].to_numpy().tolist() == pd.read_csv("table.csv", dtype=str).to_numpy().tolist()
    np.testing.assert_allclose(predicted(), plain_ridge(table))
    np.testing.assert_allclose(pipeline.load("store").predict(table).predicted, plain_ridge(table))


def test_a_bad_row_or_a_missing_column_is_named_and_the_old_output_stays(cli, table, monkeypatch):
    cli(*TRAIN, "--model", "ridge")
    Path("out.csv").write_text(yesterday := "a,predicted,version\n1,2,1\n")
    monkeypatch.setattr(predict_flow, "_PIECE_ROWS", 50)
    table.assign(b=table.b.astype(str).where(table.index != 100, "lots")).to_csv("table.csv", index=False)
    assert all(words in cli(*PREDICT, code=2).err for words in ("'b'", "101", "lots"))
    table.drop(columns="b").to_csv("table.csv", index=False)
    assert "'b'" in cli(*PREDICT, code=2).err
    assert "would be lost" in cli(*PREDICT[:-1], "table.csv", code=2).err
    assert [path.read_text() for path in Path().glob("*out.csv*")] == [yesterday]


def test_groups_have_distinct_models_each_equal_to_the_group_trained_alone(cli, tmp_path):
    frame = grouped_table({"../x": 40, "a/b": 55, "A": 70, "a": 45, "=1+1": 33, "tiny": 2}).sample(
        frac=1, random_state=0
    )
    frame.to_csv("table.csv", index=False)
    frame[frame.shop == "A"].to_csv("alone.csv", index=False)
    flags = ("--target", "y", "--by", "shop", "--model", f"{NETWORKS}:tiny", "--scale-target", "--epochs", 40)
    assert list(cli("train", "table.csv", *flags, "--store", "store").summary["skipped_groups"]) == ["tiny"]
    assert {path.name for path in tmp_path.iterdir()} == {"table.csv", "alone.csv", "store"}
    assert len(list(Path("store").rglob("*.keras"))) == 1

    assert "'tiny'" in cli(*PREDICT, code=2).err
    assert cli(*PREDICT, "--unknown", "blank").summary["blank"] == 2
    assert np.isnan(predicted()).tolist() == (frame.shop == "tiny").tolist()
    assert np.nanmean((predicted() - frame.y) ** 2) < 0.1 * frame.y.var()
    cli("train", "alone.csv", *flags, "--store", "alone")
    cli("predict", "alone.csv", "--store", "alone", "--out", "alone.parquet")
    np.testing.assert_allclose(pd.read_parquet("alone.parquet").predicted, predicted()[frame.shop == "A"], rtol=1e-14)


@pytest.mark.slow
def test_an_export_predicts_the_same_without_manyfit(cli, tmp_path):
    frame = classification_table().assign(
        day=pd.date_range("2026-01-01", periods=150, freq="5D")[::-1], shop=["p", "q"] * 75
    )
    frame.to_csv("table.csv", index=False)
    cli(
        "train",
        "table.csv",
        "--target",
        "kind",
        "--by",
        "shop",
        "--model",
        "mlp+logistic",
        "--epochs",
        5,
        "--store",
        "store",
    )
    cli(*PREDICT)
    cli("models", "export", "--store", "store", "--out", "exported")
    absent = (
        "sys.modules.update(dict.fromkeys(['pipeline', 'pydantic', 'dask', 'upath', 'platformdirs', 'cachetools']))"
    )
    script = f"import runpy, sys; {absent}; runpy.run_path('exported/predict.py', run_name='__main__')"
    command("-c", script, "table.csv", "plain.csv", cwd=tmp_path)
    pd.testing.assert_frame_equal(pd.read_csv("plain.csv"), pd.read_csv("out.csv").drop(columns="version"), atol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        ("--model", f"{NETWORKS}:custom"),
        pytest.param(("--model", f"{NETWORKS}:custom", "--set", "custom.with_lambda=true"), marks=pytest.mark.slow),
        ("--model", f"{ESTIMATORS}:troubled"),
    ],
)
def test_a_users_code_is_kept_and_runs_only_when_trusted(cli, table, flags):
    file, _, function = flags[1].rpartition(":")
    shutil.copy(file, "mine.py")
    cli(*TRAIN, "--model", f"mine.py:{function}", *flags[2:], "--scale-target")
    Path("mine.py").unlink()
    assert "--trust-code" in cli(*PREDICT, code=2).err
    cli(*PREDICT, "--trust-code")
    assert np.corrcoef(predicted(), table.y)[0, 1] > 0.5

    manifest = Path("store/versions/000001/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"needs_code": False}))
    assert "--trust-code" in cli(*PREDICT, code=2).err


def test_a_librarys_classes_need_no_trust_but_its_functions_do():
    harmless = [
        "sklearn.tree._tree.Tree",
        "sklearn.feature_selection._univariate_selection.f_regression",
        "numpy.dtype",
    ]
    others = ["numpy.load", "sklearn.datasets._base.load_files", "mine.Scale"]
    assert foreign_types(harmless + others) == others


@pytest.mark.parametrize("model", ["forest", "boosting", "svm", "knn"])
def test_estimators_with_compiled_parts_are_served_without_trust(cli, table, model):
    cli(*TRAIN, "--model", model)
    cli(*PREDICT)
    assert np.mean((predicted() - table.y) ** 2) < 0.2 * table.y.var()


def test_a_frozen_encoder_feeds_an_estimator_and_is_stored(cli, table):
    import keras

    encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(4)])
    encoder.save("encoder.keras")
    cli(*TRAIN, "--model", "encoder.keras+ridge")
    Path("encoder.keras").unlink()
    cli(*PREDICT)
    codes = encoder.predict(StandardScaler().fit_transform(table[["a", "b", "c"]]), verbose=0).astype(float)
    np.testing.assert_allclose(predicted(), Ridge().fit(codes, table.y).predict(codes), rtol=1e-5)


def test_versions_are_listed_pinned_and_rolled_back(cli, table):
    for alpha in (1, 50):
        cli(*TRAIN, "--model", "ridge", "--set", f"ridge.alpha={alpha}")
    listed = cli("models", "list", "--store", "store").summary["versions"]
    assert [(each["version"], each["current"]) for each in listed] == [(1, False), (2, True)]
    assert cli("models", "rollback", "--store", "store").summary["version"] == 1
    for flags, alpha in [((), 1), (("--version", 2), 50)]:
        cli(*PREDICT, *flags)
        np.testing.assert_allclose(predicted(), plain_ridge(table, alpha))
    assert "no version 3" in cli("models", "rollback", "--store", "store", "--version", 3, code=2).err


def test_a_promotion_during_a_prediction_changes_none_of_its_rows(cli, table, monkeypatch):
    for alpha in (1, 50):
        cli(*TRAIN, "--model", "ridge", "--set", f"ridge.alpha={alpha}")
    read = predict_flow.read_pieces

    def promoting_midway(settings, warn, rows, conventions):
        for piece in read(settings, warn, 10):
            yield piece
            Store(Path("store")).promote(1)

    monkeypatch.setattr(predict_flow, "read_pieces", promoting_midway)
    cli(*PREDICT)
    assert set(pd.read_csv("out.csv").version) == {2}
    np.testing.assert_allclose(predicted(), plain_ridge(table, 50))


@pytest.mark.parametrize(
    "failure",
    [OSError(errno.ENOSPC, "No space left on device"), pytest.param(KeyboardInterrupt(), marks=pytest.mark.slow)],
)
def test_a_full_disk_or_an_interruption_at_any_write_leaves_a_whole_version_serving(tmp_path, monkeypatch, failure):
    old, new, store = regression_table(), regression_table(slope=-3), tmp_path / "store"
    pipeline.train("ridge", old, "y", store=store)
    served, fsync = [], os.fsync
    for surviving in range(100):
        allowed = iter(range(surviving))

        def failing(descriptor, allowed=allowed):
            if next(allowed, None) is None:
                raise failure
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                pipeline.train("ridge", new, "y", store=store)
                break
            except (pipeline.RunError, KeyboardInterrupt):
                served.append(pipeline.load(store).version)
        frame = old if served[-1] == 1 else new
        np.testing.assert_allclose(pipeline.load(store).predict(frame).predicted, plain_ridge(frame))
    assert served[:-2] == [1] * (len(served) - 2)  # after the switch come only its own flush and the log
    assert len(served) >= 6
    assert not list(store.glob("versions/.*"))


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("packs/000001/models.bin", "torn", "models.bin has changed"),
        ("packs/000001/groups.parquet", "", "groups.parquet has changed"),
        ("versions/000001/manifest.json", "{", "damaged"),
        ("packs/000001/recipes.json", "{}", "recipes.json has changed"),
        ("current", "7", "is missing"),
        ("manyfit-store.json", '{"format": 4}', "Upgrade manyfit"),
    ],
)
def test_a_damaged_or_newer_store_says_so(cli, table, file, content, words):
    cli(*TRAIN, "--model", "ridge")
    Path("store", file).write_text(content)
    assert words in cli(*PREDICT, code=2).err


def test_a_busy_store_or_a_foreign_folder_is_left_alone(cli, table):
    with Store.writing(Path("store")):
        assert "busy" in cli("retrain", *TRAIN[1:], code=1).err
    assert "neither empty nor a model store" in cli(*TRAIN[:-1], ".", code=2).err


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("takes_the_frame", [False, True])
def test_a_row_alone_is_predicted_and_warned_of_as_among_many(tmp_path, takes_the_frame):
    from sklearn.ensemble import HistGradientBoostingRegressor

    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "single": random.normal(size=200).astype("float32"),
            "gappy": np.where(random.random(200) < 0.2, np.nan, random.normal(size=200)),
            "count": random.integers(9, size=200),
            "flag": random.random(200) < 0.5,
            "kind": pd.Categorical(random.choice(["b", "a", "1"], 200), ["b", "a", "1"]),
            "code": pd.Categorical(random.choice([7, 10], 200)),
        }
    )
    y = (
        frame.single
        + frame.gappy.fillna(3)
        + frame["count"]
        + frame.flag
        + 2 * frame.kind.cat.codes
        - frame.code.cat.codes
    )
    pipeline.train(HistGradientBoostingRegressor(max_iter=20) if takes_the_frame else "ridge", frame, y, store=tmp_path)
    model = pipeline.load(tmp_path, trust_code=True)
    expected = model.predict(frame)
    for row in range(12):
        pd.testing.assert_frame_equal(model.predict(frame[row : row + 1]), expected[row : row + 1])
        record = frame[row : row + 1].to_dict("records")[0]
        assert model.predict(record).predicted.item() == pytest.approx(expected.predicted[row], rel=1e-6)
    pd.testing.assert_frame_equal(model.predict(frame[3:8]), expected[3:8])
    with pytest.warns(UserWarning, match="far from what training saw: 'count'"):
        model.predict(record | {"count": 5000})
