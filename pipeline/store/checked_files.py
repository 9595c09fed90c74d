"""Reading the files that a manifest lists, each checked against its SHA-256."""

import hashlib
from collections.abc import Mapping
from pathlib import Path


class CheckedFiles:
    """Whatever is wrong with one is an OSError."""

    def __init__(self, folder: Path, checksums: Mapping[str, str]) -> None:
        for name in checksums:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise OSError(f"the manifest names {name}, which is outside it")
        self.folder, self.checksums = folder, checksums

    def read(self, name: str) -> bytes:
        data = (self.folder / name).read_bytes()
        self._compare(name, hashlib.sha256(data).hexdigest())
        return data

    def check(self, name: str) -> None:
        """Without holding it."""
        self._compare(name, _checksum(self.folder / name))

    def _compare(self, name: str, found: str) -> None:
        if found != self.checksums[name]:
            raise OSError(f"{name} has changed since it was written")


def checksums_in(folder: Path, pattern: str = "**/*") -> dict[str, str]:
    paths = sorted(path for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in paths}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
