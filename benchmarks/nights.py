"""A year of nightly retraining, through `pipeline.retrain`, and what a large store costs."""

import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import pipeline
from benchmarks.harness import generated_table
from benchmarks.speed import CPU

GROUPS, HISTORY, NIGHTS, AHEAD = 50, 90, 365, 30
FEATURES = ["temperature", "price", "footfall"]
WORSE = 1.2  # the RMSE of the next days, over the current recipe's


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
    settings = {"by": "shop", "time": "day", "store": bench.folder / "year"}
    with pipeline.start_cluster(gpus="none") as cluster, warnings.catch_warnings(action="ignore"):

        def retrain(rows, **more):
            summary = pipeline.retrain("ridge", rows, "sales", client=cluster, **settings, **more)
            return summary, [each["status"] == "promoted" for each in summary.get("groups", {}).values()]

        retrain(frame[frame.day < HISTORY])
        for day in range(HISTORY, HISTORY + NIGHTS):
            today = frame[frame.day <= day]
            if day % 3 == 0:
                worse = {"ridge.alpha": _worse_alpha(frame, day)}
                seen["worse"].append(any(retrain(today, set=worse, dry_run=True)[1]))
            name, labels = _spoiled(today, day, random)
            seen[name].append(any(retrain(today.assign(sales=labels), dry_run=True)[1]))
            summary, promoted = retrain(today)
            seen["kept"] += [not each for each in promoted]
            seen["noisy"].append(bool(summary["alarm"]) or any(" new rows " in each for each in summary["warnings"]))
    for name, what, at_most in [
        ("worse", "a recipe 20% worse gets into any group", 5),
        ("kept", "a group's honest refresh is kept out", 10),
        ("scrambled", "a file of scrambled labels gets into any group", 1),
        ("multiplied", "a file with the newest labels × 100 gets into any group", 1),
        ("noisy", "a good night raises the alarm or a drift warning", 2),
    ]:
        about = f"{sum(seen[name]):,} of {len(seen[name]):,}"
        bench.report(what, about, 100 * np.mean(seen[name]), at_most=at_most, unit="%")


def _spoiled(today, day, random):
    if day % 2:
        return "multiplied", today.sales.mask(today.day == day, 100 * today.sales)
    within_shops = today.groupby("shop").sales.transform(random.permutation)
    return "scrambled", within_shops if day % 4 else random.permutation(today.sales)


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
