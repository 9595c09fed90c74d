"""What may be replaced or removed, and what a replaced file keeps."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from pipeline.base.files import write_bytes
from tests.flows.support import command, regression_table, run_export

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")
RIDGE = "table.csv", "--target", "y", "--model", "ridge"
CV = "cv", *RIDGE, "--folds", 2, "--out", "run"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mode(path):
    return Path(path).stat().st_mode & 0o777


@pytest.fixture
def predict(cli, table):
    cli("train", *RIDGE, "--store", "store")
    table.head(3).to_csv("new.csv", index=False)
    return lambda out, *flags, data="new.csv", **more: cli(
        "predict", data, "--store", "store", "--out", out, *flags, **more
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_predict_replaces_an_earlier_prediction_and_anything_else_only_by_force(predict, table, suffix):
    out = Path(f"out.{suffix}")
    separator = {"csv": ",", "tsv": "\t"}.get(suffix)
    with_outcomes = table.assign(predicted=0, version=1, actual=1)
    with_outcomes.to_csv(out, sep=separator, index=False) if separator else with_outcomes.to_parquet(out)
    before = contents()
    assert "add --force" in predict(out, code=2).err
    assert contents() == before
    predict(out, "--force")
    predict(out, data="table.csv")
    found = pd.read_csv(out, sep=separator) if separator else pd.read_parquet(out)
    assert (len(found), list(found)[-2:]) == (len(table), ["predicted", "version"])


@posix_only
def test_predict_never_replaces_what_it_reads(cli, predict, table):
    Path("lake").mkdir()
    table.to_parquet("lake/part-0.parquet")
    table.to_parquet("outside.parquet")
    Path("lake/part-1.parquet").symlink_to("../outside.parquet")
    Path("linked.csv").symlink_to("new.csv")
    os.link("new.csv", "twin.csv")
    os.mkfifo("pipe.csv")
    before = contents()
    for out in ("new.csv", "linked.csv", "twin.csv", "pipe.csv", "store/packs/000001/groups.parquet"):
        predict(out, "--force", code=2)
    for out in ("lake/part-0.parquet", "outside.parquet", "lake/more/part-2.parquet"):
        assert "the input or a part of it" in predict(out, "--force", data="lake", code=2).err
    assert contents() == before
    for verb, flag in (("cv", "--out"), ("train", "--store")):
        assert "inside the table's folder" in cli(verb, "lake", *RIDGE[1:], flag, "lake/results", code=2).err
    assert predict("lake/_predicted.parquet", data="lake").summary["rows"] == 2 * len(table)


@posix_only
def test_what_is_replaced_keeps_its_permissions_and_its_links(cli, predict):
    predict("real.csv")
    Path("link.csv").symlink_to("real.csv")
    cli(*CV)
    Path("run/report.html").rename("published.html")
    Path("run/report.html").symlink_to("../published.html")
    Path("private").mkdir(0o700)
    Path("exported").symlink_to("private")
    modes = {"real.csv": 0o600, "run/summary.json": 0o600, "run/scores.csv": 0o440, "store/current": 0o640}
    modes["run/fits.sqlite"] = 0o600
    for name, wanted in modes.items():
        Path(name).chmod(wanted)

    predict("link.csv", data="table.csv")
    cli(*CV, "--model", "another=ridge", "--fresh")
    cli("train", *RIDGE, "--store", "store")
    cli("models", "export", "--store", "store", "--out", "exported")
    assert {name: mode(name) for name in [*modes, "private"]} == modes | {"private": 0o700}
    assert all(Path(name).is_symlink() for name in ("link.csv", "run/report.html", "exported"))
    assert len(pd.read_csv("real.csv")) == 120
    assert "another" in Path("published.html").read_text(encoding="utf-8")
    [package] = Path("private").glob("manyfit_*")
    assert sorted(os.listdir("private")) == ["0.skops", "index.json", package.name, "model.json", "predict.py"]

    before = Path("table.csv").read_bytes()
    for data, out in (("new.csv", "table.csv"), ("table.csv", "table.csv")):
        with pytest.raises(SystemExit, match="not an earlier prediction"):
            run_export(data, out)
    assert Path("table.csv").read_bytes() == before
    Path("plain.csv").write_text("a,predicted\n")
    run_export("new.csv", "plain.csv")
    assert len(pd.read_csv("plain.csv")) == 3


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_or_else_its_group_loses_access(tmp_path, monkeypatch):
    (path := tmp_path / "out.csv").touch(0o640)
    os.chown(path, 1234, 5678)
    write_bytes(path, b"1")
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o640)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    write_bytes(path, b"2")
    assert (path.read_bytes(), mode(path)) == (b"2", 0o600)


def test_a_runs_results_stay_until_new_ones_exist(cli, table, monkeypatch):
    cli(*CV, "--importance")
    before = contents("run")
    for flags in (["--set", "ridge.alpha=-1"], ["--set", "ridge.alpha=-1", "--fresh"]):
        cli(*CV, *flags, code=2)
    assert "would replace" in cli("cv", "run/predictions.parquet", "--target", "actual", "--out", "run", code=2).err
    assert contents("run") == before
    Path("m.py").write_text("from sklearn.linear_model import Ridge\ndef build(): return Ridge(-1)")
    assert (
        "keeps the results" in cli("cv", *RIDGE[:3], "--model", "m.py:build", "--folds", 2, "--out", "run", code=1).err
    )

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("pipeline.flows.cv.flow.report_html", full_disk)
        assert "No space left" in cli(*CV, "--seed", 1, code=1).err
    del before[Path("run/fits.sqlite")]
    assert {path: data for path, data in contents("run").items() if path.name != "fits.sqlite"} == before
    assert cli(*CV, "--seed", 1).summary["models"]["ridge"]["reused"] == 2
    assert not Path("run/importance.csv").exists()


WITHOUT_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
int fcntl64(int file, int command, ...) {
    __builtin_va_list rest;
    __builtin_va_start(rest, command);
    if (command == F_SETLK || command == F_SETLKW || command == F_GETLK) { errno = ENOSYS; return -1; }
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, "fcntl64"))(file, command, __builtin_va_arg(rest, void *));
}
int fcntl(int file, int command, ...) __attribute__((alias("fcntl64"))); // as conda's builds call it
"""


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")
def test_pruning_and_resuming_work_on_a_file_system_without_locks(cli, cluster, table, tmp_path):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "unlocked.so"], input=WITHOUT_LOCKS.encode(), check=True
    )
    unlocked = {"cwd": tmp_path, "env": {"LD_PRELOAD": str(tmp_path / "unlocked.so")}}
    stock = "import sqlite3; sqlite3.connect('x').execute('CREATE TABLE t (a)')"
    assert "disk I/O error" in command("-c", stock, **unlocked, code=1).stderr
    for seed in range(2):
        regression_table(seed=seed).to_csv("table.csv", index=False)
        cli("train", *RIDGE, "--store", "store")
    done = command("-m", "manyfit", "models", "prune", "--store", "store", "--keep", 1, "--json", **unlocked)
    assert (done.summary["removed"], os.listdir("store/packs")) == ([1], ["000002"])
    assert "has no locks" in done.stderr
    cli(*CV)
    there = "--scheduler", cluster.client.scheduler.address, "--json"
    models = command("-m", "manyfit", *CV, "--model", "lasso", *there, **unlocked).summary["models"]
    assert [(model["reused"], model["failed"]) for model in models.values()] == [(2, 0), (0, 0), (2, 0)]
