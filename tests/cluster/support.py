import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pipeline.cluster.jobs import Job, Step, WorkerLost

ROOT = Path(__file__).parents[2]


def cpu(function, *args, tag="PREP", name="step"):
    return Step(name, tag, "CPU", function, args)


def run_all(workers, *jobs):
    """The outcomes of these jobs, each a step or a list of steps, in the order given."""
    waiting = (Job([steps if isinstance(steps, list) else [steps]], number) for number, steps in enumerate(jobs))
    outcomes = {job.label: outcome for job, outcome in workers.run(lambda: next(waiting, None))}
    return [each if isinstance(each, WorkerLost) else each[0] for each in map(outcomes.get, range(len(jobs)))]


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < give_up:
        time.sleep(0.02)
    return value


def listening_addresses(processes):
    return {host for host, _ in listening_ports(processes)}


def listening_ports(processes):
    """Each process is asked, since macOS lists the whole system's connections only for root."""
    connections = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            connections += process.net_connections() if psutil.version_info >= (6,) else process.connections()
    return {tuple(each.laddr) for each in connections if each.status == "LISTEN"}


def alive(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


@contextmanager
def python(*args, env=None, **options):
    """A Python process that can import this project, and that is gone afterwards with all its children."""
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    with subprocess.Popen([sys.executable, *map(str, args)], env=variables, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        if "resource_tracker" not in str(member.cmdline()):  # it cleans up, then exits
                            member.kill()
