"""Finished fits in one SQLite file, each under the digest of everything that determined it."""

import sqlite3
import sys
import uuid
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.base.files import remedy_for
from pipeline.base.messages import Caution, Warn
from pipeline.errors import RunError
from pipeline.results import Curve, FitResult, Prediction
from pipeline.store.arrays import decode_arrays, encode_arrays

_NEWEST_LINEAGES = 8  # of one model, among which a run looks for its fits
_OTHER_PREDICTIONS = ("shuffled", "held_out")


class Checkpoints:
    """Every key in `keys` was intact when the file was opened, or has been saved since.

    A *lineage* names fits of one model that are known to have been made alike. It is part of their keys.
    """

    def __init__(self, path: Path, *, fresh: bool, warn: Warn) -> None:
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
            warn(Caution("damaged-fits", f"The saved fits in {path} are damaged ({error}), and will be refitted."))
            self.close()
            self._delete()
            self._connect()
        else:
            if damaged:
                warn(
                    Caution(
                        "damaged-fits", f"{damaged:,} of the saved fits in {path} are damaged, and will be refitted."
                    )
                )

    def save(self, results: Sequence[FitResult]) -> None:
        """Save the successful fits among `results`: all of them or, if interrupted, none."""
        self.put({fit.key: encode_fit(fit) for fit in results if fit.prediction and fit.key not in self.keys})

    def put(self, new: Mapping[str, bytes]) -> None:
        if not (new := {key: fit for key, fit in new.items() if key not in self.keys}):
            return
        try:
            self._insert(new)
        except (OSError, sqlite3.DatabaseError) as error:
            raise RunError(f"Cannot write to {self._path} ({error}). {remedy_for(error)}") from error

    def _insert(self, new: Mapping[str, bytes]) -> None:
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
        # A commit to the write-ahead log survives a kill without waiting for the disk. A power cut may cost the
        # latest batches. Held exclusively, the log needs no shared memory, which network filesystems lack.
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
    assert result.prediction is not None
    test = result.test.astype(np.min_scalar_type(result.test.max(initial=0)))  # or they are half of a small fit
    parts = {"": {"test": test, **result.prediction.outputs}}
    parts |= {name: each.outputs for name in _OTHER_PREDICTIONS if (each := getattr(result, name))}
    for place, curve in enumerate(result.curves.values()):
        parts[str(place)] = {name: losses for name, losses in vars(curve).items() if losses is not None}
    about = result.model, int(result.split), result.by, int(result.n_train), result.engine, result.gap, *result.curves
    return encode_arrays({"fit": about} | ({"shares": result.shares} if result.shares else {}), parts)


def decode_fit(key: str, fit: bytes, *, reused: bool = False) -> FitResult:
    header, parts = decode_arrays(fit)
    model, split, by, n_train, engine, gap, *networks = header["fit"]
    test = parts[""].pop("test").astype(np.intp)
    result = FitResult(model, split, by, key, n_train, test, Prediction(**parts[""]), engine, reused=reused, gap=gap)
    for place, network in enumerate(networks):
        result.curves[network] = Curve(**parts[str(place)])
    for name in parts.keys() & _OTHER_PREDICTIONS:
        setattr(result, name, Prediction(**parts[name]))
    result.shares = header.get("shares", {})
    return result
