"""Finished fits in one SQLite file, each under the digest of everything that determined it."""

import json
import math
import sqlite3
import sys
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.results import Curve, FitResult, Prediction

_SHUFFLED = ("shuffled values", "shuffled probabilities", "shuffled decisions")
_LATER = ("decisions", "bounds", *_SHUFFLED)  # come last and under keys of their own, so the format is as it was

_NEWEST_LINEAGES = 8  # of one model, among which a run looks for its fits

_DECODER = json.JSONDecoder()
_AFTER_THE_FIT = b', "stages": '  # in a header. No text can hold it, since JSON escapes quotes


class Checkpoints:
    """Every key in `keys` was intact when the file was opened, or has been saved since.

    A *lineage* names fits of one model that are known to have been made alike. It is part of their keys.
    """

    def __init__(self, path: Path, *, fresh: bool, warn: Callable[[str], None]) -> None:
        self._path = path
        self.keys: set[str] = set()
        self._new_lineages: list[tuple[str, str]] = []  # saved with the next fits
        self._is_to_be_cleared = fresh  # likewise, so that a run that is refused has lost nothing
        if fresh:
            return
        try:
            self._connect()
            damaged = self._verify()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            warn(f"The saved fits in {path} are damaged ({error}), and will be refitted.")
            self.close()
            self._delete()
            self._connect()
        else:
            if damaged:
                warn(f"{damaged:,} of the saved fits in {path} are damaged, and will be refitted.")

    def save(self, results: Sequence[FitResult]) -> None:
        """Save the successful fits among `results`: all of them or, if interrupted, none."""
        self.put({fit.key: encode_fit(fit) for fit in results if fit.prediction and fit.key not in self.keys})

    def put(self, new: Mapping[str, bytes]) -> None:
        if not new:
            return
        if self._is_to_be_cleared:
            self._delete()
            self._connect()
            self._is_to_be_cleared = False
        with self._database:
            self._database.executemany("INSERT INTO lineages VALUES (?, ?)", self._new_lineages)
            rows = [(key, _checksum(key.encode(), fit), fit) for key, fit in new.items()]
            self._database.executemany("INSERT OR REPLACE INTO fits VALUES (?, ?, ?)", rows)
        self.keys.update(new)
        self._new_lineages.clear()

    def lineages(self, model: str) -> list[str]:
        """The newest first."""
        query = "SELECT lineage FROM lineages WHERE model = ? ORDER BY rowid DESC LIMIT ?"
        return [each for (each,) in self._database.execute(query, (model, _NEWEST_LINEAGES))] if self.keys else []

    def new_lineage(self, model: str) -> str:
        self._new_lineages.append((model, lineage := uuid.uuid4().hex))
        return lineage

    def load(self, key: str) -> FitResult:
        (fit,) = self._database.execute("SELECT fit FROM fits WHERE key = ?", (key,)).fetchone()
        return decode_fit(key, fit, reused=True)

    def close(self) -> None:
        if not self._is_to_be_cleared:
            self._database.close()

    def _connect(self) -> None:
        self._database = _open(self._path)
        # A commit to the write-ahead log survives a kill without waiting for the disk. Held exclusively,
        # the log needs no shared memory, which network filesystems lack.
        self._database.executescript("""
            PRAGMA page_size = 32768;
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS fits (key TEXT PRIMARY KEY, checksum INTEGER, fit BLOB);
            CREATE TABLE IF NOT EXISTS lineages (model TEXT, lineage TEXT);
        """)

    def _verify(self) -> int:
        """Find the intact fits; delete and count the others. SQLite checks its own structure, but not the contents."""
        keys, damaged = set(), []
        rows = self._database.execute(
            # Going through the index, as `load` will, checks that too.
            "SELECT rowid, CAST(key AS BLOB), CAST(checksum AS INTEGER), CAST(fit AS BLOB) FROM fits ORDER BY key"
        )
        for rowid, key, checksum, fit in rows:
            if key and fit and _checksum(key, fit) == checksum:
                keys.add(key.decode())
            else:
                damaged.append((rowid,))
        with self._database:
            self._database.executemany("DELETE FROM fits WHERE rowid = ?", damaged)
        self._database.execute("SELECT * FROM lineages").fetchall()  # so that its damage shows now too
        self.keys = keys
        return len(damaged)

    def _delete(self) -> None:
        """An empty file is an empty database, and keeps its permissions."""
        file = self._path.resolve()
        for suffix in ("-wal", "-journal"):
            file.with_name(file.name + suffix).unlink(missing_ok=True)
        file.write_bytes(b"")


