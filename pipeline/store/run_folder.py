"""The folder of one cross-validation: its outputs, and the saved fits from which it resumes."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from pipeline.data.dataset import Dataset
from pipeline.errors import InputError, RunError
from pipeline.files import discard_folder, remedy_for, require_replaceable, write_json
from pipeline.messages import Warn
from pipeline.records import CvSummary
from pipeline.results import FitResult
from pipeline.store.run_checkpoints import Checkpoints
from pipeline.store.run_tables import write_csv, write_fits

FORMAT = 1
MARKER = "manyfit-run.json"
LOCK = f".{MARKER}.lock"
CHECKPOINTS = "fits.sqlite"
SUMMARY = "summary.json"
REPORT = "report.html"
SCORES = "scores.csv"
PREDICTIONS = "predictions.parquet"
CURVES = "curves.parquet"
TRIALS = "trials.csv"
IMPORTANCE = "importance.csv"
# The summary, which marks a finished run, goes first.
_OUTPUTS = (SUMMARY, REPORT, SCORES, PREDICTIONS, CURVES, TRIALS, IMPORTANCE)


class RunFolder:
    """An open run folder, to be used from the thread that opened it."""

    def __init__(self, path: Path, dataset: Dataset, checkpoints: Checkpoints) -> None:
        self.path = path
        self._dataset, self._checkpoints = dataset, checkpoints
        self._recorded: dict[str, list[tuple[str | None, int, str]]] = {}

    def saved_keys(self) -> Collection[str]:
        """The keys of the successful fits of this and earlier runs. Failed fits are always run again."""
        return self._checkpoints.keys

    def load(self, keys: Iterable[str]) -> Iterator[FitResult]:
        return map(self._checkpoints.load, keys)

    def save(self, results: Sequence[FitResult]) -> None:
        """Keep a batch of fits, so that they outlive a kill."""
        with _writing(self.path, RunError):
            self._checkpoints.save(results)

    def record(self, result: FitResult) -> None:
        """Count a fit, new or reused, as part of this run's outputs."""
        if result.prediction is not None:
            self.save([result])  # if it is not already: the outputs are streamed from the saved fits
            self._recorded.setdefault(result.model, []).append((result.by, result.split, result.key))

    def keep(self, model: str, fits: Sequence[tuple[str | None, int, str, bytes]]) -> None:
        """Save and record a batch of packed fits: each one's group, split, key and checkpoint."""
        with _writing(self.path, RunError):
            self._checkpoints.put({key: checkpoint for _, _, key, checkpoint in fits})
        self._recorded.setdefault(model, []).extend(each[:3] for each in fits)

    def recorded(self, model: str) -> Iterator[FitResult]:
        """This run's successful fits of a model, by group and split."""
        for by, split, key in sorted(self._recorded.get(model, ())):
            result = self._checkpoints.load(key)
            result.model, result.by, result.split = model, by, split
            yield result

    def finish(self, summary: CvSummary, scores: pd.DataFrame, others: Mapping[str, pd.DataFrame] = {}) -> None:
        """Write the outputs, each whole or not at all, and the summary last. `others` are tables by file name."""
        fits = (fit for model in summary["models"] for fit in self.recorded(model))
        with _writing(self.path, RunError):
            for name, table in {SCORES: scores, **others}.items():
                write_csv(self.path / name, table)
            write_fits(self.path / PREDICTIONS, self.path / CURVES, self._dataset, fits)
            write_json(self.path / SUMMARY, summary)


def check_run_folder(path: Path) -> None:
    """Refuse a path that is neither new, nor empty, nor a run that this version can continue."""
    with _writing(path, InputError):
        if not path.exists():
            return
        if not path.is_dir():
            raise InputError(f"{path} is a file. Give --out a folder.")
        if (path / MARKER).exists():
            _check_format(path / MARKER)
        # A run killed while claiming the folder leaves only its lock and a draft of the marker.
        elif any(not entry.name.startswith(f".{MARKER}.") for entry in path.iterdir()):
            raise InputError(f"{path} is not empty and is not a manyfit run. Give --out a new or empty folder.")


def _check_format(marker: Path) -> None:
    try:
        newer = json.loads(marker.read_bytes())["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{marker} is damaged, so its folder is left as it is. Give --out another folder.") from None
    if newer:
        raise InputError(f"{marker.parent} was written by a newer manyfit. Upgrade, or give --out another folder.")


@contextmanager
def open_run(path: Path, dataset: Dataset, *, fresh: bool, warn: Warn) -> Iterator[RunFolder]:
    """Hold the run folder at `path`. An earlier run's outputs are removed at once."""
    check_run_folder(path)
    discard = False
    try:
        with ExitStack() as held:
            with _writing(path, InputError):
                created = not path.exists()
                path.mkdir(parents=True, exist_ok=True)
                held.enter_context(_lock(path))
                discard = created = created and not (path / MARKER).exists()  # another run may have been quicker
                _claim(path)
                checkpoints = held.enter_context(closing(Checkpoints(path / CHECKPOINTS, fresh=fresh, warn=warn)))
            try:
                yield RunFolder(path, dataset, checkpoints)
            finally:
                discard = created and not checkpoints.keys and not (path / SUMMARY).exists()
    except BaseException:
        if discard:
            discard_folder(path)
        raise


def _lock(path: Path) -> Any:
    try:
        return FileLock(path / LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is using {path}. Wait for it, or give --out another folder.") from None


def _claim(path: Path) -> None:
    """Mark the folder as ours, and clear away whatever could pass for this run's results."""
    if not (path / MARKER).exists():
        write_json(path / MARKER, {"format": FORMAT})
    for name in _OUTPUTS:
        require_replaceable(path / name)  # all, before any is lost
    for name in _OUTPUTS:
        for leftover in (path / name, *path.glob(f".{name}.*.part")):
            leftover.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise kind(
            f"Cannot write to the run folder {path} ({error}). {remedy_for(error)} Or give --out another folder."
        ) from error
