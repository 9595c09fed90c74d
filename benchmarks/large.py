"""What the driver costs, and tables that no process could hold."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow.parquet as pq
from distributed import Client

from benchmarks.harness import ROOT, generated_table
from benchmarks.speed import CPU

BY_SHOP = "--target", "strength", "--by", "shop", "--model", "ridge"
WORKER_BYTES = 600 * 2**20
_FILE_ROWS = 1_000_000
_LOAD = """
import sys, time, pandas, pipeline
load, row = pipeline.load, pandas.read_parquet(sys.argv[2])
started = time.perf_counter()
load(sys.argv[1]).predict(row)
print(time.perf_counter() - started)
"""


def _metered(bench, *arguments):
    return bench.run("benchmarks.metered", *arguments, *CPU)


def _write(bench, name, groups, rows_each, *, mixed):
    folder, rows = bench.folder / name, groups * rows_each
    folder.mkdir()
    for number, start in enumerate(range(0, rows, _FILE_ROWS)):
        places = np.arange(start, min(rows, start + _FILE_ROWS))
        shops = places % groups if mixed else places // rows_each
        frame = generated_table(len(places), seed=number).assign(shop=shops)
        frame["strength"] += shops % 100
        frame.to_parquet(folder / f"part-{number}.parquet", index=False, row_group_size=100_000)
    return folder


def driver(bench):
    """The driver's own CPU time and memory, for ridge"""
    flags = "cv", bench.data, "--target", bench.target, "--model", "ridge", "--splits"
    few, many = (_metered(bench, *flags, splits) for splits in (1_000, 21_000))
    _report_cpu(bench, "each further fit of cv", few, many, 2 * 20_000, 0.1)  # the baseline's too

    tables = {groups: _write(bench, f"groups-{groups}", groups, 100, mixed=False) for groups in (10_000, 100_000)}
    few, many = (_metered(bench, "train", table, *BY_SHOP, "--store", f"{table}-store") for table in tables.values())
    _report_cpu(bench, "each further group of train", few, many, 90_000, 0.3)
    peak = many.summary["peak_memory"] / 2**30
    bench.report("its memory for 100,000 groups", "of 100 rows, from Parquet", peak, at_most=1, unit=" GiB")
    about = f"{few.seconds:.1f} s, then {many.seconds:.1f} s"
    bench.report("time, from 10,000 groups to 100,000", about, many.seconds / few.seconds, at_most=12)

    generated_table(1).assign(shop=77_777).to_parquet(row := bench.folder / "row.parquet")
    command = [sys.executable, "-c", _LOAD, f"{tables[100_000]}-store", row]
    seconds = float(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    bench.report("pipeline.load and one row, after the imports", "100,000 groups", seconds, at_most=1, unit=" s")


def _report_cpu(bench, what, few, many, count, at_most):
    each = 1000 * (many.summary["cpu_seconds"] - few.summary["cpu_seconds"]) / count
    on_a_worker = 1000 * 2 * (many.seconds - few.seconds) / count
    bench.report(what, f"against {on_a_worker:.2f} ms of one of two workers", each, at_most=at_most, unit=" ms")


def beyond_memory(bench):
    """A table four times the combined memory limit of two stock workers, with its 2,000 groups mixed"""
    rows_each = int(np.ceil(4 * 2 * WORKER_BYTES / (10 * 8) / 2_000))
    table = _write(bench, "beyond", 2_000, rows_each, mixed=True)
    with _limited_cluster(bench) as (address, pids):
        before, common = pids(), ("--store", "beyond-store", "--scheduler", address)
        runs = {"train": _metered(bench, "train", table, *BY_SHOP, *common)}
        runs["predict"] = _metered(bench, "predict", table, "--out", "beyond.parquet", *common)
        restarts = len(pids() - before)
    for verb, run in runs.items():
        bench.report(verb, f"{run.seconds:.0f} s; the driver's peak is {run.summary['peak_memory'] / 2**20:,.0f} MiB")
    bench.report("workers that were restarted", f"{2_000 * rows_each:,} rows", restarts, at_most=0, unit="")
    rows = pq.read_table(bench.folder / "beyond.parquet", filters=[("shop", "=", 1_234)]).to_pandas()
    x = rows.filter(regex=r"^x\d$").to_numpy()
    x, y = (x - x.mean(axis=0)) / x.std(axis=0), rows.strength.to_numpy()
    expected = y.mean() + x @ np.linalg.solve(x.T @ x + np.eye(8), x.T @ (y - y.mean()))
    error = float(np.abs(rows.predicted - expected).max())
    bench.report("one group against ridge's closed form", f"{len(rows):,} rows", error, at_most=1e-3, unit="")


@contextmanager
def _limited_cluster(bench):
    found, quiet = bench.folder / "scheduler.json", {"stderr": subprocess.DEVNULL}
    common = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", found
    sizes = "--nworkers", 2, "--nthreads", 1, "--memory-limit", WORKER_BYTES, "--local-directory", bench.folder
    with ExitStack() as stack:
        stack.enter_context(bench.start("dask", "scheduler", "--port", 0, *common, **quiet))
        stack.enter_context(bench.start("dask", "worker", *common, *sizes, **quiet))
        client = stack.enter_context(Client(scheduler_file=found))
        client.wait_for_workers(2)
        yield client.scheduler.address, lambda: set(client.run(os.getpid).values())
