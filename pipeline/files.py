"""Where we keep files, and writing them so that a reader, or a crash, never sees half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

CACHE_VARIABLE = "MANYFIT_CACHE"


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
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
