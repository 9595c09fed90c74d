"""A year of nightly retraining, through `pipeline.retrain`, and what a large store costs."""

import warnings
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import pipeline
from benchmarks.harness import generated_table
from benchmarks.speed import CPU
from benchmarks.spoiling import SPOILED, SPOILED_KINDS, SPOILED_RARE

GROUPS, HISTORY, NIGHTS, AHEAD = 50, 90, 365, 30
FEATURES = ["temperature", "price", "footfall"]
WORSE = 1.2  # the RMSE of the next days, over the current recipe's
WORSE_RECIPE, KEPT_OUT = "a recipe 20% worse gets into any group", "an honest refresh is kept out"
FALSE_ALARM, ROUNDED = "a good night raises the alarm", "rounded old rows are refused, or taken for new"
AT_MOST = {WORSE_RECIPE: 5, KEPT_OUT: 10, FALSE_ALARM: 2, ROUNDED: 2}  # per cent. For a spoiled table, 1


def drifting_shops(seed=0):
    """Shops of very different sizes, whose levels and slopes wander. The weather and some days' luck are common."""
    random, days = np.random.default_rng(seed), np.arange(HISTORY + NIGHTS + AHEAD)
    weather = 12 - 10 * np.cos(2 * np.pi * (days + 20) / 365) + random.normal(0, 3, len(days))
    luck, shops = random.normal(0, 2, len(days)), []
    for number in range(GROUPS):
        x = random.normal([0, 10, 500], [2, 1, 80], (len(days), 3)) + np.outer(weather, [1, 0, 0])
        slopes = random.normal([1, -8, 0.1], [0.5, 2, 0.03]) * (1 + random.normal(0, 0.01, (len(days), 3)).cumsum(0))
        level = 100 + random.normal(0, 0.3, len(days)).cumsum()
        y = level + ((x - [12, 10, 500]) * slopes).sum(axis=1) + luck + 4 * random.standard_t(5, len(days))
        rows = pd.DataFrame(x, columns=FEATURES).assign(sales=y * random.lognormal(0, 1))
        shops.append(rows.assign(day=days, shop=f"shop {number}"))
    return pd.concat(shops).sort_values("day", kind="stable").reset_index(drop=True)


def year(bench):
    """365 nights of 50 drifting groups, at one row a night. Each bad file or recipe is tried in a dry run"""
    frame, seen, random = drifting_shops(), defaultdict(list), np.random.default_rng(1)
    with _nightly(bench.folder / "year", "ridge", frame[frame.day < HISTORY], "sales") as retrain:
        for day in range(HISTORY, HISTORY + NIGHTS):
            today = frame[frame.day <= day]
            if day % 3 == 0:
                worse = {"ridge.alpha": _worse_alpha(frame, day)}
                seen[WORSE_RECIPE].append(any(retrain(today, set=worse, dry_run=True).promoted))
            for name, spoil in list(SPOILED.items())[day % 3 :: 3]:
                seen[name].append(any(retrain(spoil(today, today.day == day, random), dry_run=True).promoted))
            if day % 3 == 1:
                summary = retrain(today.assign(invoice=1.2 * today.sales), dry_run=True).summary
                seen["a new column that leaks"].append(not summary["columns"]["invoice"].startswith("left out"))
            if day % 3 == 2:
                rounded = retrain(today.round(2).astype(dict.fromkeys(FEATURES, "float32"))[::-1], dry_run=True)
                seen[ROUNDED].append(not all(rounded.promoted) or rounded.summary["live"]["rows"] != GROUPS)
            _honest_night(retrain(today), seen)
    _report(bench, seen)


