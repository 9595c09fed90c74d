"""Finished fits in one SQLite file, each under the digest of everything that determined it."""

import json
import math
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.results import Curve, FitResult, Prediction

_SHUFFLED = ("shuffled values", "shuffled probabilities", "shuffled decisions")
_LATER = ("decisions", "bounds", *_SHUFFLED)  # come last and under keys of their own, so the format is as it was


class Checkpoints:
    """Every key in `keys` was intact when the file was opened, or has been saved since."""

    def __init__(self, path: Path, *, fresh: bool, warn: Callable[[str], None]) -> None:
        self._path = path
        self.keys: set[str] = set()
        if fresh:
            self._delete()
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
        new = {fit.key: _encode(fit) for fit in results if fit.prediction is not None and fit.key not in self.keys}
        if not new:
            return
        with self._database:
            rows = [(key, _checksum(key.encode(), fit), fit) for key, fit in new.items()]
            self._database.executemany("INSERT OR REPLACE INTO fits VALUES (?, ?, ?)", rows)
        self.keys.update(new)

    def load(self, key: str) -> FitResult:
        (fit,) = self._database.execute("SELECT fit FROM fits WHERE key = ?", (key,)).fetchone()
        return _decode(key, fit)

    def close(self) -> None:
        self._database.close()

    def _connect(self) -> None:
        self._database = sqlite3.connect(self._path)
        # A commit to the write-ahead log survives a kill without waiting for the disk. Held exclusively,
        # the log needs no shared memory, which network filesystems lack.
        self._database.executescript("""
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS fits (key TEXT PRIMARY KEY, checksum INTEGER, fit BLOB);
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
        self.keys = keys
        return len(damaged)

    def _delete(self) -> None:
        for suffix in ("-wal", "-journal", ""):
            self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)


def _checksum(key: bytes, fit: bytes) -> int:
    return zlib.crc32(fit, zlib.crc32(key))


def _encode(result: FitResult) -> bytes:
    """A line of JSON, then the bytes of the arrays that it describes."""
    assert result.prediction is not None
    arrays = [result.test, result.prediction.values, result.prediction.probabilities]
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


def _decode(key: str, fit: bytes) -> FitResult:
    offset = fit.index(b"\n") + 1
    header = json.loads(fit[:offset])
    arrays: list[Any] = []
    for layout in [*header["arrays"], *map(header.get, _LATER)]:
        array = None if layout is None else _read_array(fit, offset, *layout)
        offset += 0 if array is None else array.nbytes
        arrays.append(array)
    test, values, probabilities, *losses = arrays[: -len(_LATER)]
    decisions, bounds, *shuffled = arrays[-len(_LATER) :]
    model, split, by, n_train, engine = header["fit"]
    curves = dict(zip(header["stages"], map(Curve, losses[::2], losses[1::2]), strict=True))
    prediction = Prediction(values, probabilities, decisions, bounds)
    result = FitResult(model, split, by, key, n_train, test, prediction, engine, curves=curves, reused=True)
    result.gap, result.shuffled = header.get("gap"), None if shuffled[0] is None else Prediction(*shuffled)
    return result


def _read_array(fit: bytes, offset: int, dtype: str, shape: list[int]) -> np.ndarray:
    return np.frombuffer(fit, dtype, math.prod(shape), offset).reshape(shape).copy()
