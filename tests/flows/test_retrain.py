import json
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from dateutil.tz import gettz
from scipy import stats

import pipeline
from pipeline.cli import schedule
from pipeline.data.row_hashes import places_among
from pipeline.scoring.comparisons import SkillScore, chance_of_excess
from tests.flows.support import classification_table, grouped_table, regression_table

RETRAIN = ("retrain", "table.csv", "--target", "y", "--store", "store", "--model", "ridge")


@pytest.fixture
def retrain(cli):
    def run(frame, *flags, **options):
        frame.to_csv("table.csv", index=False)
        return cli(*RETRAIN[: -2 if "--model" in flags else None], *flags, **options).summary

    return run


def served_slope(**columns):
    rows = pd.DataFrame({"a": [0.0, 1.0], "b": 50.0, "c": -5.0, **columns})
    return np.diff(pipeline.load("store").predict(rows).predicted).item()


def scrambled(frame, column="y"):
    return frame.assign(**{column: np.random.default_rng(0).permutation(frame[column])})


def test_a_year_of_retrains_follows_the_drift_and_keeps_out_a_scrambled_month(retrain):
    months = [regression_table(100, seed=month, slope=2 + month / 2) for month in range(13)]
    statuses = []
    for month in range(1, 13):
        window = pd.concat(months[month - 1 : month + 1])
        before = served_slope() if statuses else None
        statuses.append(retrain(scrambled(window) if month == 7 else window)["status"])
        assert served_slope() == (before if month == 7 else pytest.approx(1.75 + month / 2, abs=0.25))
    assert statuses == ["promoted"] * 6 + ["kept"] + ["promoted"] * 5
    decisions = [json.loads(path.read_text()) for path in sorted(Path("store/decisions").iterdir())]
    assert [decision["status"] for decision in decisions] == statuses
    assert "the history is rewritten" in decisions[6]["reason"]
    assert decisions[5]["held_out"]["score"] < decisions[5]["current_score"]


def test_the_same_rows_in_any_order_are_unchanged_and_train_nothing(retrain):
    frame = regression_table()
    assert retrain(frame)["status"] == "promoted"
    again = retrain(frame[::-1][["y", "c", "b", "a"]])
    assert (again["status"], again["version"], again["stages"]) == ("unchanged", 1, [])
    assert retrain(scrambled(frame))["status"] == "kept"
    assert retrain(scrambled(frame))["status"] == "unchanged"


def test_a_model_that_memorises_is_judged_only_on_rows_that_it_has_not_seen(retrain):
    flags, frame = ("--model", "knn", "--set", "knn.n_neighbors=1"), regression_table(400)
    retrain(frame[:300], *flags)
    summary = retrain(frame, *flags)
    assert (summary["status"], summary["held_out"]["rows"]) == ("promoted", 50)
    assert summary["current_score"] > 0.5  # on its own training rows it makes no error at all


@pytest.mark.parametrize("new_rows", [0, 100])
def test_a_clearly_worse_model_is_kept_out_with_or_without_new_rows(retrain, new_rows):
    frame = regression_table(300)
    retrain(frame[:200])
    summary = retrain(frame[: 200 + new_rows], "--set", "ridge.alpha=150")
    assert (summary["status"], summary["version"]) == ("kept", 1)
    assert "the new recipe is worse" in summary["alarm"]


def test_what_was_rolled_back_is_not_promoted_again(cli, retrain):
    frame = regression_table(300)
    assert [retrain(frame[:rows])["version"] for rows in (100, 200)] == [1, 2]
    cli("models", "rollback", "--store", "store")
    summary = retrain(frame[:200])
    assert (summary["status"], summary["version"]) == ("unchanged", 1)
    assert retrain(frame)["version"] == 3


def test_a_column_may_be_given_up_but_the_question_may_not_change(cli, retrain):
    retrain(regression_table())
    summary = retrain(regression_table(seed=2).drop(columns="c"), "--drop", "c")
    assert summary["status"] == "promoted"
    assert any("cannot read this table" in warning for warning in summary["warnings"])
    assert retrain(regression_table(seed=3).drop(columns="a"), "--drop", "a")["status"] == "kept"
    assert "manyfit train" in cli(*RETRAIN[:3], "b", *RETRAIN[4:], code=2).err


