"""The process that holds the scheduler and the nannies. Its arguments are a scratch folder, its log and a request.

It answers JSON lines. A blank line or the end of its input stops it and every worker, so they never outlive a driver.
Every worker imports this module as its `__main__`, which is why a user's script needs no main guard.
"""

import gc
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn

from pipeline.base.files import discard_folder
from pipeline.base.threads import importing, own_threads
from pipeline.cluster.dask.supervisor.log import trim
from pipeline.cluster.dask.supervisor.shutdown import kill_workers

if TYPE_CHECKING:
    from pipeline.cluster.dask.supervisor.local import LocalWorkers

_LONGEST_TURN_SECONDS = 3


def main(folder: Path, log: Path, request: str) -> None:
    # Only the driver may read our replies, so whatever else is printed joins the log.
    commands, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pending: queue.SimpleQueue[str] = queue.SimpleQueue()
    is_awaited = threading.Event()
    threading.Thread(target=_listen, args=(commands, pending, is_awaited, folder, log)).start()
    threading.Thread(target=_keep_trimming, args=[log], daemon=True).start()
    try:
        workers, notices = _start_workers(folder, request, is_awaited)
        replies.write(json.dumps(workers.greeting() | {"notices": notices}) + "\n")
        while True:
            replies.write(json.dumps(workers.add_gpus(**json.loads(pending.get()))) + "\n")
    except Exception:
        traceback.print_exc()
        replies.close()  # the driver now quotes the log, and stops us


def _start_workers(folder: Path, request_json: str, is_awaited: threading.Event) -> tuple["LocalWorkers", list[str]]:
    from pipeline.cluster.dask.supervisor import fork_server
    from pipeline.cluster.dask.supervisor.open_files import within_open_files
    from pipeline.cluster.dask.supervisor.preload import plan_and_limit_threads
    from pipeline.cluster.dask.supervisor.worker_specs import Request
    from pipeline.cluster.gpus.survey import survey
    from pipeline.data.memory import shared_room

    request = Request(**json.loads(request_json))
    # Dask's own GPU monitor would stop the cluster over any reading that a driver or a card refuses.
    os.environ["DASK_DISTRIBUTED__DIAGNOSTICS__NVML"] = "False"
    memory = shared_room().size
    method = fork_server.start(request, memory, folder)
    has_long_import = any(name.startswith(("keras", "torch")) for name in request.preload)
    if has_long_import and method == "forkserver" and own_threads() <= 2:
        is_awaited.wait(_LONGEST_TURN_SECONDS)  # share a core with the driver's imports, and leave that one its own
    gpus, no_gpu_reason = survey() if request.use_gpus else ([], "")
    with importing():
        request, notices = within_open_files(request, len(plan_and_limit_threads(request, memory)), len(gpus))
        cpus = plan_and_limit_threads(request, memory)
        import dask
        import pandas  # noqa: F401  # Dask would import it as the first worker arrives, which then waits

        from pipeline.cluster.dask.supervisor.local import LocalWorkers

        gc.freeze()
    dask.config.set({fork_server.METHOD: method})
    return LocalWorkers(request, folder, cpus, gpus, no_gpu_reason), notices


def _listen(
    commands: IO[str], pending: queue.SimpleQueue[str], is_awaited: threading.Event, folder: Path, log: Path
) -> None:
    while line := commands.readline().strip():
        if is_awaited.is_set():
            pending.put(line)
        is_awaited.set()  # the first line only asks for the greeting
    _stop(folder, log)


def _keep_trimming(log: Path) -> None:
    while True:
        time.sleep(0.25)
        trim(log)


def _stop(folder: Path, log: Path) -> NoReturn:
    try:
        kill_workers()
        trim(log)
        discard_folder(folder)
        if sys.platform != "win32" and os.getpgrp() == os.getpid():
            # This reaches orphans of crashed workers. multiprocessing's resource tracker ignores it, and so
            # lives just long enough to remove the nannies' semaphores.
            os.killpg(0, signal.SIGTERM)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
