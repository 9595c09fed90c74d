"""CSV and its relatives, as blocks of verbatim text. No row is ever skipped or padded to make it fit."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.data.headers import HEAD_ROWS, column_names, find_header
from pipeline.data.wording import Warn, counted, quoted
from pipeline.errors import InputError
from pipeline.spec.settings import Reading

_BLOCK_CHARACTERS = 4 * 2**20
_SEPARATORS = "\t;|,"  # a tie goes to the earlier, which is less often part of a value
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def read_delimited(path: Path, settings: Reading, warn: Warn) -> Iterator[pa.Table]:
    """At least one block. The schema's metadata holds the separator."""
    encoding = settings.encoding or "utf-8-sig"
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as raw, io.TextIOWrapper(raw, encoding, newline="") as text:
            yield from _blocks(text, settings, warn)
    except UnicodeError as error:
        raise _not_text(error) from None
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def text_table(rows: list[list[str]], schema: pa.Schema) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    return pa.Table.from_arrays([pa.array(cells, pa.string()) for cells in columns], schema=schema)


def _blocks(text: IO[str], settings: Reading, warn: Warn) -> Iterator[pa.Table]:
    above = len(list(islice(text, settings.skip_rows or 0)))
    head = list(islice(text, HEAD_ROWS))
    sample = "".join(head)
    if "\0" in sample:
        raise UnicodeError
    separator = _named_separator(settings.separator) if settings.separator else _likeliest_separator(head)
    dialect = {"delimiter": separator, "skipinitialspace": separator == " " or f'{separator} "' in sample}
    header, used = _header(head, dialect, settings.skip_rows is not None, warn)
    schema = pa.schema([(name, pa.string()) for name in column_names(header, warn)], {"separator": separator})
    yield schema.empty_table()
    lines, above = head[used:], above + used
    while lines := lines + text.readlines(_BLOCK_CHARACTERS):
        block, used = _parse_quickly(lines, schema, dialect), len(lines)
        if block is None:
            block, used = _parse_carefully(lines, text, schema, dialect, above)
        yield _without_empty_rows(block)
        lines, above = [], above + used


def _header(head: list[str], dialect: dict[str, Any], is_first: bool, warn: Warn) -> tuple[list[str], int]:
    """The header's cells, and the number of lines up to its end."""
    reader = csv.reader(head, **dialect)
    rows = [(cells, reader.line_num) for cells in reader]
    if is_first:
        rows = [row for row in rows if "".join(row[0]).strip()][:1]
    return rows[find_header([cells for cells, _ in rows], warn)]


def _parse_quickly(lines: list[str], schema: pa.Schema, dialect: dict[str, Any]) -> pa.Table | None:
    """Arrow's parser, trusted only when each line is one whole row: it accepts a quote that never closes."""
    if dialect["skipinitialspace"] or lines[-1].count('"') % 2:
        return None
    content = "".join(lines).encode()
    try:
        block = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=schema.names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=dialect["delimiter"], newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    whole = b'"' not in content or len(block) == len(lines)
    return block.replace_schema_metadata(schema.metadata) if whole else None


def _parse_carefully(
    lines: list[str], rest: Iterable[str], schema: pa.Schema, dialect: dict[str, Any], above: int
) -> tuple[pa.Table, int]:
    """The rows that begin in `lines`, and how many lines they take; or the line that is wrong."""
    reader = csv.reader(chain(lines, rest), strict=True, **dialect)
    rows = []
    while reader.line_num < len(lines):
        start = reader.line_num
        where = f"Line {above + start + 1}"
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(
                f"{where} has a quote that is not closed properly ({error}): {quoted(lines[start].rstrip())}. "
                "Close it, and double any quote inside a quoted field."
            ) from None
        if len(cells) == len(schema):
            rows.append(cells)
        elif "".join(cells).strip():
            raise InputError(
                f"{where} has {counted(len(cells), 'field')} where the header has {len(schema)}: "
                f"{quoted(lines[start].rstrip())}. Mend or remove the line, or check --separator and --skip-rows."
            )
    return text_table(rows, schema), reader.line_num


def _without_empty_rows(block: pa.Table) -> pa.Table:
    empty = pa.scalar(True)
    for column in block.columns:
        empty = pc.and_(empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
        if not pc.any(empty).as_py():
            return block
    return block.filter(pc.invert(empty))


def _likeliest_separator(head: list[str]) -> str:
    """The one that gives the most rows the same width.

    Sniffers that favour the most columns cut `1,5;2,5` at its commas, and take the header for a title.
    """

    def agreeing_rows(separator: str) -> int:
        widths = Counter(len(cells) for cells in csv.reader(head, delimiter=separator) if len(cells) > 1)
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=agreeing_rows)
    return best if agreeing_rows(best) else ","


def _named_separator(typed: str) -> str:
    separator = _SEPARATOR_NAMES.get(typed.lower(), typed)
    if len(separator) != 1 or separator in '"\r\n' or not separator.isascii():
        raise InputError(f"--separator is {typed!r}. Give one ASCII character, or 'tab'.")
    return separator


def _not_text(error: UnicodeError) -> InputError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" near {bytes(error.object[max(error.start - 20, 0) : error.end + 10])!r}"
    return InputError(
        f"The file is not text in the expected encoding{near}. Save it as UTF-8, or give --encoding: "
        "cp1252 for most Windows files, utf-16 for Excel's 'Unicode text'."
    )


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # an open member keeps the file open
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise InputError(f"The archive holds {len(members)} files. Extract the table and give its path.")
        return archive.open(members[0])


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": lambda path, mode: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
}
