"""One writer for a folder, and readers whom pruning leaves alone."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, SoftFileLock

if sys.platform != "win32":
    import fcntl

_IN_USE = PermissionError if sys.platform == "win32" else BlockingIOError
_SECONDS_TO_SEE_A_STALE_LOCK = 1.0


def has_locks(folder: Path) -> bool:
    """Lustre and NFS may be mounted without."""
    if sys.platform != "win32":
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


def lock(path: Path) -> AbstractContextManager[Any]:
    """Take it, or raise filelock's `Timeout`. Where the file system has no locks, a file's presence is one."""
    if has_locks(path.parent):
        return FileLock(path).acquire(timeout=0)
    soft = path.with_suffix(".held")  # a folder that was copied here still has the other
    return SoftFileLock(soft).acquire(timeout=_SECONDS_TO_SEE_A_STALE_LOCK)


@contextmanager
def marked_as_read(path: Path) -> Iterator[None]:
    """Let `is_unread` see that the file is in use, where it exists and its file system has locks."""
    with ExitStack() as held:
        with suppress(OSError):
            file = held.enter_context(path.open("rb"))
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def is_unread(path: Path) -> Iterator[bool]:
    """While it is true, new readers wait. Without locks, no reader is seen."""
    with ExitStack() as held:
        try:
            if sys.platform == "win32":
                path.replace(path)  # which fails if the file is open
            elif has_locks(path.parent):
                fcntl.flock(held.enter_context(path.open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except FileNotFoundError:
            is_free = True
        except _IN_USE:
            is_free = False
        yield is_free
