import asyncio
import ctypes
import operator
import os
import subprocess
import sys
import time
import urllib.request
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pytest

from pipeline.cluster.dask import pool
from pipeline.cluster.dask.connection import connect
from pipeline.cluster.dask.pool import Pool
from pipeline.cluster.dask.scattering import scatter
from pipeline.cluster.jobs import Job, Step, WorkerLost
from pipeline.cluster.worker_process import deadline, whereabouts
from pipeline.errors import InputError, RunError
from tests.cluster.support import cpu, eventually, listening_addresses, python, run_all


def fail(error):
    raise error


def test_each_step_gets_the_result_before_it(workers):
    jobs = [[cpu(abs, -n), cpu(operator.add, 1, tag="TRAIN"), cpu(pow, 2, tag="ESTIMATE")] for n in range(20)]
    assert run_all(workers, *jobs) == [(n + 1) ** 2 for n in range(20)]


def test_arguments_that_look_like_dask_tasks_arrive_untouched(workers):
    args = ((len, "abc"), [(abs, -1)], {"key": (sum, [1, 2])})
    assert run_all(workers, cpu(lambda *given: given, *args)) == [args]


def test_large_arguments_and_results_are_writable_and_draw_no_warning(workers):
    def doubled(array):
        array *= 2
        return array

    table = np.asfortranarray(np.arange(2_000_000.0).reshape(-1, 4))
    with warnings.catch_warnings(action="error"):
        (result,) = run_all(workers, [cpu(doubled, table), cpu(doubled)])
    np.testing.assert_array_equal(result, 4 * table)
    assert result.flags.writeable


def test_a_shared_value_reaches_each_worker_once(workers):
    def visit(visitors):
        visitors.append(None)
        return os.getpid(), len(visitors)

    visits = run_all(workers, *[cpu(visit, workers.share([]))] * 12)
    assert sum(dict(sorted(visits)).values()) == 12


def test_jobs_are_drawn_only_as_workers_free_up_and_may_be_added_late(workers):
    waiting, drawn, done = list(range(30)), [], []

    def next_job():
        if not waiting:
            return None
        drawn.append(waiting.pop())
        return Job([[cpu(abs, drawn[-1])]])

    for _, (result,) in workers.run(next_job):
        assert len(drawn) - len(done) <= 4
        done.append(result)
        if len(done) == 30:
            waiting.append(30)
    assert sorted(done) == list(range(31))


def test_on_each_reaches_every_worker(workers):
    assert workers.on_each(cpu(whereabouts)) == [("cpu-0", None), ("cpu-1", None)]
    assert workers.on_each(cpu(os.getpid)) == [info.pid for info in workers.describe()]


def test_cpu_workers_see_no_gpu_and_keep_to_their_threads(workers):
    def blas_threads():
        import threadpoolctl

        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    pytest.importorskip("threadpoolctl")
    info = workers.describe()[0]
    assert info.cuda_visible_devices in ("", "-1")
    assert run_all(workers, cpu(blas_threads)) == [{info.threads}]


def test_a_step_may_start_processes_of_its_own(workers):
    def with_child():
        with ProcessPoolExecutor(1, get_context("spawn")) as children:
            return children.submit(abs, -3).result()

    assert run_all(workers, cpu(with_child)) == [3]


def test_an_input_error_keeps_its_type_and_message(workers):
    with pytest.raises(InputError, match=r"^Fix the model\.$"):
        run_all(workers, [cpu(fail, InputError("Fix the model.")), cpu(abs)])


def test_another_error_comes_with_its_traceback_but_not_its_library(workers):
    def read_sound():
        import wave

        raise wave.Error("not a sound")

    with pytest.raises(RunError, match=r"(?s)listen failed on worker cpu-.*in read_sound.*not a sound"):
        run_all(workers, cpu(read_sound, name="listen"))
    assert "wave" not in sys.modules


def test_a_step_that_calls_exit_is_an_error_and_not_a_death(workers):
    with pytest.raises(RunError, match="SystemExit: 3"):
        run_all(workers, cpu(sys.exit, 3))


