"""Versions that share their unchanged groups: what they cost, what `prune` leaves, and what outlives an upgrade."""

import json
import os
import pickle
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
from pipeline.flows.versions import prune
from pipeline.serving import pieces
from pipeline.spec.settings import Prune
from pipeline.stages.probes import check_probe, probed
from pipeline.store import draft, packs
from tests.flows.support import grouped_table, regression_table

SHOPS = [f"shop {number}" for number in range(8)]
LIBRARY = """
from sklearn.linear_model import Ridge

class Fancy(Ridge):
    def predict(self, x):
        return super().predict(x) + float(open({!r}).read())
"""


def plain(frame):
    x = frame[list("abc")]
    fits = [make_pipeline(StandardScaler(), Ridge()).fit(x.loc[own.index], own.y) for _, own in frame.groupby("shop")]
    parts = (
        pd.Series(fit.predict(x.loc[own.index]), own.index)
        for fit, (_, own) in zip(fits, frame.groupby("shop"), strict=True)
    )
    return pd.concat(parts).sort_index()


@pytest.fixture
def nights(tmp_path):
    """Each call gives these shops a new row, retrains, and returns the table."""
    tables = [grouped_table(dict.fromkeys(SHOPS, 40))]

    def night(*shops):
        new = [regression_table(1, 99 + len(tables), 2 + SHOPS.index(shop)).assign(shop=shop) for shop in shops]
        tables.append(pd.concat([tables[-1], *new], ignore_index=True))
        pipeline.retrain("ridge", tables[-1], "y", by="shop", store=tmp_path / "store", strict=True)
        return tables[-1]

    return night


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.bin"))


def test_a_version_writes_only_what_changed_and_prune_keeps_what_is_shared(cli, nights):
    first, second, third = nights(), nights(SHOPS[0]), nights(SHOPS[0])
    assert size_of("store/packs/000002") < size_of("store/packs/000001") / 7
    for version, frame in enumerate([first, second, third], 1):
        np.testing.assert_allclose(pipeline.load("store", version=version).predict(frame).predicted, plain(frame))
    cli("models", "rollback", "--store", "store", "--version", 1)
    assert cli("models", "prune", "--store", "store", "--keep", 1).summary["versions"] == [1, 3]
    cli("models", "rollback", "--store", "store", "--version", 3)
    assert cli("models", "prune", "--store", "store", "--keep", 1).summary["removed"] == [1]
    assert sorted(os.listdir("store/packs")) == ["000001", "000003"]
    np.testing.assert_allclose(pipeline.load("store").predict(third).predicted, plain(third))


def test_packs_that_are_little_used_or_too_many_are_absorbed(nights, tmp_path, monkeypatch):
    def packs_of(version):
        manifest = json.loads((tmp_path / f"store/versions/{version:06d}/manifest.json").read_text())
        return [pack["number"] for pack in manifest["packs"]], manifest["groups"]

    monkeypatch.setattr(draft, "_MOST_PACKS", 3)
    for shops in ([], SHOPS[:2], SHOPS[2:3], SHOPS[3:4], SHOPS[4:7]):
        frame = nights(*shops)
    assert [packs_of(version) for version in (3, 4, 5)] == [([3, 2, 1], 8), ([4, 2, 1], 8), ([5, 4, 2], 8)]
    np.testing.assert_allclose(pipeline.load(tmp_path / "store").predict(frame).predicted, plain(frame))


