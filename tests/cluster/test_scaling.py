"""What Dask sees of a run: clusters that scale, and the dashboard."""

import os
import shutil
import threading
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.linear_model import Ridge

from pipeline.api.models import chains_from
from pipeline.cluster.dask import pool
from pipeline.cluster.dask.opening import open_cluster
from pipeline.cluster.map import map_items
from pipeline.errors import RunError
from pipeline.execution.session import Observer, Session
from pipeline.flows import start
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Cv, Placement
from tests.cluster.support import eventually

pytestmark = pytest.mark.processes

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


def test_an_adaptive_cluster_grows_from_nothing_under_a_run_and_shrinks_after_it(tmp_path):
    def meet(number):
        """The first item takes a second. The others go on until a second worker has come."""
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.5 if len(list(tmp_path.iterdir())) < 2 else 0)
        return number

    waits = []
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=2, interval="200ms")
        with open_cluster(Placement(), print, client, on_wait=waits.append) as workers:
            assert map_items(workers, meet, range(200), device="cpu", notify=print) == list(range(200))
        assert len(list(tmp_path.iterdir())) == 2
        assert "Waiting up to 30 minutes" in waits[0]
        assert eventually(lambda: not client.nthreads())


def test_the_wait_for_a_queue_ends(monkeypatch):
    monkeypatch.setattr(pool, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(pool, "QUEUE_SECONDS", 2)
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=0, interval="100ms")
        with open_cluster(Placement(), print, client) as workers, pytest.raises(RunError, match="Check the queue"):
            workers.describe()


class Gated(Ridge):
    """Once the folder has a file for each of 34 fits, others wait for its `gate`."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = folder

    def fit(self, x, y):
        while len(os.listdir(self.folder)) >= 34 and not os.path.exists(f"{self.folder}/gate"):
            time.sleep(0.05)
        time.sleep(0.1)
        open(f"{self.folder}/{time.monotonic_ns()}", "w").close()
        return super().fit(x, y)


class Counting(Observer):
    link, done = None, 0

    def workers(self, workers, chains):
        self.link = workers.dashboard_link

    def progress(self, what, done, total, unit="fits"):
        self.done = done if what == "Gated" else self.done


BARS = """() => {
    const sources = [...(window.Bokeh?.documents[0]?.all_models ?? [])].filter(model => model.data?.done?.length)
    return Object.fromEntries(sources.flatMap(({data}) => [...data.name].map((name, n) => [name, data.done[n]])))
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.slow
def test_a_browser_finds_the_runs_own_progress_on_the_dashboard(workers, tmp_path):
    from playwright.sync_api import sync_playwright

    x, seen, settings = np.random.default_rng(0).normal(size=(40, 2)), Counting(), Cv(splits=200, gpus="none")

    def run():
        with Session(settings, seen, workers.client) as session:
            start.cv(settings, chains_from(Gated(str(tmp_path))), session, Arguments(x, x[:, 0]))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        assert eventually(lambda: len(os.listdir(tmp_path)) >= 34)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(workers.dashboard_link)
            assert eventually(lambda: page.evaluate(BARS).get("Gated") == f"{seen.done} / 200", 30), page.evaluate(BARS)
            assert 0 < seen.done <= len(os.listdir(tmp_path))
            assert page.evaluate(BARS)["score"] == f"{seen.done} / 400"  # the baseline's fits are still to come
    finally:
        (tmp_path / "gate").touch()
        thread.join()
    assert seen.done == 200
