"""The normal night, on which each group has one new row: what gets in, and what the operator is told."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import pipeline
from tests.flows.support import classification_table, regression_table

CITIES = [f"city {number}" for number in range(8)]
RETRAIN = ("retrain", "table.csv", "--target", "y", "--by", "city", "--store", "store")
OWN = """
from sklearn.linear_model import Ridge

def model():
    return Ridge({})
"""


def until(day):
    parts = [regression_table(200, seed).assign(day=range(200), city=city) for seed, city in enumerate(CITIES)]
    return pd.concat(parts).query("day < @day").sort_values("day", kind="stable").reset_index(drop=True)


@pytest.fixture(params=[("--time", "day"), pytest.param(("--drop", "day"), marks=pytest.mark.slow)], ids=["time", "no"])
def night(cli, request):
    def run(frame, *flags, model="ridge", **options):
        frame.to_csv("table.csv", index=False)
        return cli(*RETRAIN, *request.param, "--model", model, *flags, **options)

    return run


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_new_rows_get_in_and_a_worse_recipe_does_not(cli, night):
    night(until(100))
    refused = night(until(101), "--set", "ridge.alpha=12", "--strict", code=3)
    assert (refused.summary["status"], refused.summary["test"], refused.summary["version"]) == ("kept", "recipe", 1)
    assert "pooled over 8 groups" in refused.err
    assert night(until(101), "--set", "ridge.alpha=12", "--strict", code=3).summary["status"] == "unchanged"

    good = night(until(101), "--strict", "--quiet", as_json=False)
    assert good.out == good.err == ""
    *_, last = decisions = cli("models", "history", "--store", "store").summary["decisions"]
    assert [each["status"] for each in decisions] == ["promoted", "kept", "unchanged", "promoted"]
    assert {(each["status"], each["test"]) for each in last["groups"].values()} == {("promoted", "same split")}
    listed = cli("models", "list", "--store", "store").summary["versions"][-1]
    assert listed["scores"]["ridge"]["rmse"] == last["models"]["ridge"]["metrics"]["rmse"]["mean"]
    assert night(until(102), "--set", "ridge.alpha=0.5", "--strict").summary["status"] == "promoted"


@pytest.mark.slow
def test_edited_code_is_compared_without_running_the_old(night):
    statuses = []
    for day, alpha in enumerate([1, 12, 0.5], 100):
        Path("mine.py").write_text(OWN.format(alpha))
        statuses.append(night(until(day), model="mine.py:model").summary["status"])
    assert statuses == ["promoted", "kept", "promoted"]


def test_a_spoiled_table_raises_the_alarm_and_a_dry_run_writes_nothing(night):
    assert night(until(100), "--dry-run").summary["status"] == "promoted"
    assert not Path("store").exists()
    night(until(100))
    frame, before = until(101), files_in("store")
    assert night(frame, "--dry-run").summary["status"] == "promoted"
    for y in (
        frame.y.mask(frame.day == 100, 100 * frame.y),
        np.random.default_rng(0).permutation(frame.y),
        frame.y / 100,
    ):
        ran = night(frame.assign(y=y), "--dry-run", "--quiet")
        assert (ran.summary["status"], ran.summary["test"]) == ("kept", "table")
        assert "Warning: The table looks spoiled" in ran.err
    assert files_in("store") == before

    one = night(frame.assign(y=frame.y.mask(frame.index == len(frame) - 1, 2500))).summary
    assert [by for by, each in one["groups"].items() if each["status"] == "kept"] == ["city 7"]
    assert "'y' = 2500" in one["alarm"]


def test_lost_repeated_and_wild_rows_raise_the_alarm(night):
    night(until(100))
    frame = until(101)
    for spoiled, words in (
        (frame[frame.day > 90], "only 10 rows are left"),
        (pd.concat([frame, frame]), "100 of the 100 rows that the current model saw are now repeated"),
        (frame.assign(a=frame.a.mask(frame.index == len(frame) - 1, 9000)), "'a' = 9000"),
    ):
        assert words in night(spoiled, "--dry-run", "--strict", code=3).summary["alarm"]
    assert "lacks 7 of the 8 stored groups" in night(frame[frame.city == "city 0"], "--strict").err


def test_a_column_in_other_units_or_newly_empty_is_named_and_a_season_is_not(cli, night):
    frame = until(100)
    night(frame.assign(c=frame.c.mask(frame.index % 10 == 0)))
    predict = "predict", "new.csv", "--store", "store", "--out", "out.csv"
    frame.assign(b=frame.b + 60).to_csv("new.csv", index=False)
    assert cli(*predict).summary["warnings"] == []
    frame.assign(b=frame.b * 1000, c=np.nan).to_csv("new.csv", index=False)
    far, empty = cli(*predict).summary["warnings"]
    assert ("'b'" in far, "'a'" in far, "empty in 'c'" in empty) == (True, False, True)
    with pytest.warns(UserWarning, match="'b' has values such as"):
        pipeline.load("store").predict(frame.assign(b=frame.b / 1000))


def test_quiet_repeats_no_warning_that_the_current_version_had(night):
    def with_a_young_city(day):
        return until(day).query("city != 'city 0' or day > 97").assign(twice=lambda rows: 2 * rows.y)

    assert "nearly copies" in night(with_a_young_city(100), "--quiet").err
    ran = night(with_a_young_city(101), "--quiet")
    assert (ran.err, len(ran.summary["warnings"])) == ("", 2)


def test_quiet_knows_a_warning_by_its_facts_however_it_is_worded(night, monkeypatch):
    def spelled(day, *columns):
        rows = until(day)
        return rows.assign(**{name: np.where(rows.day % 2, "tea", "Tea") for name in columns})

    assert "'Tea', 'tea' as separate" in night(spelled(100, "kind"), "--quiet").err
    monkeypatch.setattr("pipeline.data.features.quoted_list", " and ".join)
    ran = night(spelled(101, "kind"), "--quiet")
    assert (ran.err, ["Tea and tea as separate" in each for each in ran.summary["warnings"]]) == ("", [True])
    assert "'another'" in night(spelled(102, "kind", "another"), "--quiet", "--feature=").err


def test_a_lost_current_is_damage_that_rollback_mends(cli, night):
    night(until(100))
    night(until(101))
    Path("store/current").unlink()
    assert "models rollback" in night(until(102), code=2).err
    assert cli("models", "rollback", "--store", "store").summary["version"] == 2


@pytest.mark.parametrize("as_array", [False, True])
def test_retrain_from_python(tmp_path, as_array):
    frame = regression_table(300)

    def retrain(rows, alpha=1, **settings):
        x = rows[list("abc")].to_numpy() if as_array else rows[list("abc")]
        return pipeline.retrain(Ridge(alpha), x, rows.y.to_numpy(), store=tmp_path / "s", **settings)

    assert [retrain(rows)["status"] for rows in (frame[:200], frame[:200], frame[1:201])] == [
        "promoted",
        "unchanged",
        "promoted",
    ]
    with pytest.raises(pipeline.RunError, match="new recipe is worse"), pytest.warns(UserWarning, match="recipe"):
        retrain(frame[1:202], alpha=50, strict=True)
    assert retrain(frame)["held_out"]["rows"] == 50


@pytest.mark.slow
def test_a_worse_classifier_is_kept_out_on_a_night_of_one_row(cli):
    statuses = []
    for rows, strength in ((300, 1), (301, 1e-3), (301, 1)):
        classification_table(301).head(rows).to_csv("table.csv", index=False)
        model = "--model", "logistic", "--set", f"logistic.C={strength}", "--metric", "log_loss"
        statuses.append(cli("retrain", "table.csv", "--target", "kind", *model, "--store", "store").summary["status"])
    assert statuses == ["promoted", "kept", "promoted"]
    assert json.loads(Path("store/versions/000002/manifest.json").read_text())["data"]["rows"] == 301
