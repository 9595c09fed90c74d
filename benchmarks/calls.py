"""Calls from Python, timed after their imports: `python -m benchmarks.calls PART TABLE TARGET BACKEND`."""

import json
import sys
import time
import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_validate
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import manyfit
from benchmarks.harness import NETWORKS

METRICS = ["neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error", "r2"]


def medians(calls, inputs):
    """The seconds of each call, taken in turns, and after a first round that does not count."""

    def seconds(call, given):
        started = time.perf_counter()
        call(given)
        return time.perf_counter() - started

    return np.median([[seconds(call, given) for call in calls] for given in inputs][1:], axis=0).tolist()


def again(table, target, backend):
    def call(seed):
        options = {"scale_target": True, "backend": backend, "gpus": "none", "seed": seed}
        manyfit.cross_validate(f"{NETWORKS}:small", table, target, **options)

    return {"seconds": medians([call], range(4))[0]}


def small(table, target, backend):
    x, ridge = table.drop(columns=target), make_pipeline(StandardScaler(), Ridge())

    def ours(seed):
        manyfit.cross_validate("ridge", table, target, folds=5, seed=seed)

    def theirs(seed):
        cross_validate(ridge, x, table[target], cv=KFold(5, shuffle=True, random_state=seed), scoring=METRICS)

    return {"from Python": medians([ours, theirs], range(10))} | one_row()


def one_row():
    """Of 33 numbers and 40 categories."""
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(500, 33))).add_prefix("n")
    x = x.join(pd.DataFrame(random.choice(list("abcdef"), (500, 40))).add_prefix("c").astype("category"))
    y, rows = x.n0 + random.normal(size=500), [x.iloc[[row]] for row in range(100)]
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        (OneHotEncoder(), make_column_selector(dtype_include="category")),
    )
    pairs = {"a dense network": ("mlp", make_pipeline(encoder, MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=2)))}
    if find_spec("lightgbm"):
        from lightgbm import LGBMRegressor

        pairs["LightGBM"] = (LGBMRegressor(verbose=-1, n_jobs=1),) * 2
    found = {}
    for name, (ours, theirs) in pairs.items():
        manyfit.train(ours, x, y, store=name)
        calls = manyfit.load(name, trust_code=True).predict, theirs.fit(x, y).predict
        found[f"one row, {name}"] = medians(calls, rows)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    part, table, *rest = sys.argv[1:]
    print(json.dumps({"again": again, "small": small}[part](pd.read_csv(table), *rest)))
