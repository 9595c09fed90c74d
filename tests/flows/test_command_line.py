"""The command line as people really use it: repeated flags, odd paths, pipes and Ctrl-C."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import pipeline
from pipeline.base.messages import nearest
from tests.flows.support import ROOT, command, grouped_table

TRAIN = ("train", "table.csv", "--target", "y", "--model", "linear")


def test_by_combines_and_other_repeats_are_pointed_out(cli):
    frame = grouped_table({"a": 40, "b": 40}).assign(item=["p", "q"] * 40)
    frame.to_csv("table.csv", index=False)
    repeats = ("--seed", 1, "--seed", 2, "--no-scale", "--scale", "--metric", "mae", "--metric", "mae")
    repeats += ("--set", "linear.fit_intercept=false", "--set", "linear.fit_intercept=true")
    summary = cli(*TRAIN, "--by", "shop", "--by", "item", *repeats, "--store", "store").summary
    repeated = sorted(warning.split()[0] for warning in summary["warnings"] if "Only the last" in warning)
    assert repeated == ["--scale", "--seed", "--set"]
    predicted = pipeline.load("store").predict(frame).predicted
    for _, part in frame.groupby(["shop", "item"]):
        x = part[["a", "b", "c"]]
        np.testing.assert_allclose(predicted[part.index], LinearRegression().fit(x, part.y).predict(x))


def test_a_store_remembers_missing_codes(cli, table):
    table.assign(b=table.b.where(table.index % 10 > 0, -200)).to_csv("table.csv", index=False)
    cli(*TRAIN, "--missing", -200, "--store", "store")
    assert cli("retrain", *TRAIN[1:], "--store", "store").summary["status"] == "unchanged"
    rows = pd.DataFrame({"a": 0, "b": [-200, np.nan], "c": -5})
    assert pipeline.load("store").predict(rows).predicted.nunique() == 1


def test_a_tilde_is_the_home_folder(cli, table, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path / "home"))
    pipeline.train("ridge", table, "y", store="~/m")
    assert pipeline.load("~/m").version == cli("models", "list", "--store=~/m").summary["current"] == 1
    assert ((tmp_path / "home/m").is_dir(), Path("~").exists()) == (True, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--store", "s", "--skip-rows", "9" * 30), "--skip-rows should be less"),
        (("--store", "s", "--batch-size", "9" * 30), "--batch-size should be less"),
        (("--store", "s" * 300), "longer than the file system allows"),
        (("--store", "new/" + "s" * 300), "longer than the file system allows"),
    ],
)
def test_an_outsize_value_gets_a_message(cli, table, flags, words):
    assert words in cli(*TRAIN, *flags, code=2).err


def test_a_manifest_that_lacks_any_key_is_damage_or_harmless(cli, table):
    cli(*TRAIN, "--store", "store")
    path = Path("store/versions/000001/manifest.json")
    whole = json.loads(path.read_text())
    for key in whole:
        path.write_text(json.dumps({name: value for name, value in whole.items() if name != key}))
        harmless = key in ("previous", "kinds", "trained", "warnings", "warning_keys", "parameters", "split_by")
        harmless = harmless or key in ("given", "columns", "nights")
        assert ("damaged" in cli("models", "list", "--store", "store", as_json=False).out) != harmless
        cli("retrain", *TRAIN[1:], "--store", "store", code=0 if harmless else 2)


def test_only_a_slip_gets_a_suggestion():
    assert nearest("offset", ["set", "seed"]) == "Choose from 'set', 'seed'."
    assert [nearest(name, ["mlp", "splits"]) for name in ("mpl", "n_splits")] == [
        "Did you mean 'mlp'?",
        "Did you mean 'splits'?",
    ]


@pytest.mark.processes
@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize("redirection", ["2>&1 | head -1", "--json >&- 2>log"])
def test_training_goes_on_when_nobody_reads_its_output(cluster, table, tmp_path, redirection):
    arguments = [
        sys.executable,
        "-m",
        "pipeline",
        *TRAIN,
        "--store",
        "store",
        "--scheduler",
        cluster.client.scheduler.address,
    ]
    line = f"{shlex.join(arguments)} {redirection}"
    subprocess.run(line, shell=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=100)
    assert pipeline.load(tmp_path / "store").version == 1


INTERRUPTED = """
import runpy, signal, sys
class Interrupter:
    def find_spec(self, name, *rest):
        if name == "{}":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("pipeline", run_name="__main__")
"""


@pytest.mark.processes
@pytest.mark.parametrize("module", ["pipeline.base.role", "typer", "pydantic"])
def test_ctrl_c_during_the_first_imports_is_quiet(tmp_path, module):
    assert command("-c", INTERRUPTED.format(module), "cv", cwd=tmp_path, code=130).stderr == "Interrupted.\n"
