"""Writes the fixtures of a new store format: `python tests/flows/write_stores.py built-ins|features FOLDER`.

Beside each store goes a CSV of some rows with what it predicted for them. `built-ins` needs only the first release,
so that it can run under old libraries and old versions of manyfit.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pipeline

FLOWS = Path("flows")  # relative, since a manifest records the model as it was named
REGRESSORS = ["linear", "ridge", "lasso", "elasticnet", "forest", "boosting", "svm", "knn", "baseline", "mlp"]
CLASSIFIERS = ["logistic", "forest", "boosting", "svm", "knn", "baseline", "mlp", "autoencoder+logistic"]
SMALL = {
    "forest": {"forest.n_estimators": 3},
    "boosting": {"boosting.max_iter": 3, "boosting.min_samples_leaf": 5},
    "mlp": {"mlp.hidden": [4]},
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
    cases = [(model, ["y"]) for model in REGRESSORS] + [(model, ["kind"]) for model in CLASSIFIERS]
    for model, targets in [*cases, ("boosting", ["y", "z"]), ("forest", ["y", "z"])]:
        store = folder / "-".join([model, *targets])
        train(store, model, table(60, 0), targets, cluster, feature=["a", "b", "site"])
        record(store, table(12, 1)[["a", "b", "site"]])


def features(folder, cluster):
    rows, new = table(80, 0).drop(columns=["z", "kind"]), table(12, 1)[["a", "b", "site"]]
    search = {"tune": {"mlp.learning_rate": "0.003..0.1:log"}, "trials": 4, "inner_folds": 2}
    train(folder / "ensemble", "mlp", rows, "y", cluster, ensemble=3, interval=0.8, **search)
    train(folder / "xgboost", "xgboost", rows, "y", cluster)
    train(folder / "trees", "forest", rows, "y", cluster, by="site")
    later = pd.concat([rows, table(6, 2).query("site == 'north'")[list(rows)]])
    settings = {"by": "site", "set": SMALL["forest"], "epochs": 5, "client": cluster}
    pipeline.retrain("forest", later, "y", store=folder / "trees", **settings)  # shares the model of the south
    for name in ("ensemble", "xgboost", "trees"):
        record(folder / name, new)
    claims = pd.read_csv(FLOWS / "claims.csv").drop(columns="tariff")
    network = f"{FLOWS / 'claims.py'}:frequency"
    train(folder / "inputs", network, claims[:200], "claims", cluster, task="regression", raw="exposure")
    record(folder / "inputs", claims[200:212].drop(columns="claims"))


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    with pipeline.start_cluster(gpus="none") as workers:
        {"built-ins": built_ins, "features": features}[sys.argv[1]](Path(sys.argv[2]), workers)