def _open(path: Path) -> sqlite3.Connection:
    """The run folder has a lock of its own, and SQLite's would fail on a file system that has none."""
    if sys.platform == "win32":
        return sqlite3.connect(path)
    return sqlite3.connect(f"{path.absolute().as_uri()}?vfs=unix-none", uri=True)


def _checksum(key: bytes, fit: bytes) -> int:
    return zlib.crc32(fit, zlib.crc32(key))


def encode_fit(result: FitResult) -> bytes:
    """A line of JSON, then the bytes of the arrays that it describes."""
    assert result.prediction is not None
    test = result.test.astype(np.min_scalar_type(result.test.max(initial=0)))  # or they are half of a small fit
    arrays = [test, result.prediction.values, result.prediction.probabilities]
    arrays += [losses for curve in result.curves.values() for losses in (curve.loss, curve.validation_loss)]
    later = {"decisions": result.prediction.decisions, "bounds": result.prediction.bounds}
    later |= dict(zip(_SHUFFLED, vars(result.shuffled).values(), strict=False)) if result.shuffled else {}
    header: dict[str, Any] = {
        "fit": [result.model, int(result.split), result.by, int(result.n_train), result.engine],
        "stages": list(result.curves),
        "arrays": [None if array is None else [array.dtype.str, array.shape] for array in arrays],
    }
    if result.gap is not None:
        header["gap"] = result.gap
    for name, array in later.items():
        if array is not None:
            header[name] = [array.dtype.str, array.shape]
            arrays.append(array)
    return b"".join([json.dumps(header).encode(), b"\n", *(array.tobytes() for array in arrays if array is not None)])


def decode_fit(key: str, fit: bytes, *, reused: bool = False) -> FitResult:
    """Its arrays share one copy of the bytes."""
    middle, end = fit.index(_AFTER_THE_FIT), fit.index(b"\n")
    model, split, by, n_train, engine = _DECODER.raw_decode(fit[:middle].decode(), len('{"fit": '))[0]
    stages, gap, layouts = _described(fit[middle + 1 : end])
    buffer = bytearray(memoryview(fit)[end + 1 :])
    arrays: list[Any] = [layout and np.ndarray(layout[0], layout[1], buffer, layout[2]) for layout in layouts]
    decisions, bounds, *shuffled = arrays[-len(_LATER) :]
    test, prediction = arrays[0].astype(np.intp), Prediction(arrays[1], arrays[2], decisions, bounds)
    result = FitResult(model, split, by, key, n_train, test, prediction, engine, reused=reused, gap=gap)
    if stages:
        result.curves = dict(zip(stages, map(Curve, arrays[3::2], arrays[4::2]), strict=False))
    if shuffled[0] is not None:
        result.shuffled = Prediction(*shuffled)
    return result


@lru_cache(maxsize=256)
def _described(common: bytes) -> tuple[list[str], float | None, list[Any]]:
    """The rest of a header, which most fits share: the stages, the gap, and each array's shape, type and offset."""
    header, layouts, offset = json.loads(b"{" + common), list[Any](), 0
    for each in [*header["arrays"], *map(header.get, _LATER)]:
        layouts.append(each and (tuple(each[1]), np.dtype(each[0]), offset))
        offset += np.dtype(each[0]).itemsize * math.prod(each[1]) if each else 0
    return header["stages"], header.get("gap"), layouts
