"""Saved work is reused only once a repeated fit has come out the same."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import manyfit
from pipeline.execution import cache
from tests.flows.support import MODULES, NETWORKS, grouped_table, predictions_of, regression_table, splits_of
from tests.flows.test_user_code import write

# All that shapes it is in a file that only `fit` reads. Its answer also depends on the order of its rows.
HIDDEN = """
import json, os, random
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
class Own(RegressorMixin, BaseEstimator):
    def __init__(self, more=0):
        self.more = more
    def fit(self, x, y):
        with open({folder!r} + "/fits.log", "a") as log:
            log.write("x")
        hidden = json.load(open({folder!r} + "/hidden.json"))
        self.shift_ = hidden["order"] * y[0] + hidden["noise"] * random.SystemRandom().random()
        self.ridge_ = Ridge(hidden["alpha"] + self.more).fit(x, y)
        return self
    def predict(self, x):
        return self.ridge_.predict(x) + self.shift_
def build(more=0): return Own(more)
"""
MODEL = "table.csv", "--target", "y", "--model", "m=m.py:build", "--scale"  # so that it is not fitted to find its need
CHANGED, ERRATIC = "something that it reads or imports has changed", "answers differently each time"


def hide(alpha, *, order=0, noise=0):
    write("hidden.json", json.dumps({"alpha": alpha, "order": order, "noise": noise}))


@pytest.fixture
def run(cli, table, tmp_path):
    """Runs a command on the model, and counts the `fits` that it made."""
    write("m.py", HIDDEN.format(folder=str(tmp_path)))

    def counted(verb, *flags):
        write("fits.log", "")
        done = cli(verb, *MODEL, *flags, *(("--out", "run") if verb == "cv" else ("--store", "store")))
        done.fits, done.reused = len(Path("fits.log").read_text()), done.summary["models"]["m"]["reused"]
        done.status = done.summary.get("status")
        return done

    return counted


def assert_is_ridge(table, alpha):
    x, model = table[["a", "b", "c"]], make_pipeline(StandardScaler(), Ridge(alpha))
    splits = splits_of("run", "m", len(table))
    expected = [model.fit(x.iloc[train], table.y[train]).predict(x.iloc[test]) for train, test in splits]
    np.testing.assert_allclose(predictions_of("run", "m").predicted, np.concatenate(expected))


@pytest.mark.parametrize("flags", [(), ("--ensemble", 2, "--interval", 0.8, "--inner-folds", 2)])
def test_a_run_repeats_one_fit_and_refits_all_if_that_differs(run, table, flags):
    hide(1)
    first, again = (run("cv", "--splits", 4, *flags) for _ in range(2))
    assert (again.reused, again.fits, "fitted again" in again.err) == (4, 1, False)
    hide(1.001)
    changed = run("cv", "--splits", 2, *flags)
    assert (changed.reused, changed.fits, CHANGED in changed.err) == (0, 2 + first.fits / 2, True)
    assert run("cv", "--splits", 4, *flags).reused == 2  # the other two are from before the change
    assert_is_ridge(table, 1.001)
    hide(1)
    assert run("cv", "--splits", 4, *flags).reused == 4
    assert_is_ridge(table, 1)


def test_a_change_to_one_candidate_of_a_search_is_seen(run):
    write("m.py", Path("m.py").read_text().replace('hidden["alpha"] + self.more', '[9, hidden["alpha"], 8][self.more]'))
    winners = []
    for alpha in (1, 1, 1000):
        hide(alpha)
        done = run("cv", "--tune", "build.more=[0,1,2]", "--splits", 1, "--inner-folds", 2)
        winners.append((done.summary["models"]["m"]["searches"][0]["members"][0]["build.more"], done.reused))
    assert winners == [(1, 0), (1, 1), (2, 0)]


def test_fits_that_were_never_compared_are_never_mixed(run, table):
    for alpha, row in ((1, 0), (500, 1)):
        hide(alpha)
        write("splits.csv", "split,row\n" + "".join(f"{row},{row + 2 * n}\n" for n in range(10)))
        run("cv", "--splits-file", "splits.csv")
    write("splits.csv", "split,row\n" + "".join(f"{n % 2},{n}\n" for n in range(20)))
    hide(1)
    assert run("cv", "--splits-file", "splits.csv").reused == 1
    assert_is_ridge(table, 1)


def test_a_model_that_cannot_repeat_itself_is_refitted_and_told_why(run):
    hide(1, noise=0.01)
    _, again = (run("cv", "--splits", 2) for _ in range(2))
    assert (again.reused, ERRATIC in again.err) == (0, True)
    _, again = (run("retrain") for _ in range(2))
    assert (again.status, again.summary["test"], ERRATIC in again.err) == ("promoted", "same split", True)


@pytest.mark.parametrize("model", [f"{NETWORKS}:tiny", pytest.param(f"{MODULES}:tiny", marks=pytest.mark.slow)])
def test_a_network_repeats_itself_whatever_it_was_fitted_with(cli, table, model):
    flags = "table.csv", "--target", "y", "--model", f"m={model}", "--epochs", 30, "--scale-target", "--patience", 5
    assert [cli("cv", *flags, "--splits", 9, "--out", "run").summary["models"]["m"]["reused"] for _ in range(2)] == [
        0,
        9,
    ]
    cli("train", *flags, "--store", "store")
    table.sample(frac=1, random_state=0).to_csv("table.csv", index=False)
    assert cli("retrain", *flags, "--store", "store").summary["status"] == "unchanged"


def test_a_built_ins_fits_are_keyed_on_the_release_and_the_core(cli, cluster, table, monkeypatch):
    def reused():
        flags = "--model", "mlp", "--splits", 2, "--epochs", 1, "--out", "run"
        return cli("cv", *MODEL[:3], *flags).summary["models"]["mlp"]["reused"]

    def release(version):
        cluster.client.run(
            exec, f"import pipeline.execution.inspection as module; module.__version__ = {version!r}", {}
        )

    assert [reused(), reused()] == [0, 2]
    monkeypatch.setattr(cache, "source_digest", lambda: "another")
    assert [reused(), reused()] == [0, 2]
    try:
        release("99")
        assert reused() == 0
    finally:
        release(manyfit.__version__)


def test_retrain_repeats_a_trial_whatever_the_order_of_the_rows(run, table):
    hide(1, order=0.001)
    run("train")
    table.sample(frac=1, random_state=0).to_csv("table.csv", index=False)
    again = run("retrain")
    assert (again.status, again.fits) == ("unchanged", 1)
    hide(1e6)
    refused, again = run("retrain"), run("retrain")
    assert (refused.status, refused.summary["test"], CHANGED in refused.err) == ("kept", "recipe", True)
    assert (again.status, again.fits, again.summary["alarm"]) == ("unchanged", 1, refused.summary["alarm"])
    hide(0.9)
    assert run("retrain").status == "promoted"
    expected = make_pipeline(StandardScaler(), Ridge(0.9)).fit(table[["a", "b", "c"]], table.y)
    served = manyfit.load("store", trust_code=True).predict(table).predicted
    np.testing.assert_allclose(served, expected.predict(table[["a", "b", "c"]]))


def test_a_rollback_stands_until_the_model_changes(run, cli):
    statuses = []
    for alpha in (1, 0.9):
        hide(alpha)
        statuses.append(run("retrain").status)
    cli("models", "rollback", "--store", "store")
    statuses.append(run("retrain").status)
    hide(0.8)
    assert [*statuses, run("retrain").status] == ["promoted", "promoted", "unchanged", "promoted"]


def test_a_change_is_judged_as_a_recipe_beside_new_rows_and_ends_a_search(run, table):
    search = "--tune", "build.more=[0,50]", "--inner-folds", 2, "--ensemble", 2
    hide(1)
    run("train", *search)
    for night, alpha in ((1, 1), (2, 30)):
        hide(alpha)
        pd.concat([table, regression_table(seed=1)[:night]]).to_csv("table.csv", index=False)
        done = run("retrain", *search)
        assert ("still holds" in done.err, done.summary["test"] == "recipe") == (alpha == 1, alpha != 1)
    assert done.status == "kept"


def test_under_a_sliding_window_another_build_is_still_a_new_recipe(run, tmp_path):
    write("m.py", Path("m.py").read_text().replace("Own(more)", f"Own(float(open({str(tmp_path / 'more')!r}).read()))"))
    hide(1)
    seen = []
    for night, more in enumerate(("0", "0", "60")):
        write("more", more)
        regression_table(130)[night : 120 + night].to_csv("table.csv", index=False)
        done = run("retrain")
        seen.append((done.status, done.summary.get("test"), "no saved fit can be repeated" in done.err))
    assert seen[1:] == [("promoted", "same split", True), ("kept", "recipe", False)]


def test_unchanged_groups_keep_their_models_only_while_the_model_is_the_same(run):
    frame = grouped_table({"p": 60, "q": 50, "r": 40})
    seen = []
    for night, alpha in enumerate((1, 1, 1, 0.9)):
        hide(alpha, order=0.001)
        pd.concat([frame, regression_table(seed=9)[:night].assign(shop="p")]).to_csv("table.csv", index=False)
        groups = run("retrain", "--by", "shop").summary.get("groups", {})
        seen.append([by for by, decision in groups.items() if decision["status"] == "promoted"])
    assert seen[1:] == [["p"], ["p"], ["p", "q", "r"]]


def test_every_library_is_recorded_under_its_distributions_name(cli, table, tmp_path):
    write("site/odd/__init__.py", "")
    write("site/quite_other-3.dist-info/RECORD", "odd/__init__.py,,")
    write("site/quite_other-3.dist-info/METADATA", "Name: quite-other\nVersion: 3\n")
    imports = f"import sys; sys.path.append({str(tmp_path / 'site')!r}); import odd\n"
    write("m.py", imports + HIDDEN.format(folder=str(tmp_path)))
    hide(1)
    libraries = cli("cv", *MODEL, "--splits", 1).summary["libraries"]
    assert (libraries["quite-other"], "odd" in libraries) == ("3", False)

    import yaml

    def build():
        return Ridge(yaml.safe_load("2"))

    libraries = manyfit.cross_validate(build, table, "y", splits=1).summary["libraries"]
    assert libraries["PyYAML"] == yaml.__version__
