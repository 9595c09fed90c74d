"""Tables that the workers read. The oracle is the same table in memory, and for ridge, scikit-learn."""

import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import pipeline
from pipeline.execution.loading import pieces, sharded
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version
from tests.flows.support import predictions_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def large(monkeypatch):
    """Call it to make every table count as large. It returns the tables that the workers then read."""
    made, create = [], sharded.ShardedTable.__init__

    def start():
        monkeypatch.setattr(pieces, "LARGE_BYTES", 1)
        monkeypatch.setattr(pieces, "PIECE_BYTES", 20_000)
        monkeypatch.setattr(sharded.ShardedTable, "__init__", lambda table, *given: made.append(create(table, *given)))
        return made

    return start


def sales(shops=40, days=50, seed=0):
    """Day after day, so that every piece has every shop. Some things show only in the last rows."""
    random, rows = np.random.default_rng(seed), shops * days
    shop, day = np.tile(np.arange(shops), days), np.repeat(np.arange(days), shops)
    price, size = random.uniform(1, 900, rows).round(2), random.integers(1, 60, rows).astype(float)
    frame = pd.DataFrame(
        {
            "id": np.arange(rows),
            "shop": [f"s{each}" for each in shop],
            "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(day // 4, "D")).strftime("%d/%m/%Y"),
            "price": [f"{each:.2f}".replace(".", ",") for each in price],
            "size": size,
            "kind": random.choice(["a", "b"], rows),
            "same": 1,
            "clerk": random.integers(0, 8, rows),
            "exposure": random.uniform(0.5, 2, rows),
            "sold": price / 300 * (shop % 5) + size / 10 + random.normal(0, 0.3, rows),
        }
    )
    frame.loc[rows - 3, ["size", "kind"]] = np.nan, "c"
    frame.loc[[5, 900], "size"] = -200
    frame.loc[[7, 1200], "sold"] = np.nan
    frame.loc[11, "shop"] = None
    frame.loc[[13, 1500], "shop"] = "tiny"
    frame.loc[7, ["shop", "kind"]] = "closed", "only in a dropped row"
    return frame


def saved(frame, folder, files=3):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        frame.iloc[rows].to_parquet(folder / f"part-{number}.parquet", index=False, row_group_size=500)
    return folder


def assert_same_runs(ours, theirs, models):
    for key in ("columns", "skipped_groups", "rows", "metric", "verdict"):
        assert ours[key] == theirs[key]
    assert sorted(ours["warnings"]) == sorted(theirs["warnings"])
    for model in models:
        pd.testing.assert_frame_equal(predictions_of(ours["run"], model), predictions_of(theirs["run"], model))
        for name, figures in theirs["models"][model]["metrics"].items():
            assert ours["models"][model]["metrics"][name] == pytest.approx(figures)


def is_shuffled(summary):
    return any("shuffled first" in notice for notice in summary["notices"])


