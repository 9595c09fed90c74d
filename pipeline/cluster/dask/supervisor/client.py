"""The driver's handle on its supervisor process."""

import functools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.base.files import discard_folder
from pipeline.base.messages import Notify
from pipeline.base.role import Tag
from pipeline.cluster.dask.keys import SUPERVISOR
from pipeline.cluster.dask.supervisor.log import new_log, tail
from pipeline.cluster.dask.supervisor.worker_specs import Request, thread_environment
from pipeline.cluster.jobs import Library, LongWait
from pipeline.errors import InputError, RunError

if TYPE_CHECKING:
    from pipeline.spec.settings import Placement

_WINDOWS_FLAGS = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0) | getattr(subprocess, "CREATE_NO_WINDOW", 0)
_DEFAULTS = {"GOMP_SPINCOUNT": "1000"}  # on a busy machine, threads that spin longer keep the awaited one from its core
REPLY_SECONDS = 300
LOG_TAIL_BYTES = 3000


def request_for(placement: "Placement", preload: Sequence[Library], **rest: Any) -> Request:
    return Request(
        backend=placement.backend,
        use_gpus=placement.gpus != "none",
        named_gpus=placement.named_gpus,
        workers_per_gpu=placement.workers_per_gpu,
        gpu_memory=placement.gpu_memory,
        cpu_workers=placement.cpu_workers,
        preload=tuple(preload),
        dashboard=None if placement.dashboard == "none" else placement.dashboard,
        **rest,
    )


def check_dashboard(placement: "Placement", notify: Notify) -> None:
    if placement.dashboard == "none":
        return
    host, _, port = placement.dashboard.rpartition(":")
    if problem := cannot_listen(host, 0):
        raise InputError(f"The dashboard cannot listen on {host}: {problem}. Give --dashboard a local address.")
    if problem := cannot_listen(host, int(port)):
        notify(f"The dashboard moves to a free port, since it cannot listen on {port}: {problem}.")


def cannot_listen(host: str, port: int) -> str:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        return str(error)
    return ""


def surroundings() -> tuple[Any, ...]:
    """What a new process would take over from this one. A folder that was deleted and made again is another."""
    try:
        folder = os.getcwd(), os.stat(".").st_ino
    except OSError:
        folder = None
    return folder, dict(os.environ), list(sys.path), getattr(os, "sched_getaffinity", int)(0)


class Supervisor:
    """Starts the process and returns at once, so that the cluster comes up while the driver reads its data."""

    def __init__(self, request: Request, on_wait: Notify) -> None:
        self.request, self.on_wait = request, on_wait
        self.surroundings, self.started, self.has_gpu_workers = surroundings(), time.time(), False
        self._folder = Path(tempfile.mkdtemp(prefix="manyfit-"))
        self.log = new_log(self._folder)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        arguments = [str(self._folder), str(self.log), json.dumps(asdict(request))]  # which any user can read
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", SUPERVISOR, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=_DEFAULTS | os.environ | thread_environment(1) | {"PYTHONPATH": path},
                # A group of its own, so that Ctrl-C reaches the driver alone.
                start_new_session=True,
                creationflags=_WINDOWS_FLAGS,
            )
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, name="manyfit-supervisor", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @functools.cached_property
    def greeting(self) -> dict[str, Any]:
        """The scheduler's `address`, its `key`, the CPU `workers`' names, how many `gpus` work, and `notices`."""
        self._send("{}")
        return self._reply()

    def add_gpus(self, tags: Collection[Tag]) -> tuple[list[str], list[str]]:
        """The names of the GPU workers started for these stages, and why each GPU that has none was skipped."""
        self._send(json.dumps({"tags": sorted(tags)}))
        reply = self._reply()
        self.has_gpu_workers |= bool(reply["workers"])
        return reply["workers"], reply["skipped"]

    def failure(self, what: str) -> RunError:
        end = tail(self.log, LOG_TAIL_BYTES).strip().decode(errors="replace")
        return RunError(what + (f" The cluster's log, {self.log}, ends:\n{end}" if end else ""))

    def close(self) -> None:
        self._send("")  # a child that the driver forked may hold the pipe open
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if sys.platform != "win32" and self._process.returncode != -signal.SIGTERM:
            with suppress(OSError):  # it did not get to stop its group
                os.killpg(self._process.pid, signal.SIGTERM)
                os.killpg(self._process.pid, signal.SIGCONT)  # or a stopped process would never act on that
        discard_folder(self._folder)

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):  # a dead supervisor shows as a missing reply
            self._process.stdin.write(f"{line}\n".encode())

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(b"{"):  # a sitecustomize may have printed first
                    self._replies.put(line)
        self._replies.put(b"")

    def _reply(self) -> dict[str, Any]:
        give_up = time.monotonic() + REPLY_SECONDS
        wait = LongWait(self.on_wait)
        while time.monotonic() < give_up:
            wait.mention(lambda: "the workers to start")
            with suppress(queue.Empty):
                if line := self._replies.get(timeout=0.25):  # Windows notices Ctrl-C only between waits
                    return json.loads(line)
                self._replies.put(b"")
                break
        raise self.failure("The workers could not be started.")
