"""Writes the fixtures of a new store format: `python tests/flows/write_stores.py built-ins|features FOLDER`.

Beside each store goes a CSV of some rows with what it predicted for them. Those of `built-ins` are kept as one archive.
"""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import pipeline

FLOWS = Path("flows")  # relative, since a manifest records the model as it was named
FEATURES = ["a", "b", "site"]
REGRESSORS = ["linear", "ridge", "lasso", "elasticnet", "forest", "boosting", "svm", "knn", "baseline", "mlp"]
BAGGED = ["auto", "tabular"]
CLASSIFIERS = ["logistic", "forest", "boosting", "svm", "knn", "baseline", "mlp", "autoencoder+logistic"]
SMALL = {
    "forest": {"forest.n_estimators": 3},
    "boosting": {"boosting.max_iter": 3, "boosting.min_samples_leaf": 5},
    "mlp": {"mlp.hidden": [4]},
    "auto": {"auto.tabular.hidden": [4], "auto.boosting.rounds": 8},
    "tabular": {"tabular.hidden": [4]},
    "xgboost": {"xgboost.n_estimators": 3},
}


def table(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 2)).round(2), columns=["a", "b"])
    frame["site"] = random.choice(["north", "south"], rows)
    frame["y"] = (3 * frame.a - frame.b**2 + random.normal(0, 0.3, rows)).round(2)
    frame["z"] = (frame.a + frame.b + random.normal(0, 0.3, rows)).round(2)
    frame["kind"] = np.array(["ant", "bee", "cat"])[np.digitize(frame.z, [-0.6, 0.6])]
    frame.loc[::9, "b"] = np.nan
    return frame


def train(store, model, rows, targets, cluster, **settings):
    path = store.with_suffix(".csv")
    rows.to_csv(path, index=False)
    settings = {"set": SMALL.get(model, {}), "epochs": 5} | settings
    pipeline.train(model, path, targets, store=store, client=cluster, **settings)


def record(store, rows):
    pipeline.load(store, trust_code=True).predict(rows).to_csv(store.with_suffix(".csv"), index=False)


def built_ins(folder, cluster):
    cases = [(model, ["y"]) for model in REGRESSORS + BAGGED] + [(model, ["kind"]) for model in CLASSIFIERS + BAGGED]
    for model, targets in [*cases, ("boosting", ["y", "z"]), ("forest", ["y", "z"])]:
        store = folder / "-".join([model, *targets])
        train(store, model, table(60, 0), targets, cluster, feature=FEATURES)
        record(store, table(12, 1)[FEATURES])


def days(count):
    """In time order, with noise that grows with `b`, a sentinel, and more towns than get a column of their own."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(count) // 2, "a": random.normal(size=count), "b": random.random(count)})
    towns = random.integers(130, size=count)
    y = 20 + 3 * frame.a + towns % 3 + random.normal(0, 0.1 + 3 * frame.b**2)
    return frame.assign(a=frame.a.mask(frame.index % 15 == 0, -200), town=[f"t{each}" for each in towns], y=y)


def features(folder, cluster):
    for write in (networks_and_trees, groups, estimators, categories, nights, inputs):
        write(folder, cluster)


def networks_and_trees(folder, cluster):
    search = {"tune": {"mlp.learning_rate": "0.003..0.1:log"}, "trials": 4, "inner_folds": 2}
    cases = {
        "ensemble": ("mlp", {"ensemble": 3, "interval": 0.8, **search}),
        "quantiles": ("mlp", {"quantiles": [0.1, 0.5, 0.9], "interval": 0.8}),
        "module": (f"{FLOWS / 'torch_models.py'}:regressor", {"set": {"regressor.width": 8}}),
        "trees": ("auto", {"set": {"auto.learner": "boosting", "auto.boosting.rounds": 8}}),
        "xgboost": ("xgboost", {}),
    }
    for name, (model, settings) in cases.items():
        train(folder / name, model, table(80, 0)[[*FEATURES, "y"]], "y", cluster, **settings)
        record(folder / name, table(12, 1)[FEATURES])


def groups(folder, cluster):
    rows = table(80, 0)[[*FEATURES, "kind"]]
    train(folder / "blend", "auto", rows, "kind", cluster, by="site")
    later = pd.concat([rows, table(6, 2).query("site == 'north'")[list(rows)]])
    pipeline.retrain(None, later, store=folder / "blend", client=cluster)  # shares the model of the south
    record(folder / "blend", table(12, 1)[FEATURES])


def estimators(folder, cluster):
    rows, new = table(80, 0)[[*FEATURES, "y"]], table(12, 1)[FEATURES]
    numbers = make_column_selector(re.compile("^[ab]$"))  # which skops cannot hold
    cases = {
        "pickled": make_pipeline(make_column_transformer((SimpleImputer(), numbers)), Ridge()),
        "wrapped": TransformedTargetRegressor(pipeline.Regressor("ridge")),
    }
    for name, estimator in cases.items():
        pipeline.train(estimator, rows, "y", store=folder / name, client=cluster)
        record(folder / name, new)
    estimator = pipeline.Regressor("tabular", hidden=[4]).fit(rows[FEATURES], rows.y)
    (folder / "regressor.pickle").write_bytes(pickle.dumps(estimator))
    new.assign(predicted=estimator.predict(new)).to_csv(folder / "regressor.csv", index=False)
    sales = pd.read_csv(FLOWS / "sales.csv")
    train(folder / "own", f"{FLOWS / 'columns.py'}:by_name", sales, "sales", cluster, time="day")
    record(folder / "own", sales[:12].drop(columns="sales"))


def categories(folder, cluster):
    """The probe of such a model has tables of categories."""
    rows = table(80, 0)[["a", "site", "y"]].astype({"site": "category"})
    rows["size"] = pd.Categorical.from_codes(rows.index % 3, [30, 10, 20], ordered=True)
    columns = make_column_transformer((OneHotEncoder(), ["site", "size"]), remainder="passthrough")
    pipeline.train(make_pipeline(columns, Ridge()), rows, "y", store=folder / "categories", client=cluster)
    record(folder / "categories", rows[:12].drop(columns="y"))


def nights(folder, cluster):
    train(folder / "nights", "auto", days(800), "y", cluster, time="day", interval=0.8)
    later = pd.concat([days(800), days(840)[800:]])
    pipeline.retrain(None, later, store=folder / "nights", client=cluster)
    later.to_parquet(folder / "nights.parquet", index=False)
    record(folder / "nights", days(860)[840:].drop(columns="y"))


def inputs(folder, cluster):
    claims = pd.read_csv(FLOWS / "claims.csv").drop(columns="tariff")
    network = f"{FLOWS / 'claims.py'}:frequency"
    train(folder / "inputs", network, claims[:200], "claims", cluster, task="regression", raw="exposure")
    record(folder / "inputs", claims[200:212].drop(columns="claims"))


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    with pipeline.start_cluster(gpus="none") as workers:
        {"built-ins": built_ins, "features": features}[sys.argv[1]](Path(sys.argv[2]), workers)
