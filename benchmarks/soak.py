"""Runs in which a worker, the cluster or the driver is killed at a random moment, and which are then resumed."""

import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import NETWORKS

RUNS = 20
_SECONDS_TO_HANG = 180


def soak(bench):
    """Soak: 20 runs, each with a kill at a random time"""
    chance, faults = random.Random(0), Counter()
    flags = (bench.data, "--target", bench.target, "--model", f"{NETWORKS}:dropout", "--model", "ridge")
    flags += ("--scale-target", "--splits", 20, "--gpus", "none", "--backend", bench.backend)
    undisturbed = bench.manyfit("cv", *flags, "--out", "undisturbed")
    expected = Path(bench.folder, "undisturbed/scores.csv").read_text()
    landed = 0
    for number in range(RUNS):
        victim, out = ("worker", "driver", "worker", "terminate", "cluster")[number % 5], f"soak-{number}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with bench.start("pipeline.flows.cv", *flags, "--out", out, **quiet) as driver:
            time.sleep(chance.uniform(0.15, 0.9) * undisturbed.seconds)
            family = _family(driver.pid)
            landed += _kill(victim, driver, family, chance)
            give_up = time.monotonic() + _SECONDS_TO_HANG
            while driver.poll() is None and time.monotonic() < give_up:
                family |= _family(driver.pid)
                time.sleep(0.2)
            faults["hangs"] += driver.poll() is None
            driver.kill()
        survivors = psutil.wait_procs(list(family), timeout=5)[1]
        faults["stray processes"] += sum(each.status() != psutil.STATUS_ZOMBIE for each in survivors)
        if driver.returncode:
            faults["runs ended by a worker's death"] += victim == "worker"
            bench.manyfit("cv", *flags, "--out", out)
        faults["wrong scores"] += Path(bench.folder, out, "scores.csv").read_text() != expected
    for fault in ("hangs", "wrong scores", "stray processes", "runs ended by a worker's death"):
        bench.report(fault, f"{landed} kills landed in {RUNS} runs", faults[fault], at_most=0, unit="")


def _family(pid):
    with suppress(psutil.Error):
        return set(psutil.Process(pid).children(recursive=True))
    return set()


def _kill(victim, driver, family, chance):
    """Whether there was such a process to kill."""
    with suppress(psutil.Error, IndexError):
        if victim in ("driver", "terminate"):
            running = driver.poll() is None
            driver.send_signal(signal.SIGKILL if victim == "driver" else signal.SIGTERM)
            return running
        mark = "spawn_main" if victim == "worker" else "pipeline.cluster.supervisor.process"
        chance.choice([each for each in family if mark in " ".join(each.cmdline())]).kill()
        return True
    return False
