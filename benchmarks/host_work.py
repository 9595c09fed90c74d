"""What a GPU's worker spends on the host. The card is the tests' pretend one, on which all else takes no time."""

import time
import warnings
from statistics import median

import pandas as pd

import pipeline
from benchmarks.harness import NETWORKS


def host_work(bench):
    """A on a pretend H100: CPU time of the GPU's worker, in all its threads, for each further fit in a stack"""
    from tests.gpu import pretend_cuda

    with pretend_cuda.installed(bench.folder / "driver"):
        cluster = pipeline.start_cluster(model="mlp", backend=bench.backend)
    table, few, many = pd.read_csv(bench.data), 8, 512

    def cpu_time():
        return pipeline.map(lambda _: time.process_time(), [None], device="gpu")[0]

    def seconds(splits):
        before = cpu_time()
        pipeline.cross_validate(f"{NETWORKS}:small", table, bench.target, splits=splits, gpus="all", scale_target=True)
        return cpu_time() - before

    with cluster, warnings.catch_warnings(action="ignore"):  # they are about scores, which mean nothing here
        seconds(many)  # compiles
        spent = {splits: median(seconds(splits) for _ in range(3)) for splits in (few, many)}
    each = 1000 * (spent[many] - spent[few]) / (many - few)
    about = f"{spent[few]:.2f} s for {few} fits, {spent[many]:.2f} s for {many}"
    bench.report("host work for each fit", about, each, at_most=3, unit=" ms")
