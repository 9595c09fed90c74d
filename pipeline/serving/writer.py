"""The predictions' file: written piece by piece, and put in place only when it is whole."""

import csv
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from pipeline.base.files import is_same_file, remedy_for, replacing, require_replaceable
from pipeline.base.messages import Caution, Warn
from pipeline.base.spreadsheets import FORMULA, NUMBER, inert
from pipeline.data.io.locations import files_in, is_remote, lies_among
from pipeline.data.io.parquet import is_parquet
from pipeline.errors import InputError, RunError

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_output(out: Path, table: Path, *, force: bool) -> None:
    """Refuse an --out whose writing would lose anything but earlier predictions."""
    if out.suffix.lower() not in (*_SEPARATORS, ".parquet") or (out.exists() and not out.is_file()):
        raise InputError(f"--out must name a .csv, .tsv or .parquet file, not {str(out)!r}.")
    if is_in_table(out, table):
        raise InputError("--out is the input or a part of it, which would be lost or spoiled. Name a file elsewhere.")
    try:
        if out.exists() and out.stat().st_size and not (force or holds_predictions(out)):
            raise InputError(f"{out} exists, and is not an earlier prediction. Name another file, or add --force.")
        require_replaceable(out)
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error}). {remedy_for(error)}") from None


def is_in_table(out: Path, table: Path) -> bool:
    if is_remote(table) or not table.is_dir():
        return is_same_file(out, table)
    return is_parquet(out) and (lies_among(out, table) or any(is_same_file(out, file) for file in files_in(table)))


def holds_predictions(path: Path, *, versioned: bool = True) -> bool:
    """Whether it ends with the columns that we add. To a table that was made from one, someone has added more."""
    try:
        if separator := _separator_of(path):
            with path.open(encoding="utf-8", newline="") as file:
                names = next(csv.reader(file, delimiter=separator), [])
        else:
            names = pyarrow.parquet.read_schema(path).names
    except (ValueError, csv.Error):
        return False
    others = [name for name in names if not name.startswith(("proba_", "quantile_"))]
    if versioned and others[-1:] != ["version"]:
        return False
    return any(name.partition("_")[0] == "predicted" for name in others[: len(others) - versioned][-1:])


def _separator_of(path: Path) -> str | None:
    """An export's script writes CSV under any name."""
    return None if path.suffix.lower() == ".parquet" else _SEPARATORS.get(path.suffix.lower(), ",")


def kept_names(names: Sequence[Any], added: Collection[str], warn: Warn) -> list[Any]:
    """The input's column names, moved aside where one is also ours."""
    kept = list(names)
    for place, name in enumerate(names):
        if name in added:
            while kept[place] in added or kept[place] in names:
                kept[place] = f"input_{kept[place]}"
            warn(
                Caution(
                    "column-moved-aside",
                    f"The input already has a column {name!r}. It is kept as {kept[place]!r}.",
                    name,
                )
            )
    return kept


@contextmanager
def open_output(path: Path, warn: Warn) -> Iterator[Callable[[pa.Table, dict[str, pa.Array]], None]]:
    """Yields a function that appends a piece of the input with the columns to add to it."""
    separator = _separator_of(path)
    parquet: pyarrow.parquet.ParquetWriter | None = None

    def write(piece: pa.Table, added: dict[str, pa.Array]) -> None:
        nonlocal parquet
        table = pa.table([*piece.columns, *added.values()], [*kept_names(piece.column_names, added, warn), *added])
        if separator:
            # A text file's cells are copied as they are: a spreadsheet would have read them no differently there.
            verbatim = piece.num_columns if b"separator" in (piece.schema.metadata or {}) else 0
            _append_text(file, _as_text_only(table, verbatim), separator)
        else:
            parquet = parquet or stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
            parquet.write_table(table)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing([path]) as [draft], draft.open("wb") as file, ExitStack() as stack:
            yield write
    except OSError as error:
        raise RunError(f"Cannot write {path} ({error}). {remedy_for(error)}") from None


def _as_text_only(table: pa.Table, start: int) -> pa.Table:
    """The table with nothing that a spreadsheet would run, from column `start` on."""
    for place in range(start, table.num_columns):
        column = table.column(place)
        if pa.types.is_string_view(column.type):
            column = column.cast(pa.large_string())
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            formula, number = (pc.match_substring_regex(column, f"^(?:{each})") for each in (FORMULA, f"{NUMBER}$"))
            column = pc.if_else(pc.and_not(formula, number), pc.utf8_replace_slice(column, 0, 0, "'"), column)
        table = table.set_column(place, inert(table.column_names[place]), column)
    return table


def _append_text(file: IO[bytes], table: pa.Table, separator: str) -> None:
    if not file.tell():
        header = io.StringIO()
        csv.writer(header, delimiter=separator, lineterminator="\n").writerow(table.column_names)
        file.write(header.getvalue().encode())
    # Arrow quotes all text or none, and every cell of a text file is text. So quote only pieces that need it.
    for quoting in ("none", "needed"):
        try:
            options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
            pyarrow.csv.write_csv(table, buffer := pa.BufferOutputStream(), options)
            file.write(buffer.getvalue())
            return
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            problem = error
    raise InputError(f"A column of the input cannot be written as text ({problem}). Make --out a .parquet file.")
