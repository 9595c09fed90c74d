"""The predictions' file: written piece by piece, and put in place only when it is whole."""

import csv
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pipeline.errors import InputError, RunError
from pipeline.files import atomically
from pipeline.spec.settings import Predict

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_output(settings: Predict) -> None:
    out = settings.out
    if out.suffix.lower() not in (*_SEPARATORS, ".parquet") or out.is_dir():
        raise InputError(f"--out must name a .csv, .tsv or .parquet file, not {str(out)!r}.")
    if settings.data and out.resolve() == settings.data.resolve():
        raise InputError("--out is the input itself, which would be lost. Name another file.")


def kept_names(names: Sequence[Any], added: Collection[str], warn: Callable[[str], None]) -> list[Any]:
    """The input's column names, moved aside where one is also ours."""
    kept = list(names)
    for place, name in enumerate(names):
        if name in added:
            while kept[place] in added or kept[place] in names:
                kept[place] = f"input_{kept[place]}"
            warn(f"The input already has a column {name!r}. It is kept as {kept[place]!r}.")
    return kept


@contextmanager
def open_output(path: Path, warn: Callable[[str], None]) -> Iterator[Callable[[pa.Table, dict[str, pa.Array]], None]]:
    """Yields a function that appends a piece of the input with the columns to add to it."""
    separator = _SEPARATORS.get(path.suffix.lower())
    parquet: pyarrow.parquet.ParquetWriter | None = None

    def write(piece: pa.Table, added: dict[str, pa.Array]) -> None:
        nonlocal parquet
        table = pa.table([*piece.columns, *added.values()], [*kept_names(piece.column_names, added, warn), *added])
        if separator:
            _append_text(file, table, separator)
        else:
            parquet = parquet or stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
            parquet.write_table(table)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as draft, draft.open("wb") as file, ExitStack() as stack:
            yield write
    except OSError as error:
        raise RunError(f"Cannot write {path} ({error}). Check its folder's permissions and free space.") from None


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
