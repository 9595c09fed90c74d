"""Reading a table from a file, whole or in pieces. Text stays verbatim text; `columns` gives it meaning."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa

from pipeline.data.delimited import read_delimited
from pipeline.data.parquet import is_parquet, read_parquet
from pipeline.data.wording import Warn
from pipeline.errors import InputError, nearest
from pipeline.spec.settings import Reading, flag

_DAMAGE = (OSError, EOFError, pa.ArrowException, csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".npy", ".npz", ".pkl", ".tar")


def read_table(settings: Reading, warn: Warn) -> pd.DataFrame:
    """The whole table, in Arrow-backed columns. `attrs["separator"]` is that of a text file."""
    blocks, room = [], psutil.virtual_memory().available // 2
    for block in _blocks(settings, warn):
        blocks.append(block)
        if (room := room - block.nbytes) < 0:
            raise InputError(f"{settings.data} does not fit in half of the free memory. Use fewer rows or columns.")
    table = pa.concat_tables(blocks)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype, use_threads=False)
    frame.attrs["separator"] = (table.schema.metadata or {}).get(b"separator", b"").decode()
    return frame


def read_pieces(settings: Reading, warn: Warn, rows: int) -> Iterator[pa.Table]:
    """The table in pieces of `rows` rows with one schema. Only the last is shorter, and only a lone one empty."""
    blocks = _blocks(settings, warn)
    waiting, started = next(blocks), False
    for block in blocks:
        waiting = pa.concat_tables([waiting, block])
        while len(waiting) >= rows:
            # A slice would keep its whole block alive, and be pickled with it.
            yield _copied(waiting.slice(0, rows))
            waiting, started = waiting.slice(rows), True
    if len(waiting) or not started:
        yield _copied(waiting)


def _copied(table: pa.Table) -> pa.Table:
    columns = [pa.concat_arrays(column.chunks) if column.num_chunks else column for column in table.columns]
    return pa.Table.from_arrays(columns, names=table.column_names)


def _blocks(settings: Reading, warn: Warn) -> Iterator[pa.Table]:
    path = _existing(settings.data)
    try:
        if path.is_dir() or is_parquet(path):
            _refuse_unused(settings, "Parquet", "encoding", "separator", "skip_rows", "sheet")
            yield from read_parquet(path, warn)
        elif path.suffix.lower() in (".xlsx", ".xlsm"):
            from pipeline.data.excel import read_excel  # openpyxl is slow to import

            _refuse_unused(settings, "Excel", "encoding", "separator")
            yield from read_excel(path, settings, warn)
        elif other := [suffix for suffix in path.suffixes[-2:] if suffix.lower() in _OTHER_FORMATS]:
            raise InputError(f"{other[0]} files are not read. Save {path.name} as CSV, Parquet or .xlsx.")
        else:
            _refuse_unused(settings, "a text file", "sheet")
            yield from read_delimited(path, settings, warn)
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is whole, and what its name says.") from None


def _existing(path: Path | None) -> Path:
    if path is None:
        raise InputError("No table was given. Name a CSV, Parquet or Excel file.")
    path = path.expanduser()
    try:
        if path.exists():
            return path
        neighbours = sorted(other.name for other in path.parent.iterdir())
    except OSError:
        neighbours = []
    raise InputError(f"There is no file {str(path)!r}. {nearest(path.name, neighbours) or 'Check the path.'}")


def _refuse_unused(settings: Reading, kind: str, *names: str) -> None:
    if unused := settings.given(*names):
        raise InputError(f"{flag(unused[0])} would do nothing for {kind}. Remove it.")
