"""Where we keep files, and writing them so that a reader, or a crash, never sees half of one."""

import errno
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

if sys.platform != "win32":
    import fcntl

_IN_USE = PermissionError if sys.platform == "win32" else BlockingIOError
CACHE_VARIABLE = "MANYFIT_CACHE"
_HELD_OPEN = (5, 32)  # Windows's "access denied" and "sharing violation"
_SECONDS_OF_PATIENCE = 2.0
T = TypeVar("T")


def remedy_for(error: BaseException) -> str:
    """For a file that cannot be written."""
    if getattr(error, "winerror", None) in _HELD_OPEN:
        return "If another program, such as Excel, has the file open, close it there. Otherwise check its permissions."
    return "Check its permissions and free space."


def patiently(action: Callable[..., T], *arguments: Any) -> T:
    """Windows will not replace, rename or remove what is open, as it is for an instant in a reader or a scanner."""
    deadline = time.monotonic() + _SECONDS_OF_PATIENCE
    while True:
        try:
            return action(*arguments)
        except OSError as error:
            # A file that is removed while it is open stays in its folder until it is closed.
            is_held = isinstance(error, PermissionError) or error.errno == errno.ENOTEMPTY
            if not is_held or sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def discard_folder(path: Path) -> None:
    """Remove as much of it as can be removed, if it exists."""
    try:
        patiently(shutil.rmtree, path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def require_replaceable(path: Path) -> None:
    """Raise now, before the work, if a program has the file open on Windows."""
    if sys.platform == "win32" and path.is_file():
        patiently(path.replace, path)


def cache_folder(name: str) -> Path | None:
    """A folder of ours in the user's cache, if one can be written."""
    folder = Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("manyfit")) / name
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write; it is flushed to disk and replaces `path` only if the block finishes."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        patiently(draft.replace, path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomically(path) as draft:
        draft.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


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
    """While it is true, new readers wait."""
    with ExitStack() as held:
        try:
            if sys.platform == "win32":
                path.replace(path)  # which fails if the file is open
            else:
                fcntl.flock(held.enter_context(path.open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except FileNotFoundError:
            is_free = True
        except _IN_USE:
            is_free = False
        yield is_free


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
