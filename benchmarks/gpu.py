"""Everything that needs a GPU, in one go: the GPU tests, then workload B's fits per second on one card."""

import subprocess
import sys
import threading
from contextlib import contextmanager

from benchmarks.harness import ROOT
from pipeline.cluster import gpus


@contextmanager
def _watching(gpu):
    """Yields a list that fills with the card's utilisation, in percent."""
    samples, done = [], threading.Event()

    def watch():
        while gpu and not done.wait(0.2):
            samples.append(gpus.sample(gpu.selector)[1])

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def gpu(bench):
    """On one GPU: workload B's fits per second of training, which for a wide stack includes compiling it"""
    card = next((each for each in gpus.survey()[0] if each.usable), None)
    print(f"  {card.name}" if card else "  No GPU: this is a short rehearsal on the CPU, and its figures mean nothing.")
    if subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/cluster", "tests/flows"], cwd=ROOT):
        bench.missed.append("the GPU tests")
    epochs, widths, pools = (1000, (10, 100, 400), (4, 12)) if card else (10, (2, 8), (2,))
    where = ("--gpus", card.index) if card else ("--gpus", "none", "--cpu-workers", 1)

    def ours(engine, fits):
        run = bench.cv("small", "--engine", engine, "--splits", fits, "--epochs", epochs, *where)
        return fits / run.training_seconds, f"whole command {run.seconds:.0f} s"

    def theirs(processes):
        # A tenth of the epochs, scaled up. Each fit's fixed cost is taken out by timing one epoch too.
        request = {"fits": processes, "of": processes, "processes": processes, "network": "small"}
        short, long = (bench.peer(epochs=count, **request).summary["per_fit"] for count in (1, 1 + epochs // 10))
        return 1 / max(short + 10 * (long - short), long), "scaled up from a tenth of the epochs"

    def measure(name, how, *arguments):
        with _watching(card) as samples:
            rate, note = how(*arguments)
        busy = f"; GPU {sum(samples) / len(samples):.0f}% busy, at most {max(samples)}%" if samples else ""
        bench.report(name, note + busy, rate, unit=" fits/s")
        return rate

    stacked = {width: measure(f"stacked, {width} wide", ours, "stacked", width) for width in widths}
    measure("compiled", ours, "compiled", 2)
    loop = measure("loop of model.fit", theirs, 1)
    pool = max(measure(f"pool of {count} processes", theirs, count) for count in pools)
    rate = stacked[widths[1]]  # B has 100 splits
    bench.report("stacked against the loop", "", rate / loop, at_least=200 if card else None)
    bench.report("stacked against the best pool", "", rate / pool, at_least=20 if card else None)