def test_each_group_is_decided_by_itself(retrain):
    old = grouped_table({"same": 80, "drifts": 80, "spoiled": 80, "closed": 80})
    retrain(old, "--by", "shop")
    before = {shop: served_slope(shop=shop) for shop in old.shop.unique()}
    parts = {
        "drifts": regression_table(80, 9, slope=3.7),
        "spoiled": scrambled(regression_table(80, 10)),
        "new": regression_table(80, 11, slope=-4),
    }
    today = pd.concat([old[old.shop == "same"], *(part.assign(shop=shop) for shop, part in parts.items())])
    statuses = {by: each["status"] for by, each in retrain(today, "--by", "shop")["groups"].items()}
    assert statuses == {"same": "unchanged", "drifts": "promoted", "spoiled": "kept", "new": "added"}
    assert all(served_slope(shop=shop) == before[shop] for shop in ("same", "spoiled", "closed"))
    assert [served_slope(shop=shop) for shop in ("drifts", "new")] == pytest.approx([3.7, -4], abs=0.3)


@pytest.mark.slow
def test_a_scrambled_table_gets_none_of_many_small_groups_promoted_or_added(retrain):
    sizes = {f"shop {number}": 25 for number in range(30)}
    retrain(grouped_table(sizes), "--by", "shop")
    summary = retrain(scrambled(grouped_table(sizes | {"new": 25}, seed=100)), "--by", "shop")
    assert (summary["status"], summary["version"]) == ("kept", 1)
    assert "looks spoiled" in summary["groups"]["new"]["reason"]


def test_a_strong_lead_on_few_rows_is_likely():
    baseline = np.array([0.1, 9.0, 1.0, 0.4])
    assert stats.ttest_rel(baseline, baseline / 50, alternative="greater").pvalue > 0.1
    assert SkillScore.of(baseline / 50, baseline).is_likely
    assert not SkillScore.of(baseline[::-1] * 0.9, baseline).is_likely


def test_another_metric_is_not_mistaken_for_a_smaller_lead(retrain):
    frame = regression_table(400)
    retrain(frame[:398])
    assert retrain(frame, "--metric", "mae")["status"] == "promoted"


