"""Finding a table's header, naming its columns, and matching the names that users type."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property

from pipeline import limits
from pipeline.data.wording import Warn, listed
from pipeline.errors import InputError, nearest

HEAD_ROWS = 100  # the rows that are looked at to find the header
_MAX_TITLE_ROWS = 30
_FIGURES = re.compile(r"[\d\s.,+-]*\d[\d\s.,+-]*")


def find_header(rows: Sequence[Sequence[str]], warn: Warn) -> int:
    """The first row that fills more than half of the table's width. Whatever is above it is reported."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    widest = max(map(len, filled), default=0)
    if not widest:
        raise InputError("The table is empty. It needs a header row, and data below it.")
    unnamed_index = [len(row) > 1 and not row[0].strip() and bool(row[1].strip()) for row in rows]
    header = next(i for i, cells in enumerate(filled) if 2 * (len(cells) + unnamed_index[i]) > widest)
    titles = [" ".join(cells) for cells in filled[:header] if cells]
    if len(titles) > _MAX_TITLE_ROWS or any(map(_FIGURES.fullmatch, titles)):
        raise InputError(
            f"Row {header + 1} of the file is much wider than the rows above it, which look like data. "
            "Mend that row, or say where the header is with --skip-rows."
        )
    if titles:
        warn(f"Skipped the text above the header: {listed(titles)}. If that is wrong, give --skip-rows.")
    return header


def column_names(header: Sequence[object], warn: Warn) -> list[str]:
    """Distinct, non-empty names without stray spaces."""
    if len(header) > limits.MAX_ENCODED_COLUMNS:
        raise InputError(
            f"The table has {len(header):,} columns; the limit is {limits.MAX_ENCODED_COLUMNS:,}. Remove some."
        )
    written = [str(cell).replace("\ufeff", "").strip() for cell in header]
    taken, names, renamed = set(written), {}, []
    for place, name in enumerate(written):
        if not name or name in names:
            name = f"{name}_{place + 1}" if name else f"Unnamed: {place}"
            while name in taken:
                name += "_"
            taken.add(name)
            renamed.append(name)
        names[name] = place
    if renamed:
        warn(f"Some headers are empty or repeated. Those columns are now called {listed(renamed)}.")
    return list(names)


class Names:
    """A table's column names, matched exactly or else regardless of case and spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        self.places = {name: place for place, name in enumerate(names)}

    @cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.places:
            found.setdefault(folded(name), []).append(name)
        return found

    def find(self, typed: str, purpose: str) -> str:
        if typed in self.places:
            return typed
        matches = self._by_folded.get(folded(typed), [])
        if len(matches) == 1:
            return matches[0]
        raise InputError(f"The table has no column {typed!r} ({purpose}). {self._remedy(typed)}")

    def _remedy(self, typed: str) -> str:
        if len(self.places) == 1:
            return f"Its only column is {listed(self.places)}: if it should have more, give --separator."
        if 2 * sum(bool(_FIGURES.fullmatch(name.split("_")[0])) for name in self.places) > len(self.places):
            return f"Its header, {listed(self.places)}, looks like data: if so, add a row of names above it."
        return nearest(typed, self.places)


def folded(name: str) -> str:
    """A name without its case, and with any run of spaces or underscores as one space."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()
