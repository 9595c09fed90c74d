"""Who gets into a cluster that we start."""

import json
import os
import re
import select
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from pipeline.base.files import cache_folder
from pipeline.cluster.dask.keys import new_key, own_cluster_at
from pipeline.cluster.dask.opening import open_cluster, standing_cluster
from pipeline.cluster.dask.tls import security_for
from pipeline.spec.settings import Placement
from tests.cluster.strangers import assert_locked
from tests.cluster.support import ROOT, cpu, python, run_all

pytestmark = pytest.mark.processes

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")


def test_without_the_key_nobody_gets_into_a_run_or_finds_its_dashboard(workers, tmp_path):
    assert_locked(workers, tmp_path)
    assert run_all(workers, cpu(abs, -1)) == [1]
    assert workers.client.dashboard_link == workers.dashboard_link


@posix_only
def test_only_the_owner_can_read_the_key_and_the_log(workers):
    files = Path(workers.key), Path(workers.key).parent, workers.log
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600, 0o700, 0o600]


def test_a_second_terminal_finds_a_warm_clusters_key_and_the_manuals_client_gets_in(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    env = dict.fromkeys(("TMPDIR", "HOME", "MANYFIT_CACHE"), str(elsewhere))
    env["DASK_DISTRIBUTED__COMM__TLS__CIPHERS"] = "no such cipher"  # for some other cluster
    flags = "--cpu-workers", 1, "--gpus", "none", "--model", "ridge", "--json"
    with python("-m", "manyfit", "cluster", *flags, env=env, stdout=subprocess.PIPE) as warm:
        about = json.loads(warm.stdout.readline())
        port = about["address"].rpartition(":")[2]
        for address in (about["address"], f"tcp://127.0.0.1:{port}", f"localhost:{port}"):
            with open_cluster(Placement(scheduler=address), notify=pytest.fail) as workers:
                assert run_all(workers, cpu(os.getenv, "HOME")) == [str(elsewhere)]
                assert workers.dashboard_link == about["dashboard"]

        joining = Placement(scheduler=about["address"], cpu_workers=1, gpus="none")
        with standing_cluster(joining, [], notify=pytest.fail) as joined:
            assert run_all(joined, cpu(os.getenv, "HOME")) == [os.getenv("HOME")]
            assert joined.key == about["key"]

        example = re.search(
            r"```python\n(.*?Security.*?)```", (ROOT / "docs/how-to/clusters.md").read_text(), re.DOTALL
        )[1]
        example = re.sub(r'key = "[^"]*"', lambda _: f"key = {about['key']!r}", example.replace("8786", port))
        exec(example, names := {})
        with names["client"] as client:
            assert client.submit(abs, -2).result() == 2
        warm.terminate()
        warm.wait(60)
    assert not Path(about["key"]).exists()
    assert own_cluster_at(about["address"]) is None


def test_a_connection_that_breaks_takes_no_other_with_it(tmp_path):
    """It would beside OpenSSL 3.4 and later, which `.ci/long newest` has."""
    security = security_for(new_key(tmp_path))

    def connected():
        near, far = socket.socketpair()
        with ThreadPoolExecutor() as thread:
            client = thread.submit(security.get_connection_args("client")["ssl_context"].wrap_socket, far)
            return security.get_listen_args("scheduler")["ssl_context"].wrap_socket(near, True), client.result()

    (sound, its_peer), (broken, gone) = connected(), connected()
    with sound, its_peer, broken:
        sound.setblocking(False)
        gone.close()
        select.select([broken], [], [], 10)
        with suppress(OSError):
            broken.recv(1)
        with pytest.raises(OSError):  # noqa: PT011 (each OpenSSL has its own)
            broken.sendall(bytes(10**7))
        with pytest.raises(ssl.SSLWantReadError):
            sound.recv(1)


@posix_only
def test_a_cache_folder_of_another_account_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYFIT_CACHE", str(tmp_path))
    assert cache_folder("programs") == tmp_path / "programs"
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert cache_folder("programs") is None


LIMITED = """
import resource, sys
from pipeline.cluster.dask.opening import open_cluster
from pipeline.spec.settings import Placement

resource.setrlimit(resource.RLIMIT_NOFILE, (50, int(sys.argv[1])))
with open_cluster(Placement(cpu_workers=4, gpus="none"), notify=print) as workers:
    print(len(workers.describe()))
"""


@posix_only
@pytest.mark.parametrize(
    ("hard", "said"), [(200, r"4\n"), (80, r"Starting 2 CPU workers and not 4: .* open files.*\n2\n")]
)
def test_the_limit_on_open_files_is_raised_or_kept_to(hard, said):
    with python("-c", LIMITED, hard, stdout=subprocess.PIPE) as driver:
        assert re.fullmatch(said, driver.communicate(timeout=100)[0])