@pytest.mark.parametrize(
    ("order", "flags"),
    [
        ("mixed", ["--splits", 2, "--weight", "exposure", "--group", "clerk"]),
        pytest.param(
            "sorted",
            ["--time", "day", "--folds", 2, "--missing", -200, "--interval", 0.8, "--inner-folds", 2],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_cv_equals_that_of_the_table_in_memory(cli, tmp_path, large, order, flags):
    frame = sales().sort_values("shop", kind="stable") if order == "sorted" else sales()
    arguments = ["cv", saved(frame, tmp_path / "sales"), "--target", "sold", "--by", "shop", "--model", "ridge", *flags]
    expected = cli(*arguments, "--out", "held").summary
    made = large()
    found = cli(*arguments, "--out", "read").summary
    assert made
    assert is_shuffled(found) == (order == "mixed")
    assert_same_runs(found, expected, ["ridge", "baseline"])
    assert found["skipped_groups"].keys() == {"tiny", "closed"}
    if order == "mixed":
        assert cli(*arguments, "--out", "read").summary["models"]["ridge"]["reused"] == 80


@pytest.mark.parametrize(
    "earlier", [("--ensemble", 2), ("--interval", 0.5, "--inner-folds", 2)], ids=lambda flags: flags[0]
)
@pytest.mark.slow
def test_single_fits_that_were_saved_for_more_serve_a_plain_run_with_their_own_rows(cli, tmp_path, large, earlier):
    folder = saved(sales(8, 200).sort_values("shop", kind="stable"), tmp_path / "sales")
    arguments = ["cv", folder, "--target", "sold", "--by", "shop", "--model", "ridge", "--splits", 1]
    expected = cli(*arguments, "--out", "held").summary
    made = large()
    cli(*arguments, *earlier, "--out", "read")
    found = cli(*arguments, "--out", "read").summary
    assert made
    assert found["models"]["ridge"]["reused"] == 8
    assert_same_runs(found, expected, ["ridge", "baseline"])


@pytest.mark.slow
def test_classes_a_search_and_folders_as_keys(cli, tmp_path, large):
    frame = sales(6, 300).assign(region=lambda rows: rows.clerk % 2).dropna(subset="shop")
    frame["sold"] = np.where(frame.sold.isna(), None, np.where(frame.sold > 5, "many", "few"))
    frame.to_parquet(tmp_path / "sales", partition_cols=["region", "shop"], index=False)
    arguments = ["cv", "sales", "--target", "sold", "--by", "region", "--by", "shop", "--model", "logistic"]
    arguments += ["--tune", "logistic.C=[0.001,1]", "--folds", 2, "--inner-folds", 2]
    expected = cli(*arguments, "--out", "held").summary
    made = large()
    found = cli(*arguments, "--out", "read").summary
    assert made
    assert not is_shuffled(found)
    assert_same_runs(found, expected, ["logistic"])
    assert found["models"]["logistic"]["searches"] == expected["models"]["logistic"]["searches"]


@pytest.mark.slow
def test_training_and_retraining_equal_those_in_memory(cli, cluster, tmp_path, large):
    today = sales(days=60)
    before = saved(today[(today.index < 2000) | ~today.shop.isin(["s1", "s30"])], tmp_path / "before")
    after = saved(today, tmp_path / "after")
    flags = ["--target", "sold", "--by", "shop", "--model", "ridge", "--drop", "id"]

    def nights(store):
        summaries = [
            cli(each, table, *flags, "--store", store).summary
            for each, table in [("train", before), ("retrain", after)]
        ]
        cli("predict", after, "--store", store, "--out", f"{store}.parquet", "--unknown", "blank")
        return summaries, pd.read_parquet(f"{store}.parquet"), Version.read(Store(tmp_path / store))

    expected, expected_predictions, expected_version = nights("held")
    made = large()
    found, predictions, version = nights("read")
    assert len(made) == 2
    pd.testing.assert_frame_equal(predictions, expected_predictions)
    assert version.newest_recipe.schema == expected_version.newest_recipe.schema
    assert version.newest_recipe.profile == expected_version.newest_recipe.profile
    assert found[1]["groups"] == expected[1]["groups"]
    assert {by for by, each in found[1]["groups"].items() if each["status"] != "unchanged"} == {"s1", "s30"}
    assert found[0]["models"]["ridge"]["metrics"]["rmse"] == pytest.approx(
        expected[0]["models"]["ridge"]["metrics"]["rmse"]
    )
    assert cli("retrain", after, *flags, "--store", "held").summary["status"] == "unchanged"


@pytest.mark.slow
def test_a_dask_frame_reaches_an_estimator_in_its_own_types(tmp_path, large):
    frame = sales().dropna().astype({"kind": "category"})[["shop", "kind", "size", "exposure", "sold"]]
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    model, lazy = make_pipeline(steps, Ridge()), dd.from_pandas(frame, npartitions=5)
    pipeline.train(model, lazy, "sold", by="shop", store=tmp_path / "held")
    made = large()
    summary = pipeline.train(model, lazy, "sold", by="shop", store=tmp_path / "read")
    assert made
    assert is_shuffled(summary)
    held, read = (Version.read(Store(tmp_path / name)).newest_recipe for name in ("held", "read"))
    assert read.raw == held.raw
    own = frame[frame.shop == "s7"]
    x = own[["kind", "size", "exposure"]]
    predicted = pipeline.load(tmp_path / "read").predict(own).predicted
    np.testing.assert_allclose(predicted, model.fit(x, own.sold).predict(x))


def test_only_a_true_counter_is_left_out_when_a_share_of_its_values_is_counted(cli, tmp_path, large, monkeypatch):
    rows = np.arange(30_000.0)
    frame = pd.DataFrame({"shop": rows // 10_000, "y": rows / 300 + np.sin(rows), "steady": rows + 5})
    frame["shuffled"] = np.random.default_rng(0).permutation(rows)
    frame["minute"], frame["uneven"] = rows - (rows == 1234), 7 * rows + (rows == 1234)
    flags = "cv", saved(frame, tmp_path / "t"), "--target", "y", "--by", "shop", "--model", "ridge", "--splits", 1
    theirs = cli(*flags).summary
    made = large()
    monkeypatch.setattr(pieces, "PIECE_BYTES", 400_000)
    ours = cli(*flags).summary
    assert made
    assert [name for name, role in ours["columns"].items() if "counter" in role] == ["steady", "shuffled"]
    pd.testing.assert_frame_equal(predictions_of(ours["run"], "ridge"), predictions_of(theirs["run"], "ridge"))


@pytest.mark.parametrize("expected", [{"time": "day"}, {"group": "client_id"}, {"copies": True}], ids=str)
def test_the_table_chooses_the_same_splits_in_shards(cli, tmp_path, large, expected):
    random, rows = np.random.default_rng(0), 900
    frame = pd.DataFrame({"shop": np.arange(rows) // 150, "x": random.normal(size=rows), "y": random.normal(size=rows)})
    if "time" in expected:  # later shops opened later
        days = np.arange(rows) % 150 + 20 * frame.shop
        frame = frame.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"), y=frame.y.cumsum())
    elif "group" in expected:
        frame = frame.assign(client_id=np.arange(rows) // 5, y=frame.y + np.repeat(frame.y[::5], 5).to_numpy())
    else:
        frame = frame.iloc[np.arange(rows) // 2 * 2].reset_index(drop=True)
    flags = "cv", saved(frame, tmp_path / "t"), "--target", "y", "--by", "shop", "--model", "ridge", "--folds", 3
    theirs = cli(*flags).summary
    made = large()
    ours = cli(*flags).summary
    assert made
    assert ours["split_by"] == theirs["split_by"] == expected
    pd.testing.assert_frame_equal(predictions_of(ours["run"], "ridge"), predictions_of(theirs["run"], "ridge"))


def test_a_table_that_may_end_in_totals_is_read_whole(cli, tmp_path, large):
    frame = pd.DataFrame({"shop": np.arange(200) // 100, "x": np.sin(np.arange(200)), "y": 5 + np.cos(np.arange(200))})
    frame.loc[200] = frame.sum().to_dict() | {"shop": 1}
    large()
    flags = "--target", "y", "--by", "shop", "--model", "ridge", "--splits", 1
    assert cli("cv", saved(frame, tmp_path / "t"), *flags).summary["rows"] == 200


def test_numbers_that_a_dask_frame_calls_categories_stay_categories(cluster, large):
    frame = sales()[["shop", "clerk", "sold"]].sort_values("clerk", ignore_index=True)
    x = dd.from_pandas(frame, npartitions=3).astype({"clerk": "category"})
    made = large()
    summary = pipeline.cross_validate("ridge", x, "sold", by="shop", splits=1, client=cluster).summary
    assert made
    assert summary["columns"]["clerk"] == "category (8)"


def test_a_column_that_a_model_takes_by_name(cli, tmp_path, large):
    frame = sales().assign(forecast=lambda rows: rows.sold.fillna(0) + 5 * rows.exposure)
    arguments = ["cv", saved(frame, tmp_path / "sales"), "--target", "sold", "--by", "shop", "--splits", 1]
    arguments += ["--model", "ridge", "--model", "column:forecast", "--drop", "forecast"]
    expected = cli(*arguments, "--out", "held").summary
    made = large()
    assert_same_runs(cli(*arguments, "--out", "read").summary, expected, ["ridge", "column:forecast"])
    assert made


def test_a_bad_cell_is_named_by_its_row_in_the_whole_table(cli, tmp_path, large):
    frame = sales()
    frame.loc[1700, "price"] = "ask"
    large()
    arguments = ["--target", "sold", "--by", "shop", "--model", "ridge", "--store", "store"]
    assert "'ask' in data row 1701" in " ".join(
        cli("train", saved(frame, tmp_path / "sales"), *arguments, code=2).err.split()
    )


def test_a_file_that_changes_in_mid_run_is_refused(cli, cluster, tmp_path, large, monkeypatch):
    folder, index = saved(sales().sort_values("shop"), tmp_path / "sales"), sharded.ShardedTable.each
    large()

    def after_a_change(table, look):
        sales(seed=1).to_parquet(folder / "part-2.parquet")
        return index(table, look)

    monkeypatch.setattr(sharded.ShardedTable, "each", after_a_change)
    done = cli("train", folder, "--target", "sold", "--by", "shop", "--model", "ridge", "--store", "store", code=2)
    assert "changed while it was being read" in " ".join(done.err.split())


@pytest.mark.slow
def test_what_the_workers_cannot_take_is_read_here_with_a_notice(cluster, large):
    frame = sales().dropna()[["shop", "size", "sold"]]
    settings = {"by": "shop", "splits": 1, "client": cluster}
    expected = pipeline.cross_validate("ridge", frame, "sold", **settings).scores.rmse
    large()
    driver = os.getpid()

    def only_here(part):
        assert os.getpid() == driver
        return part

    lazy = dd.from_pandas(frame, npartitions=2)
    for x, y, reason in [
        (lazy.drop(columns="sold"), frame.sold, "given as values"),
        (lazy.map_partitions(only_here, meta=lazy.head(0)), "sold", "the workers cannot compute it"),
    ]:
        result = pipeline.cross_validate("ridge", x, y, **settings)
        assert any(reason in notice for notice in result.summary["notices"])
        np.testing.assert_allclose(result.scores.rmse, expected)


@pytest.mark.processes
def test_a_shuffle_outlives_a_worker(cluster, cli, tmp_path, large, monkeypatch):
    arguments = ["cv", saved(sales(), tmp_path / "sales"), "--target", "sold", "--by", "shop", "--model", "ridge"]
    expected, targets = cli(*arguments, "--splits", 1, "--out", "held").summary, sharded.ShardedTable.outline

    def then_a_death(table, **options):
        outline = targets(table, **options)
        holders = cluster.client.who_has([rows.future for _, rows in table._shards])
        cluster.client.restart_workers([next(iter(holders.values()))[0]])
        return outline

    large()
    monkeypatch.setattr(sharded.ShardedTable, "outline", then_a_death)
    assert_same_runs(cli(*arguments, "--splits", 1, "--out", "read").summary, expected, ["ridge"])
