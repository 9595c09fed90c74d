"""Workers that wait between the calls of one process."""

import os
import subprocess
import sys

import pandas as pd
import psutil
import pytest

import pipeline
from pipeline.cluster.dask import kept
from tests.cluster.support import eventually
from tests.flows.support import regression_table

pytestmark = pytest.mark.processes


def worker(function=os.getpid):
    return pipeline.map(lambda _: (os.getpid(), function()), [0], cpu_workers=1, gpus="none")[0]


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def helpers_answer():
    import kept_helper

    return kept_helper.ANSWER


def test_they_serve_again_until_code_or_surroundings_change(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kept_helper.py").write_text("ANSWER = 1")
    first, _ = worker(helpers_answer)
    assert worker(helpers_answer) == (first, 1)
    (tmp_path / "kept_helper.py").write_text("ANSWER = 2")
    assert worker(helpers_answer)[1] == 2
    assert has_ended(first)
    monkeypatch.setenv("KEPT", "new")
    assert worker(lambda: os.environ["KEPT"])[1] == "new"
    assert [worker(lambda n=n: os.environ.setdefault("WIDTH", n))[1] for n in "12"] == ["1", "2"]


@pytest.mark.slow
def test_another_folder_a_dead_cluster_and_an_error_each_bring_new_ones(tmp_path, monkeypatch):
    worker()
    monkeypatch.chdir(tmp_path)
    pid, folder = worker(os.getcwd)
    assert folder == os.getcwd()
    next(each for each in psutil.Process(pid).parents() if each.ppid() == os.getpid()).kill()
    pid, _ = worker()
    with pytest.raises(pipeline.RunError):
        worker(lambda: 1 / 0)
    assert has_ended(pid)


def test_they_give_the_same_scores_and_end_when_idle(monkeypatch):
    def run():
        return pipeline.cross_validate("knn", regression_table(), "y", splits=3, cpu_workers=1).scores

    new = run()
    [supervisor] = kept._waiting
    monkeypatch.setattr(kept, "IDLE_SECONDS", 0.5)
    pd.testing.assert_frame_equal(run(), new, check_exact=True)
    assert list(kept._waiting) == [supervisor]
    eventually(lambda: not supervisor.alive)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_they_end_with_their_process(ending):
    code = f"import os, pipeline; print(*pipeline.map(lambda _: os.getpid(), [0], cpu_workers=1), flush=True); {ending}"
    pid = int(subprocess.check_output([sys.executable, "-c", code], timeout=120))
    eventually(lambda: has_ended(pid))
