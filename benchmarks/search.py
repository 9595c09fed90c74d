"""Nested searches: their speed beside Optuna's, their accuracy, and whether scores and intervals are honest."""

import json

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import pipeline
from benchmarks.speed import CPU

HIDDEN = [[units] * layers for layers in (1, 2, 3) for units in (32, 64, 128)]
SPACE = {"mlp.hidden": json.dumps(HIDDEN), "mlp.dropout": "0.0..0.3", "mlp.learning_rate": "3e-4..1e-2:log"}
_TABLES = 40  # in each simulation


def workload_e(bench):
    """E: a search of 40 trials on 5 inner folds, inside each of 5 folds, for mlp with 100 epochs"""
    flags = [word for name, space in SPACE.items() for word in ("--tune", f"{name}={space}")]
    ours, untuned = (bench.cv("mlp", *own, "--epochs", 100, *CPU) for own in (flags, ("--folds", 5)))
    bench.report(f"manyfit, engine {ours.model['engine']}", f"{ours.seconds:.1f} s")
    about = f"RMSE {ours.rmse:.2f}, and {untuned.rmse:.2f} untuned"
    bench.report("tuned, against untuned on the same folds", about, ours.rmse / untuned.rmse, at_most=1)
    timed = 6
    peer = bench.peer(fits=timed, of=5 * (40 * 5 + 1), hidden=HIDDEN, epochs=100)
    about = f"{peer.seconds:,.0f} s, scaled up from {timed} fits"
    bench.report("Optuna over model.fit", about, peer.seconds / ours.seconds, at_least=220)


def tuned(bench):
    """mlp --tune auto --ensemble 10, on D's splits"""
    splits = ("--splits-file", bench.splits_file) if bench.splits_file else ("--splits", 20, "--test-size", 0.1)
    ours, untuned = bench.cv("mlp", "--tune", "auto", "--ensemble", 10, *splits, *CPU), bench.cv("mlp", *splits, *CPU)
    target = {"at_most": 4.4} if bench.splits_file else {}
    bench.report("RMSE", f"{untuned.rmse:.2f} untuned", ours.rmse, unit="", **target)
    bench.report("time", "", ours.seconds, at_most=600, unit=" s")


def honesty(bench):
    """Simulated tables: the tuned score on pure noise, and the coverage of 90% intervals"""
    with pipeline.start_cluster(gpus="none") as cluster:
        nested, best = np.transpose([_on_noise(seed, cluster) for seed in range(_TABLES)])
        for name, scores, target in (("tuned", nested, {"at_most": 2}), ("best trial's", best, {"at_least": 4})):
            error = scores.std(ddof=1) / np.sqrt(len(scores))
            about = f"{scores.mean():.1%} ± {error:.1%}, {len(scores)} tables"
            bench.report(f"{name} accuracy, from chance", about, abs(scores.mean() - 0.5) / error, unit=" SE", **target)
        for model, settings in {"ridge": {}, "knn": {"tune": "auto", "trials": 8}, "mlp": {"ensemble": 3}}.items():
            covered = 100 * np.array([_coverage(model, seed, cluster, settings) for seed in range(_TABLES)])
            about = f"± {covered.std(ddof=1) / np.sqrt(_TABLES):.1f}%, {_TABLES} tables"
            for target in ({"at_least": 88}, {"at_most": 93}):
                bench.report(f"coverage of {model} {settings or ''}", about, covered.mean(), unit="%", **target)


def _on_noise(seed, cluster):
    """Chance is exactly a half only if the two sides' labels are independent: drawn one by one, and not stratified."""
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(120, 5)), random.choice(["no", "yes"], 120)
    settings = {"tune": "auto", "trials": 16, "metric": "accuracy", "cv": KFold(3), "seed": seed}
    found = pipeline.cross_validate("knn", x, y, client=cluster, **settings)
    return found.scores.accuracy.mean(), found.trials.groupby("split").score.max().mean()


def _coverage(model, seed, cluster, settings):
    """Trained on 200 rows, with skewed noise that grows with a feature."""
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.normal(size=(700, 4))).add_prefix("x_")
    y = np.sin(2 * x.x_0) + x.x_1 + (0.3 + 0.3 * x.x_2.abs()) * random.gumbel(size=len(x))
    sides = [(np.arange(200), np.arange(200, 700))]
    found = pipeline.cross_validate(model, x, y, cv=sides, interval=0.9, seed=seed, client=cluster, **settings)
    return found.scores.coverage.item()