def test_one_new_day_is_held_out_whole(retrain):
    frame = regression_table(300).assign(day=np.arange(300) // 30)
    retrain(frame[:270], "--time", "day")
    summary = retrain(frame, "--time", "day")
    assert (summary["status"], summary["held_out"]["rows"]) == ("promoted", 30)
    assert "neither trained on" in summary["reason"]


def test_new_rows_of_a_known_group_are_not_unseen(retrain):
    frame = regression_table(300).assign(patient=np.r_[np.arange(280) % 20, [20] * 20])
    retrain(frame[:200], "--group", "patient")
    assert "on 20 rows that neither trained on" in retrain(frame, "--group", "patient")["reason"]


def test_a_version_describes_the_models_that_it_serves(cli, retrain):
    old = grouped_table({"spoiled": 80, "same": 80})
    retrain(old, "--by", "shop", "--model", "mlp", "--epochs", 30)
    today = pd.concat([scrambled(old[:80]), old[80:], regression_table(80, 11).assign(shop="new")])
    groups = retrain(today, "--by", "shop")["groups"]
    assert [groups[by]["status"] for by in ("new", "same", "spoiled")] == ["added", "promoted", "kept"]
    version = cli("models", "list", "--store", "store").summary["versions"][-1]
    squares = [groups[by]["held_out"]["score"] ** 2 for by in ("new", "same")]
    assert version["scores"]["ridge"]["rmse"] == pytest.approx(np.mean(squares) ** 0.5)
    assert "keras" in version["libraries"]


def test_damage_is_reported_with_a_remedy_that_works(cli, retrain):
    retrain(regression_table())
    Path("store/decisions/000001 (copy).json").touch()
    Path("store/decisions/000001.json").write_text("{")
    regression_table(seed=1).to_csv("table.csv", index=False)
    assert "remove that file" in cli(*RETRAIN, code=2).err
    Path("store/decisions/000001.json").unlink()
    assert cli(*RETRAIN).summary["version"] == 2
    Path("store/packs/000002/histories.bin").write_text("torn")
    assert "damaged" in cli(*RETRAIN, code=2).err


@pytest.mark.slow
def test_memory_stays_flat_over_fifty_retrains(cluster, retrain):
    def megabytes_after(seeds):
        for seed in seeds:
            retrain(regression_table(200, seed), "--model", "mlp", "--epochs", 3)
        workers = cluster.client.run(lambda: psutil.Process().memory_info().rss).values()
        return np.array([psutil.Process().memory_info().rss, *sorted(workers)]) / 1e6

    warm = megabytes_after(range(15))
    assert (megabytes_after(range(15, 65)) - warm).max() < 50


def test_a_class_may_come(cli):
    flags = ("retrain", "table.csv", "--target", "kind", "--model", "logistic", "--store", "store")
    statuses = []
    for seed, change in enumerate(
        [lambda f: f[f.kind != "ant"], lambda f: f.drop(f.index[30::3]), lambda f: scrambled(f, "kind")]
    ):
        change(classification_table(300, seed)).to_csv("table.csv", index=False)
        statuses.append(cli(*flags).summary["status"])
    assert statuses == ["promoted", "promoted", "kept"]
    answer = pipeline.load("store").predict(frame := classification_table(seed=5))
    assert set(answer.predicted) == set(frame.kind)


def test_cron_outlives_a_failed_round(cli, table, monkeypatch):
    def three_nights(cron, announce):
        yield
        Path("table.csv").unlink()
        yield
        regression_table(seed=1).to_csv("table.csv", index=False)
        yield

    monkeypatch.setattr(schedule, "rounds", three_nights)
    done = cli(*RETRAIN, "--cron", "0 3 * * *", as_json=False)
    assert "This round failed: There is no file" in done.err
    assert pipeline.load("store").version == 2


def test_rounds_begin_at_once_and_then_keep_the_schedule():
    clock = [datetime(2026, 1, 1, 12)]
    rounds = schedule.rounds(
        "0 3 * * *", len, lambda: clock[-1], lambda s: clock.append(clock[-1] + timedelta(seconds=s))
    )
    assert [clock[-1] for _ in islice(rounds, 3)] == [clock[0], datetime(2026, 1, 2, 3), datetime(2026, 1, 3, 3)]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2026-10-24 12:00", ["10-24 12:00", "10-25 00:30", "10-26 01:30"]),  # 02:30 comes twice in Berlin
        ("2026-10-25 01:10", ["10-25 01:10", "10-26 01:30"]),  # at the second 02:10
        ("2026-03-28 12:00", ["03-28 12:00", "03-29 01:00", "03-30 00:30"]),  # there is no 02:30
    ],
)
def test_a_round_comes_once_in_the_night_when_the_clocks_change(start, expected):
    clock, started = [datetime.fromisoformat(f"{start}Z")], []

    def wait(seconds):
        clock.append(clock[-1] + timedelta(seconds=seconds))

    rounds = schedule.rounds("30 2 * * *", len, lambda: clock[-1].astimezone(gettz("Europe/Berlin")), wait)
    for _ in islice(rounds, len(expected)):
        started.append(f"{clock[-1]:%m-%d %H:%M}")
        wait(40 * 60)
    assert started == expected


def test_equal_rows_are_counted():
    assert places_among(np.array([7, 5, 7, 9, 7], "u8"), np.array([5, 7, 7], "u8")).tolist() == [1, 0, 2, -1, -1]


def test_the_paired_test_is_scipys():
    differences = np.random.default_rng(0).normal(0.3, 1, 25)
    assert chance_of_excess(differences) == pytest.approx(
        stats.ttest_1samp(differences, 0, alternative="greater").pvalue
    )
