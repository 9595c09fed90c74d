"""The manual's SLURM example, on a SLURM of one node."""

import os
import re
import socket
import subprocess
import sys

import pandas as pd
import pytest

from tests.cluster.support import ROOT, eventually
from tests.system.support import ip, local_scores, machine, target_of

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={node} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
SCALED_DOWN = {"cores=16, processes=16": "cores=1, processes=1", '"64GB"': '"4GB"', "maximum_jobs=8": "maximum_jobs=2"}
TREES = "forest.n_estimators=20"
BEFORE = """
import sys, pandas, manyfit
X = pandas.read_csv(sys.argv[1])
model, y = "forest", X.pop(sys.argv[2])
"""
AFTER = """
    print(*result.summary["notices"], sep="\\n")
    import time
    while client.nthreads():
        time.sleep(1)
"""


@pytest.fixture
def node(tmp_path):
    folder = tmp_path / "slurm"
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(node=socket.gethostname().split(".")[0], folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(1024))
    files = {"key-file": "munge.key", "socket": "munge.socket", "pid-file": "munge.pid", "log-file": "munge.log"}
    with machine() as node:
        ip("-n", node.name, "address", "add", "127.0.0.2/8", "dev", "lo")  # or SLURM cannot resolve 127.0.0.1
        node.environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "DASK_JOBQUEUE__SLURM__INTERFACE": "lo"}
        flags = [f"--{flag}={folder / name}" for flag, name in (files | {"seed-file": "seed"}).items()]
        for daemon in (["munged", "--force", *flags], ["slurmctld"], ["slurmd"]):
            assert node.start(*daemon).wait() == 0
        assert eventually(lambda: "idle" in node.output("sinfo"))
        yield node


def test_an_adaptive_cluster_serves_a_run_from_no_workers_and_a_job_is_cancelled(node, table):
    example = re.search(r"```python\n(from dask_jobqueue.*?)```", (ROOT / "docs/how-to/clusters.md").read_text(), re.S)[
        1
    ]
    for written, small in SCALED_DOWN.items():
        assert written in example
        example = example.replace(written, small)
    (script := table.parent / "example.py").write_text(
        BEFORE + example.replace("out=", f"splits=400, set={TREES!r}, out=") + AFTER
    )

    def running():
        return node.output("squeue", "--noheader", "--states=R", "--format=%i").split()

    def saved_bytes():
        return sum(file.stat().st_size for file in table.parent.glob("runs/*/fits.sqlite*"))

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": table.parent}
    run = node.start(sys.executable, script, table, target_of(table), **pipes)
    assert eventually(lambda: len(running()) == 2, 120)
    so_far = saved_bytes()
    assert eventually(lambda: saved_bytes() > so_far + 200_000, 120)
    node.output("scancel", running()[0])
    log = run.communicate(timeout=600)[0]
    print(log)
    assert run.returncode == 0
    assert "Waiting up to 30 minutes" in log
    assert "its job has ended" in log
    assert "memory" not in log
    assert eventually(lambda: not running())
    [scores] = table.parent.glob("runs/*/scores.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv(scores), local_scores(table, "--model", "forest", "--set", TREES, "--splits", 400)
    )