def test_a_step_that_nobody_can_serve_is_an_error(workers, monkeypatch):
    monkeypatch.setattr(pool, "GRACE_SECONDS", 0.1)
    with pytest.raises(RunError, match="No live worker can run mlp, which needs the tags TRAIN and GPU"):
        run_all(workers, Step("mlp", "TRAIN", "GPU", abs, (1,)))


@pytest.mark.skipif(sys.platform == "win32", reason="calls the C library")
def test_crashes_and_timeouts_lose_only_their_own_jobs(workers):
    def hold_the_gil():
        with deadline(0.2):
            ctypes.PyDLL(None).sleep(600)

    def in_time():
        with deadline(0.5):
            pass
        time.sleep(0.7)
        return "kept"

    table = workers.share(np.arange(5))
    assert workers.on_each(cpu(sum, table)) == [10, 10]
    jobs = cpu(ctypes.string_at, 0, name="crash"), cpu(hold_the_gil, name="stall"), cpu(in_time), cpu(sum, table)
    crashed, stalled, *others = run_all(workers, *jobs)
    assert (crashed.step, crashed.timed_out) == ("crash", False)
    assert "Segmentation fault" in crashed.detail
    assert (stalled.step, stalled.timed_out) == ("stall", True)
    assert others == ["kept", 10]


def test_a_shared_value_outlives_every_worker(workers):
    table = workers.share(np.arange(5))
    assert workers.on_each(cpu(sum, table)) == [10, 10]
    assert [type(outcome) for outcome in workers.on_each(cpu(os._exit, 1))] == [WorkerLost, WorkerLost]
    assert workers.count("PREP", "CPU") == 2
    assert workers.on_each(cpu(sum, table)) == [10, 10]


def test_the_scheduler_does_not_grow_with_the_number_of_steps(workers):
    def records(dask_scheduler):
        groups = [group for span in dask_scheduler.extensions["spans"].spans.values() for group in span.groups]
        return sum(key.startswith("tidy") for key in dask_scheduler.tasks), sum(g.name == "tidy" for g in groups)

    for n in range(10):
        run_all(workers, [cpu(abs, n, name="tidy"), cpu(abs, name="tidy")])
    assert eventually(lambda: workers.client.run_on_scheduler(records) == (1, 1))


def test_the_dashboard_loads_and_everything_listens_on_loopback(workers):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(workers.dashboard_link) as page:
        assert b"Bokeh.embed" in page.read()
    host = psutil.Process(workers.describe()[0].pid).parent()
    assert listening_addresses([host, *host.children()]) == {"127.0.0.1"}


def test_the_caller_gets_no_default_client(workers):
    from distributed import default_client

    assert workers.client.status == "running"
    with pytest.raises(ValueError, match="No clients found"):
        default_client()


def test_collecting_a_value_that_was_sent_does_not_crash_python():
    script = """
import gc, pickle, numpy
from pipeline.cluster.serialization import Pickled
for _ in range(20):
    cycle = [Pickled.of(numpy.arange(1000.0)), sent := []]
    pickle.dumps(cycle[0], 5, buffer_callback=sent.append)
    cycle += [[memoryview(buffer) for buffer in sent], cycle]
    del cycle, sent
    gc.collect()
"""
    with python("-c", script, stderr=subprocess.PIPE) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)


def test_a_run_that_ends_while_it_sends_a_value_leaves_nothing_on_the_cluster(workers):
    """Anything left would keep an adaptive cluster from giving back its last job."""
    address = next(iter(workers.client.nthreads()))

    async def abandon(pool):
        stalled = asyncio.create_task(pool.ask(address, time.sleep, 1))
        await asyncio.sleep(0.2)
        sending = pool.spawn(scatter(pool.client, {"abandoned": 0}, address))
        await asyncio.sleep(0.2)
        await pool.close()
        await stalled
        return sending.cancelled()

    with connect(workers.client.scheduler.address) as client:  # which sends by the scheduler
        assert client.sync(abandon, Pool(client, "", watch=None))
        assert eventually(lambda: "scatter" in str(client.get_events(client.id)))
        assert eventually(lambda: "abandoned" not in client.who_has(), 10)
