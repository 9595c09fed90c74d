"""A driver and two machines of workers, with a network between them and no folder in common."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pandas as pd
import pytest

from tests.system.support import ip, local_scores, machine, target_of

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

HEAD = "10.77.0.1"
SCHEDULER = f"tcp://{HEAD}:8786"
FLAGS = "--model", "forest", "--set", "forest.n_estimators=20", "--splits", 200, "--gpus", "none"


def plug(head, host, number):
    ip("-n", head.name, "link", "add", f"to{number}", "type", "veth", "peer", "eth0", "netns", host.name)
    ip("-n", head.name, "link", "set", f"to{number}", "master", "switch", "up")
    ip("-n", host.name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
    ip("-n", host.name, "link", "set", "eth0", "up")


def join(host, hidden):
    """In a mount namespace in which the driver's folder is empty."""
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    command = sys.executable, "-m", "pipeline", "cluster", "--scheduler", SCHEDULER, "--cpu-workers", 1, *FLAGS[:2]
    command = "unshare", "--mount", "sh", "-c", script, hidden, *command, "--gpus", "none"
    process = host.start(*command, stderr=subprocess.PIPE, cwd="/")
    assert any("cpu-0" in line for line in process.stderr)
    return process


def test_a_run_outlives_a_machine_that_is_cut_off(table):
    with ExitStack() as stack:
        head, *hosts = (stack.enter_context(machine()) for _ in range(3))
        ip("-n", head.name, "link", "add", "switch", "up", "type", "bridge")
        ip("-n", head.name, "address", "add", f"{HEAD}/24", "dev", "switch")
        dask = sys.executable, "-m", "dask", "scheduler", "--host", HEAD, "--no-dashboard"
        scheduler = head.start(*dask, stderr=(table.parent / "scheduler.log").open("w"))
        joined = []
        for number, host in enumerate(hosts, start=2):
            plug(head, host, number)
            joined.append(join(host, table.parent))
            listening = {line.split()[3].rpartition(":")[0] for line in host.output("ss", "-Hltn").splitlines()}
            assert listening == {f"10.77.0.{number}"}

        command = sys.executable, "-m", "pipeline", "cv", table, "--target", target_of(table), *FLAGS
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": table.parent}
        run = head.start(*command, "--scheduler", SCHEDULER, "--out", "far", "--json", **pipes)
        assert any("of 200 fits" in line for line in run.stderr)
        ip("-n", head.name, "link", "set", "to3", "down")
        out, log = run.communicate(timeout=600)
        assert run.returncode == 0, log
        assert scheduler.poll() is None
    assert "Traceback" not in log
    summary = json.loads(out)
    print(log, summary["seconds"])
    assert any("cannot be reached" in notice for notice in summary["notices"])
    assert len({stage["worker"] for stage in summary["stages"]}) == 2
    pd.testing.assert_frame_equal(pd.read_csv(table.parent / "far" / "scores.csv"), local_scores(table, *FLAGS))
