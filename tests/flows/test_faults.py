"""Runs that are killed, interrupted or let down by their model. Each has a cluster of its own."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from pipeline.errors import RunError
from pipeline.execution.planner import Planner
from pipeline.execution.queues import Queues
from pipeline.execution.session import Observer, Session
from pipeline.flows import start
from pipeline.models.chain import parse_chain
from pipeline.spec.settings import Retrain
from tests.cluster.support import alive, eventually, python
from tests.flows.support import ESTIMATORS, command, grouped_table, scores_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

SLOW = ("table.csv", "--target", "y", "--model", f"m={ESTIMATORS}:troubled", "--set", "troubled.seconds=0.1")
CV = ("-m", "pipeline.flows.cv")
OWN = ("--gpus", "none", "--cpu-workers", 2, "--dashboard", "none", "--json")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def saved_bytes(run):
    return sum(path.stat().st_size for path in run.glob("fits.sqlite*"))


def wait_for_more_fits(run, process):
    for line in process.stderr:
        if line.startswith("Models:"):
            break
    before = saved_bytes(run)
    assert eventually(lambda: saved_bytes(run) > before + 30_000)
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.processes
def test_a_run_that_is_interrupted_killed_and_loses_a_worker_ends_as_an_undisturbed_one(cli, table, tmp_path):
    flags = (*CV, *SLOW, "--splits", 130, "--out", "run", *OWN)
    with python(*flags, cwd=tmp_path, **PIPES) as driver:
        children = wait_for_more_fits(tmp_path / "run", driver)
        driver.send_signal(signal.SIGTERM)
        saved = int(re.search(r"(\d+) fits are saved. To resume.* --out run", driver.communicate(timeout=30)[1])[1])
        assert (driver.returncode, alive(children)) == (143, [])

    with python(*flags, cwd=tmp_path, **PIPES) as driver:
        children = wait_for_more_fits(tmp_path / "run", driver)
        driver.kill()
        assert eventually(lambda: not alive(children))

    with python(*flags, cwd=tmp_path, **PIPES) as driver:
        children = wait_for_more_fits(tmp_path / "run", driver)
        children[-1].kill()  # the deepest, which is a worker
        out, err = driver.communicate(timeout=120)
    assert driver.returncode == 0, err
    assert saved < int(re.search(r'"reused": (\d+)', out)[1]) < 130

    undisturbed = cli("cv", *SLOW[:5], "--splits", 130).summary["run"]
    assert scores_of(tmp_path / "run", "m").equals(scores_of(undisturbed, "m"))


@pytest.mark.processes
@pytest.mark.parametrize(("trouble", "words"), [("crash", "Segmentation fault"), ("hang", "--fit-timeout")])
def test_a_fit_that_crashes_or_hangs_fails_by_name_while_the_others_finish(tmp_path, trouble, words):
    frame = grouped_table({"sound": 30, "cursed": 30, "well": 30})
    frame.loc[frame.shop == "cursed", "y"] = 999
    frame.to_csv(tmp_path / "table.csv", index=False)
    flags = (*SLOW[:5], "--set", f"troubled.trouble={trouble}", "--by", "shop", "--splits", 1, "--fit-timeout", 3)
    flags += ("--raw", "y")
    summary = command(*CV, *flags, *OWN, cwd=tmp_path, code=1).summary
    scores = scores_of(tmp_path / summary["run"], "m").set_index("by")
    assert words in scores.error["cursed"]
    assert scores.r2[["sound", "well"]].min() > 0.5


@pytest.mark.slow
def test_every_flow_runs_on_a_scheduler_and_workers_that_share_no_folder_with_it(table, tmp_path):
    (tmp_path / "model.py").write_text("from parts import make\ndef build(): return make()")
    (tmp_path / "parts.py").write_text("from sklearn.linear_model import Ridge\ndef make(): return Ridge()")
    (there := tmp_path / "elsewhere").mkdir()
    quiet = {"cwd": there, "stderr": subprocess.DEVNULL}
    local = (
        "--host",
        "127.0.0.1",
        "--dashboard-address",
        "127.0.0.1:0",
        "--no-dashboard",
        "--scheduler-file",
        "s.json",
    )
    with python("-m", "dask", "scheduler", "--port", 0, *local, **quiet):
        address = eventually(
            lambda: (there / "s.json").exists() and re.search(r"tcp://[\d.:]+", (there / "s.json").read_text())
        )[0]
        remote = ("--scheduler", address, "--gpus", "none", "--json")
        with python("-m", "pipeline", "cluster", "--model", "ridge", *remote, stdout=subprocess.PIPE, **quiet) as host:
            assert address in host.stdout.readline()
            fitting = ("table.csv", "--target", "y", "--model", "m=model.py:build", *remote)
            scores = command(*CV, *fitting, "--splits", 3, cwd=tmp_path).summary["models"]["m"]["metrics"]
            command("-m", "pipeline.flows.train", *fitting, "--store", "store", cwd=tmp_path)
            command(
                "-m", "pipeline.flows.predict", "table.csv", "--store", "store", "--out", "p.csv", *remote, cwd=tmp_path
            )
    assert scores["r2"]["mean"] > 0.9
    assert (table.y - pd.read_csv(tmp_path / "p.csv").predicted).abs().mean() < 0.6
    assert {path.name for path in there.iterdir()} <= {"s.json"}


def test_retraining_one_model_starts_no_more_workers_than_training_does(table, tmp_path, monkeypatch):
    requests = []

    def record(placement, notify, client, preload, most_workers, *_):
        requests.append((preload, most_workers))
        raise RunError

    monkeypatch.setattr("pipeline.execution.session.open_cluster", record)
    settings, chain = (
        Retrain(data=tmp_path / "table.csv", target="y", store=tmp_path / "store", fit_timeout=60),
        parse_chain("mlp", Path()),
    )
    for flow in (start.train, start.retrain):
        with pytest.raises(RunError), Session(settings, Observer()) as session:
            flow(settings, chain, session)
    assert requests[0] == requests[1]
    assert requests[0][1] == 2


def test_a_grids_networks_are_compiled_as_they_are_needed(cli, table, monkeypatch):
    monkeypatch.setattr("pipeline.execution.planner.WAVE", 1)
    flags = "--model", "mlp", "--grid", "mlp.hidden=[[2],[3]]", "--epochs", 1, "--splits", 2
    events = []
    select, submit = Planner._with_engines, Queues.add
    monkeypatch.setattr(
        Planner, "_with_engines", lambda *args, **more: events.append("select") or select(*args, **more)
    )
    monkeypatch.setattr(Queues, "add", lambda *args: events.append("submit") or submit(*args))
    done = cli("cv", "table.csv", "--target", "y", *flags)
    assert events == ["select", "submit", "select", "submit", "submit"]
    assert [model["fits"] - model["failed"] for model in done.summary["models"].values()] == [2, 2, 2]
    assert "checking: 3 of 3 models" in done.err
