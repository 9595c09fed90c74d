"""The user's own spellings of a missing value, given with --missing."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.parse.cells import Cells, matches
from pipeline.data.parse.numbers import AMBIGUOUS, Spelling, distinct_numbers


def code_numbers(codes: Sequence[str]) -> tuple[float, ...]:
    """The values of those codes that are numbers."""
    numbers = []
    for code in codes:
        with suppress(ValueError):
            numbers.append(float(code if _groups_thousands(code) else code.replace(",", ".")))
    return tuple(filter(math.isfinite, numbers))


def without_codes(cells: Cells, codes: Sequence[str]) -> Cells:
    """The column with each of `codes` as an empty cell. A number matches by value, and text in any letter case."""
    if not codes:
        return cells
    numbers = code_numbers(codes)
    if cells.is_numeric:
        found = is_code(cells.array.to_numpy(zero_copy_only=False), codes)
    else:
        texts, places = cells.distinct
        spellings = pa.array([code.strip().lower() for code in codes], texts.type)
        found = pc.is_in(pc.utf8_lower(texts), spellings).to_numpy(zero_copy_only=False)
        # What 1.000 means is known only when the column is parsed, which compares it with `missing_numbers`.
        for mark in ".," if numbers else "":
            found = found | (np.isin(distinct_numbers(cells, Spelling(mark)), numbers) & ~matches(texts, AMBIGUOUS))
        found = found[places]
    return Cells(cells.name, pc.if_else(found, None, cells.array), cells.rows, numbers)


def is_code(values: np.ndarray, codes: Sequence[str]) -> np.ndarray:
    """Which numbers are one of `codes`. Floats are compared in their own precision, where -999.9 is not exact."""
    with np.errstate(over="ignore"):
        return np.isin(values, np.array(code_numbers(codes), values.dtype if values.dtype.kind == "f" else float))


def _groups_thousands(code: str) -> bool:
    return len(code.rpartition(",")[2]) == 3
