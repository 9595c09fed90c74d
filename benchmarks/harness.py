"""Running whole commands against the clock, and printing each figure beside its target."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

ROOT = Path(__file__).resolve().parents[1]
NETWORKS = ROOT / "benchmarks" / "networks.py"


def generated_table(rows, seed=0):
    """Eight features and a noisy, curved target, like the concrete data in shape and scale."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 8))
    signal = x[:, 0] + np.tanh(2 * x[:, 1]) + 0.5 * x[:, 2] * x[:, 3] - 0.5 * np.abs(x[:, 4])
    frame = pd.DataFrame(100 + 20 * x).add_prefix("x").assign(strength=36 + 11 * signal + random.normal(0, 4, rows))
    return frame.round(2)


@dataclass
class Run:
    seconds: float
    summary: dict
    peak_memory: int = 0

    @property
    def model(self):
        return next(iter(self.summary["models"].values()))

    @property
    def rmse(self):
        return self.model["metrics"]["rmse"]["mean"]

    @property
    def training_seconds(self):
        return sum(stage["seconds"] for stage in self.summary["stages"] if stage["tag"] == "TRAIN")


@dataclass
class Bench:
    """The data and the scratch folder of a benchmark, and the targets that it has missed."""

    data: Path
    target: str
    folder: Path
    backend: str
    splits_file: Path | None = None
    missed: list[str] = field(default_factory=list)

    @contextmanager
    def start(self, *arguments, backend=None, **pipes):
        """Every command starts with an empty compile cache, as on a new machine."""
        variables = {"PYTHONPATH": str(ROOT), "MANYFIT_CACHE": tempfile.mkdtemp(dir=self.folder)}
        variables |= {"KERAS_BACKEND": backend or self.backend, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        variables |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        command = [sys.executable, "-m", *map(str, arguments)]
        with subprocess.Popen(command, cwd=self.folder, env=os.environ | variables, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, *arguments, backend=None, watch_memory=False):
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
            started, peak = time.perf_counter(), 0
            with self.start(*arguments, backend=backend, stdout=out, stderr=log) as process:
                while watch_memory and process.poll() is None:
                    peak = max(peak, _memory_of(process.pid))
                    time.sleep(0.1)
                process.wait()
            seconds = time.perf_counter() - started
            out.seek(0)
            log.seek(0)
            if process.returncode:
                sys.exit(f"{' '.join(map(str, arguments))} failed:\n{log.read()[-3000:]}")
            return Run(seconds, json.loads(out.read().splitlines()[-1]), peak)

    def manyfit(self, verb, *flags, **options):
        return self.run(f"pipeline.flows.{verb}", *flags, "--backend", self.backend, "--json", **options)

    def cv(self, model, *flags, data=None, **options):
        is_estimator = model in ("ridge", "forest")
        network = ("--model", model if is_estimator or model == "mlp" else f"{NETWORKS}:{model}")
        network += ("--scale-target",) * (not is_estimator)
        table = (data, "--target", "strength") if data else (self.data, "--target", self.target)
        return self.manyfit("cv", *table, *network, *flags, **options)

    def peer(self, *, fits, of, backend=None, **request):
        """A peer's whole command, with its warm fits scaled from `fits` up to `of`."""
        table = {} if "data" in request else {"data": str(self.data), "target": self.target}
        run = self.run("benchmarks.peers", json.dumps({**table, "fits": fits, **request}), backend=backend)
        run.summary["per_fit"] = run.summary["seconds"] / fits
        run.seconds += (of - fits) * run.summary["per_fit"]
        return run

    def report(self, what, measured, value=None, *, at_least=None, at_most=None, unit="×", digits=2):
        line = f"  {what:<58}{measured:<46}"
        if value is not None:
            line += f"{value:8.{digits}f}{unit}"
        if at_least is not None or at_most is not None:
            met = value >= at_least if at_most is None else value <= at_most
            wanted = f"at least {at_least}" if at_most is None else f"at most {at_most}"
            line += f"   {'met' if met else 'MISSED'}: {wanted}{unit}"
            self.missed += [what] * (not met)
        print(line.rstrip(), flush=True)


def _memory_of(pid):
    """The resident bytes of a process and all its descendants."""
    total = 0
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            total += process.memory_info().rss
    return total
