"""What differs on Windows. `.ci/long wine` runs these under Wine."""

import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import manyfit
from pipeline.base.files import write_bytes
from pipeline.cluster.dask.opening import open_cluster
from pipeline.cluster.worker_health import OWNER_VARIABLE
from pipeline.spec.settings import Placement
from tests.cluster.strangers import assert_locked
from tests.cluster.support import eventually
from tests.flows.support import NETWORKS, ROOT, command, regression_table, scores_of

pytestmark = [pytest.mark.skipif(sys.platform != "win32", reason="for Windows"), pytest.mark.timeout(900)]
RIDGE = "table.csv", "--target", "y", "--model", "ridge"


def test_a_store_is_trained_retrained_rolled_back_and_exported(cli, table):
    cli("train", *RIDGE, "--store", "store")
    pd.concat([table, regression_table(seed=1)]).to_csv("table.csv", index=False)
    assert cli("retrain", *RIDGE, "--store", "store").summary["version"] == 2
    cli("models", "rollback", "--store", "store")
    cli("predict", "table.csv", "--store", "store", "--out", "Łódź.csv")
    expected = make_pipeline(StandardScaler(), Ridge()).fit(table[["a", "b", "c"]], table.y)
    found = pd.read_csv("Łódź.csv")
    np.testing.assert_allclose(found.predicted, expected.predict(found[["a", "b", "c"]]), rtol=1e-5)
    assert cli("models", "export", "--store", "store", "--out", "exported").summary["version"] == 1


def test_the_native_engine_agrees_with_keras(cli, table):
    flags = "cv", "table.csv", "--target", "y", "--model", "mlp", "--splits", 2, "--epochs", 3
    for engine in ("native", "keras"):
        assert cli(*flags, "--engine", engine, "--out", engine).summary["models"]["mlp"]["engine"] == engine
    np.testing.assert_allclose(scores_of("native", "mlp").rmse, scores_of("keras", "mlp").rmse, rtol=1e-3)


def test_a_file_that_is_open_elsewhere_is_refused_before_anything_is_lost(cli, table, tmp_path):
    commands = {
        "store/current": (("train", *RIDGE, "--store", "store"), "store/versions/*"),
        "run/scores.csv": (("cv", *RIDGE, "--splits", 2, "--out", "run"), "run/*.*[nlv]"),
        "out.csv": (("predict", "table.csv", "--store", "store", "--out", "out.csv"), "out.csv"),
    }
    for held, (arguments, outputs) in commands.items():
        cli(*arguments)
        before = sorted(tmp_path.glob(outputs))
        with open(held):
            assert "close it there" in " ".join(cli(*arguments, code=2).err.split())
        assert sorted(tmp_path.glob(outputs)) == before


def test_a_reader_that_soon_lets_go_is_waited_for(tmp_path):
    (path := tmp_path / "current").write_bytes(b"1")
    threading.Timer(0.3, path.open().close).start()
    write_bytes(path, b"2")
    assert path.read_bytes() == b"2"


def test_a_task_may_end_while_the_watchdog_reads_its_crash_log(cluster):
    def doubled(number):
        threading.Timer(0.3, open(os.environ[OWNER_VARIABLE]).close).start()  # noqa: SIM115
        return 2 * number

    assert manyfit.map(doubled, [1, 2, 3], device="cpu", client=cluster) == [2, 4, 6]


def test_an_accent_in_the_caches_path_does_not_slow_a_network(table, tmp_path):
    flags = "--model", f"{NETWORKS}:tiny", "--engine", "compiled", "--splits", 1, "--epochs", 2, "--cpu-workers", 1
    cache = {"MANYFIT_CACHE": str(tmp_path / "José María")}
    done = command("-m", "manyfit", "cv", "table.csv", "--target", "y", *flags, "--json", cwd=tmp_path, env=cache)
    assert not [warning for warning in done.summary["warnings"] if "slower" in warning]
    assert [folder.name for folder in tmp_path.glob("Jos*")] == ["José María"]


def test_without_the_key_nobody_gets_in(tmp_path):
    with open_cluster(Placement(cpu_workers=1, gpus="none"), notify=print) as workers:
        assert_locked(workers, tmp_path)


def test_a_killed_driver_leaves_no_folder_and_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMP", str(tmp_path))
    arguments = [sys.executable, "-m", "manyfit", "cluster", "--model", "ridge", "--cpu-workers", "1"]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline().startswith(b"tls://")
        children = psutil.Process(driver.pid).children(recursive=True)
        assert list(tmp_path.glob("manyfit-*"))
        driver.kill()
    assert not psutil.wait_procs(children, timeout=60)[1]
    assert eventually(lambda: not list(tmp_path.glob("manyfit-*")))