def year_of_classes(bench):
    """365 nights of one logistic model, at 50 rows a night, of which 3% are in a rare class"""
    random, days = np.random.default_rng(0), np.repeat(np.arange(HISTORY + NIGHTS), GROUPS)
    x = random.normal(size=(len(days), 6))
    slopes = 1 + random.normal(0, 0.01, (HISTORY + NIGHTS, 2)).cumsum(axis=0)[days]
    is_bad = random.random(len(days)) < expit(0.8 * slopes[:, 0] * x[:, 0] - 3.8)
    is_high = random.random(len(days)) < expit(4 * slopes[:, 1] * x[:, 1])
    frame = pd.DataFrame(x).add_prefix("x").assign(day=days)
    seen = defaultdict(list)
    for name, labels, spoils in [
        ("rare", np.where(is_bad, "yes", "no"), SPOILED_RARE),
        ("kinds", np.select([is_bad, is_high], ["bad", "high"], "low"), SPOILED_KINDS),
    ]:
        table = frame.assign(kind=labels)
        with _nightly(bench.folder / name, "logistic", table[days < HISTORY], "kind", by=None) as retrain:
            for day in range(HISTORY, HISTORY + NIGHTS):
                today = table[days <= day]
                for what, spoil in list(spoils.items())[day % 3 :: 3]:
                    seen[what].append(any(retrain(spoil(today, today.day == day, random), dry_run=True).promoted))
                _honest_night(retrain(today), seen)
    _report(bench, seen)


class Night(NamedTuple):
    summary: dict
    promoted: list[bool]  # by group


@contextmanager
def _nightly(store, model, first, target, by="shop"):
    """Trains on the `first` table, and gives a `retrain` that takes all else from the store."""
    with pipeline.start_cluster(gpus="none"), warnings.catch_warnings(action="ignore"):
        pipeline.train(model, first, target, store=store, by=by, time="day")

        def retrain(rows, **more):
            summary = pipeline.retrain(None, rows, store=store, **more)
            return Night(
                summary, [each["status"] == "promoted" for each in summary.get("groups", {"": summary}).values()]
            )

        yield retrain


def _honest_night(night, seen):
    seen[KEPT_OUT] += [not each for each in night.promoted]
    seen[FALSE_ALARM].append(bool(night.summary["alarm"]))


def _report(bench, seen):
    for name, outcomes in seen.items():
        what = name if name in AT_MOST else f"gets in: {name}"
        about = f"{sum(outcomes):,} of {len(outcomes):,}"
        bench.report(what, about, 100 * np.mean(outcomes), at_most=AT_MOST.get(name, 1), unit="%")


def _worse_alpha(frame, day):
    """By the closed form of ridge regression, and the mean over shops."""
    shops = []
    for _, rows in frame[frame.day <= day + AHEAD].groupby("shop"):
        x, y, past = rows[FEATURES].to_numpy(), rows.sales.to_numpy(), (rows.day <= day).to_numpy()
        x, y = (x - x[past].mean(axis=0)) / x[past].std(axis=0), y - y[past].mean()
        shops.append((x[past].T @ x[past], x[past].T @ y[past], x[~past], y[~past]))

    def errors(alpha):
        return np.array([np.linalg.norm(x @ np.linalg.solve(xx + alpha * np.eye(3), xy) - y) for xx, xy, x, y in shops])

    return brentq(lambda alpha: np.mean(errors(alpha) / errors(1)) - WORSE, 1, 1e5)


def large_stores(bench):
    """Ridge for each of many groups of 50 rows: a retrain with 1% of 20,000 changed"""

    def run(verb, groups, store, changed=0):
        rows = generated_table(groups * 50).assign(shop=np.arange(groups * 50) // 50)
        new = generated_table(changed, seed=1).assign(shop=np.arange(changed) * (groups // max(changed, 1)))
        pd.concat([rows, new]).to_parquet(bench.folder / "groups.parquet", index=False)
        flags = "--target", "strength", "--by", "shop", "--model", "ridge", "--store", store
        seconds = bench.manyfit(verb, "groups.parquet", *flags, *CPU).seconds
        return seconds, sum(file.stat().st_size for file in (bench.folder / store).rglob("*") if file.is_file())

    run("train", 2, "few")
    start_up = run("retrain", 2, "few", changed=1)[0]
    (full, size), (part, later) = run("train", 20_000, "many"), run("retrain", 20_000, "many", changed=200)
    about = f"{part:.1f} s and {full:.1f} s, of which {start_up:.1f} s start-up"
    bench.report(
        "time, of the full training's", about, 100 * (part - start_up) / (full - start_up), at_most=10, unit="%"
    )
    about = f"{(later - size) / 1e6:.2f} MB on {size / 1e6:.1f} MB"
    bench.report("disk, of the full training's", about, 100 * (later / size - 1), at_most=3, unit="%")
