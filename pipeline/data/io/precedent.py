"""How the table that a stored model trained on was read, so that a later file's values mean the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from pipeline.data.dataset import Schema
from pipeline.data.io.headers import folded

_LARGEST_FRACTION = 2.0  # a column of plain numbers that passes this is not known to hold shares of one


@dataclass(frozen=True)
class Precedent:
    """Names are `folded`. The defaults are for a table that no model has seen."""

    fractions: frozenset[str] = frozenset()  # columns in which a sheet's 27% is 0.27
    decimal_commas: frozenset[str] = frozenset()
    int96_unit: str = "us"  # format 1 read Spark's timestamps as nanoseconds, which wrap round after 2262

    @classmethod
    def of(cls, schemas: Iterable[Schema], plain: Iterable[str] = (), int96_unit: str = "us") -> Self:
        """`plain` names further columns that training took as they were."""
        fractions = set(plain)
        commas: set[str] = set()
        for schema in schemas:
            fractions.update(_without_percent_signs(schema))
            commas.update(column.name for column in schema.features if column.decimal == ",")
        return cls(frozenset(map(folded, fractions)), frozenset(map(folded, commas)), int96_unit)


NO_PRECEDENT = Precedent()


def _without_percent_signs(schema: Schema) -> Iterator[str]:
    for column in schema.features:
        largest = max(abs(column.low or 0), abs(column.high or 0))
        if column.unit != "%" and "%" not in "".join(column.categories) and largest <= _LARGEST_FRACTION:
            yield column.name
    if "%" not in "".join(schema.classes):
        yield from (name for name in schema.targets if name not in schema.percent_targets)