def test_a_large_store_is_read_by_group_and_outlives_its_pruning(cli, nights, monkeypatch):
    monkeypatch.setattr(packs, "_READ_WHOLE", 0)
    monkeypatch.setattr(pieces, "_SENT_WHOLE", 0)
    old = nights()
    loaded, read, pruned = pipeline.load("store"), predict_flow.read_pieces, []
    nights(*SHOPS)

    def pruning_midway(settings, warn, rows, conventions):
        for piece in read(settings, warn, 70):
            yield piece
            pruned.append(prune(Prune(store="store", keep=1))["in_use"])

    monkeypatch.setattr(predict_flow, "read_pieces", pruning_midway)
    old.to_csv("old.csv", index=False)
    cli("predict", "old.csv", "--store", "store", "--out", "out.csv", "--version", 1)
    assert pruned == [[1]] * 5
    assert cli("models", "prune", "--store", "store", "--keep", 1).summary["removed"] == [1]
    for found in (pd.read_csv("out.csv"), loaded.predict(old), pickle.loads(pickle.dumps(loaded)).predict(old)):
        np.testing.assert_allclose(found.predicted, plain(old))

    with Path("store/packs/000002/models.bin").open("r+b") as file:
        file.write(b"torn")
    outcomes = []
    for shop in SHOPS:
        try:
            outcomes.append(len(pipeline.load("store").predict(old[old.shop == shop])))
        except pipeline.InputError as error:
            outcomes.append("damaged" in str(error))
    assert sorted(outcomes) == [True] + [40] * 7


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_pruning_leaves_whole_versions(nights, tmp_path, monkeypatch):
    tables, unlink = [nights(), nights(*SHOPS), nights(SHOPS[0])], os.unlink
    for surviving in range(100):
        store, allowed = shutil.copytree(tmp_path / "store", tmp_path / str(surviving)), iter(range(surviving))

        def failing(*arguments, allowed=allowed, **options):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            unlink(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", failing)
            try:
                prune(Prune(store=store, keep=1))
                break
            except KeyboardInterrupt:
                pass
        for version in (int(each.name) for each in store.glob("versions/0*")):
            frame = tables[version - 1]
            np.testing.assert_allclose(pipeline.load(store, version=version).predict(frame).predicted, plain(frame))
        assert prune(Prune(store=store, keep=1))["versions"] == [3]
    assert surviving >= 6


def test_a_probe_catches_a_changed_answer_and_retrain_replaces_the_model(cli, table, tmp_path):
    Path("mine.py").write_text(LIBRARY.format(str(tmp_path / "offset")) + "\ndef model():\n    return Fancy()\n")
    retrain = "retrain", "table.csv", "--target", "y", "--model", "mine.py:model", "--store", "store"
    predict = "predict", "table.csv", "--store", "store", "--out", "out.csv", "--trust-code"
    Path("offset").write_text("0")
    cli(*retrain)
    Path("offset").write_text("5")
    refusal = cli(*predict, code=2).err
    assert "does not predict what it did" in refusal
    assert "scikit-learn==" in refusal
    assert cli(*retrain).summary["test"] == "loading"
    assert cli(*predict).summary["version"] == 2


@pytest.mark.parametrize(
    "categories",
    [
        [30, 10, 20],
        [0.5, 2.0, 1.0],
        [True, False],
        ["b", "a"],
        pd.cut([1.0, 5.0], 3).categories,
        pd.to_datetime(["2024-03-01", "2024-01-01"]),
        pd.to_datetime(["2024-03-01", "2024-01-01"]).tz_localize("Europe/Paris"),
        pd.to_datetime(["2024-03-01", "2024-01-01"]).date,
        pd.period_range("2024-01", periods=3, freq="M"),
    ],
)
def test_a_probe_keeps_the_order_of_categories_of_any_type(categories):
    rows = pd.DataFrame({"kind": pd.Categorical([categories[-1], None], categories, ordered=True)})
    probe = probed(rows, lambda rows: rows.kind.cat.codes.to_numpy(float))
    assert probe.arrays["probe"].tolist() == [len(categories) - 1, -1]
    check_probe(probe, lambda stored: np.where(stored.dtypes.equals(rows.dtypes), stored.kind.cat.codes, np.nan))
    with pytest.raises(ValueError, match="does not predict what it did"):
        check_probe(probe, lambda rows: rows.kind.cat.codes.to_numpy(float) + 1)
