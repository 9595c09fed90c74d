"""Network namespaces, which stand for machines. Nothing in one can reach beyond those of its test."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pandas as pd

from tests.cluster.support import ROOT


def ip(*arguments):
    return subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


class Machine:
    def __init__(self, name):
        self.name, self.environment = name, os.environ | {"PYTHONPATH": str(ROOT)}

    def start(self, *command, **options):
        command = ["nsenter", f"--net=/run/netns/{self.name}", *map(str, command)]
        return subprocess.Popen(command, env=self.environment, text=True, **options)

    def output(self, *command, **options):
        with self.start(*command, stdout=subprocess.PIPE, **options) as process:
            out = process.communicate(timeout=600)[0]
        assert process.returncode == 0
        return out


@contextmanager
def machine():
    """Whatever still runs in it at the end is killed."""
    name = f"manyfit-{secrets.token_hex(3)}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield Machine(name)
    finally:
        for pid in ip("netns", "pids", name).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip("netns", "del", name)


def target_of(table):
    return pd.read_csv(table, nrows=1).columns[-1]


def local_scores(table, *flags):
    command = [sys.executable, "-m", "pipeline", "cv", table, "--target", target_of(table), *map(str, flags)]
    subprocess.run([*command, "--out", table.parent / "local", "--quiet"], check=True, cwd=ROOT)
    return pd.read_csv(table.parent / "local" / "scores.csv")
