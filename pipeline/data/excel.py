"""A sheet of an Excel workbook, as blocks of the text that it would have in a CSV file."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa

from pipeline.data.delimited import text_table
from pipeline.data.headers import HEAD_ROWS, column_names, find_header
from pipeline.data.wording import Warn, listed
from pipeline.errors import InputError, nearest
from pipeline.spec.settings import Reading

_BLOCK_ROWS = 20_000


def read_excel(path: Path, settings: Reading, warn: Warn) -> Iterator[pa.Table]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            sheet = _sheet(workbook, settings.sheet, warn)
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut the table short
            rows = enumerate(map(_texts, sheet.iter_rows()), start=1)
            yield from _blocks(islice(rows, settings.skip_rows or 0, None), settings.skip_rows is not None, warn)
    except (KeyError, SyntaxError) as error:  # a missing part, or broken XML
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None


def _sheet(workbook: Any, name: str | None, warn: Warn) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if name is None:
        name, *others = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"] or sheets
        if others:
            warn(f"Read the sheet {name!r}. For {listed(others)}, give --sheet.")
    if name not in sheets:
        raise InputError(f"The workbook has no sheet {name!r}. {nearest(name, sheets)}")
    return sheets[name]


def _blocks(rows: Iterator[tuple[int, list[str]]], header_is_first: bool, warn: Warn) -> Iterator[pa.Table]:
    rows = ((number, cells) for number, cells in rows if cells)
    head = list(islice(rows, HEAD_ROWS))
    start = find_header([cells for _, cells in head[: 1 if header_is_first else None]], warn)
    width = max(len(cells) for _, cells in head[start:])

    def padded(number: int, cells: list[str]) -> list[str]:
        if len(cells) > width:
            raise InputError(f"Row {number} of the sheet has a cell to the right of the table. Clear it.")
        return cells + [""] * (width - len(cells))

    schema = pa.schema([(name, pa.string()) for name in column_names(padded(*head[start]), warn)])
    yield schema.empty_table()
    body = chain(head[start + 1 :], rows)
    while block := [padded(*row) for row in islice(body, _BLOCK_ROWS)]:
        yield text_table(block, schema)


def _texts(row: Any) -> list[str]:
    """A row's cells, up to the last that holds anything."""
    texts = [_text(cell) for cell in row]
    while texts and not texts[-1].strip():
        texts.pop()
    return texts


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # a postcode, shown with its zeros
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)
