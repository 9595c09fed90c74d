"""`retrain` keeps what the store's current version was given, and the columns that its table had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import pipeline
from tests.flows.support import regression_table
from tests.flows.write_stores import table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = regression_table(200).assign(w=np.arange(200) % 7 + 1.0, invoice=lambda rows: 1.2 * rows.y)
OWN = "from sklearn.linear_model import Ridge\n\ndef model(alpha=1):\n    return Ridge(alpha)\n"


@pytest.fixture
def night(cli):
    rows = iter(range(150, 200))

    def run(*flags, verb="retrain", frame=TABLE, **options):
        frame.head(next(rows)).to_csv("table.csv", index=False)
        return cli(verb, "table.csv", "--store", "store", *flags, **options)

    return run


def features(summary):
    return [name for name, role in summary["columns"].items() if role == "number"]


def test_the_short_command_trains_what_the_long_one_would(cli, night):
    flags = "--target", "y", "--model", "ridge", "--set", "ridge.alpha=3", "--drop", "invoice", "--weight", "w"
    flags += "--interval", 0.9, "--no-scale", "--metric", "mae", "--seed", 4
    night(*flags, verb="train")
    night()
    short = night().summary
    long = cli("train", "table.csv", *flags, "--store", "other").summary
    assert (short["status"], short["warnings"]) == ("promoted", [])
    assert short["settings"].items() >= long["settings"].items()
    found, wanted = (pipeline.load(store).predict(TABLE) for store in ("store", "other"))
    np.testing.assert_allclose(found.predicted, wanted.predicted)
    assert "predicted_low" in found


def test_a_setting_is_replaced_added_to_or_reset(night):
    night(
        "--target",
        "y",
        "--model",
        "ridge",
        "--drop",
        "invoice",
        "--interval",
        0.9,
        "--set",
        "ridge.alpha=2",
        verb="train",
    )
    summary = night("--drop", "w", "--interval", 0.8, "--set", "ridge.tol=0.01").summary
    assert (features(summary), summary["settings"]["interval"]) == (list("abc"), 0.8)
    assert summary["settings"]["set"] == {"ridge.alpha": 2, "ridge.tol": 0.01}
    summary = night("--drop=", "--drop", "invoice", "--interval", "", "--set", "").summary
    assert (features(summary), summary["status"]) == (list("abcw"), "promoted")
    assert not {"interval", "set"} & night().summary["settings"].keys()


def test_another_model_leaves_behind_what_was_for_the_old_one(night):
    flags = "--target", "y", "--drop", "invoice", "--epochs", 2, "--patience", 1, "--set", "mlp.hidden=[4]"
    night(*flags, "--model", "mlp", verb="train")
    summary = night("--model", "ridge").summary
    assert (summary["status"], summary["warnings"], features(summary)) == ("promoted", [], list("abcw"))
    assert list(night().summary["models"]) == ["ridge", "baseline"]


def test_a_new_column_is_used_only_when_asked_for(night):
    night("--target", "y", "--model", "ridge", verb="train", frame=TABLE[list("abcy")])
    for _ in range(2):
        ran = night()
        assert (features(ran.summary), ran.summary["columns"]["invoice"][:13]) == (list("abc"), "left out: new")
    assert "Left out 'w', 'invoice' (new)" in ran.err
    assert features(night("--feature", "a", "--feature", "b", "--feature", "w").summary) == list("abw")
    assert "invoice" in features(night("--feature", "").summary)


def test_a_column_may_go_if_it_was_dropped_or_now_is(night):
    night("--target", "y", "--model", "ridge", "--drop", "invoice", verb="train")
    assert night("--strict", frame=TABLE.drop(columns="invoice")).summary["status"] == "promoted"
    without = TABLE.drop(columns="c")
    assert "no column 'c'" in night("--strict", frame=without, code=3).summary["alarm"]
    assert features(night("--drop", "c", frame=without).summary) == list("abw")


def test_a_way_of_splitting_replaces_the_stored_one(night):
    frame = TABLE[list("abcy")].assign(day=range(200), patient=np.arange(200) % 40)
    night("--target", "y", "--model", "ridge", "--time", "day", "--drop", "patient", verb="train", frame=frame)
    found = [night(*flags, frame=frame).summary["split_by"] for flags in ([], ["--group", "patient"], ["--group="])]
    assert found == [{"time": "day"}, {"group": "patient"}, {}]


def test_a_files_spelling_is_not_kept_for_another_kind_of_table(cli):
    TABLE[:150].to_csv("table.csv", index=False, sep="|", encoding="utf-16")
    flags = "--target", "y", "--model", "ridge", "--drop", "invoice", "--separator", "|", "--encoding", "utf-16"
    cli("train", "table.csv", *flags, "--store", "store")
    TABLE[:160].to_csv("table.csv", index=False, sep="|", encoding="utf-16")
    TABLE.to_parquet("table.parquet")
    rows = [cli("retrain", name, "--store", "store").summary["live"]["rows"] for name in ("table.csv", "table.parquet")]
    assert rows == [10, 40]


def test_a_stored_file_is_run_only_if_this_account_has_run_it_there(cli, night, monkeypatch):
    Path("mine.py").write_text(OWN)
    night("--target", "y", "--model", "best=mine.py:model", "--drop", "invoice", verb="train")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    TABLE[:151].to_csv("table.csv", index=False)
    summary = cli("retrain", "table.csv", "--store", "../store", "--dry-run").summary
    assert (summary["status"], list(summary["models"])) == ("promoted", ["best", "baseline"])

    monkeypatch.chdir("..")
    shutil.copytree("store", "copy")
    assert "`--model mine.py:model` yourself" in cli("retrain", "table.csv", "--store", "copy", code=2).err
    assert cli("retrain", "table.csv", "--store", "copy", "--trust-code").summary["status"] == "unchanged"
    manifest = Path("store/versions/000001/manifest.json")
    edited = json.loads(manifest.read_text())
    edited["given"]["set"] = {"model.alpha": 5}
    manifest.write_text(json.dumps(edited))
    assert "has not run" in night(code=2).err


def test_what_a_store_cannot_keep_is_asked_for(tmp_path):
    x, store = TABLE[list("abc")], tmp_path / "store"
    pipeline.train(Ridge(), x[:150], TABLE.y[:150], weight=TABLE.w[:150].to_numpy(), store=store)
    with pytest.raises(pipeline.InputError, match="model= and weight=, which a store cannot keep"):
        pipeline.retrain(None, x, TABLE.y, store=store)
    wider = x.assign(invoice=TABLE.invoice)
    assert pipeline.retrain(Ridge(), wider, TABLE.y, weight="", store=store)["status"] == "promoted"
    expected = Ridge().fit(x, TABLE.y).predict(x)
    np.testing.assert_allclose(pipeline.load(store).predict(x).predicted, expected)


def test_a_command_that_lacks_its_table_or_its_store_is_told_so(cli, night):
    assert "store has no model to take the settings from" in night(code=2).err
    night("--target", "y", "--model", "ridge", verb="train")
    assert "There is no table" in cli("retrain", "--store", "store", code=2).err


def test_a_store_of_format_2_gives_its_settings(cli):
    source = Path(__file__).with_name("format2") / "ensemble"
    shutil.copytree(source, "store")
    table(80, 0).to_csv("table.csv", index=False)
    [kept, *_] = cli("retrain", "table.csv", "--store", "store", "--dry-run").summary["notices"]
    assert "--epochs 5 --tune mlp.learning_rate=0.003..0.1:log --trials 4 --inner-folds 2 --ensemble 3" in kept
