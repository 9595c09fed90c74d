"""Data frames for models that take X as it is: what training saw of each column, and new rows in those types."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.data.dataset import MISSING
from pipeline.data.few_rows import as_categories, is_as_trained, plain_cells
from pipeline.data.io.conventions import holds_fractions
from pipeline.data.parse.cells import Cells, FrameCells
from pipeline.data.parse.dates import parse_dates
from pipeline.data.parse.labels import match_labels, read_labels
from pipeline.data.parse.missing import is_code, without_codes
from pipeline.data.parse.numbers import Spelling, parse_numbers
from pipeline.errors import InputError

_EXACT = 2**53  # a float holds every whole number up to here
_MOST_LABELS = 1_000  # of a text column, to be remembered
_HOLDS = {"string": "text", "boolean": "boolean", "date": "day", "datetime": "date", "datetime64": "date"}
_HOLDS["mixed-integer"] = "mixed"  # such as 1, 2 and "3+"
_HOLDS |= dict.fromkeys(("integer", "floating", "mixed-integer-float"), "number")

_POLARS = "polars types"  # in a converted frame's `attrs`

Notes = Mapping[str, Mapping[str, Any]]  # by column: how a file spelled it, and what fills its gaps


def as_pandas(x: Any) -> Any:
    """Another library's data frame or series as pandas's, with its names and types, and a CuPy array as NumPy's."""
    if x is None or isinstance(x, pd.DataFrame | pd.Series | np.ndarray | str | list | tuple | dict):
        return x
    if _library_of(x) == "dask_cudf":
        return x.to_backend("pandas").compute()  # so that the GPU need not hold it all
    if hasattr(x, "dask") and hasattr(x, "loc"):  # narwhals has no Dask series
        return x.compute()
    if _library_of(x) == "cudf":
        return x.to_pandas()
    if _library_of(x) == "cupy":
        return x.get()
    import narwhals

    frame = narwhals.from_native(_as_arrow_table(x), allow_series=True, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame | narwhals.Series):
        return x
    converted = frame.to_pandas()
    if isinstance(converted, pd.Series) and converted.name == "":
        converted.name = None
    for name in converted.select_dtypes(float) if isinstance(frame, narwhals.DataFrame) else ():
        if frame[name].dtype.is_integer() and np.any(converted[name].abs() > _EXACT):  # a gap has made them floats
            converted[name] = pd.array(frame[name].to_list())
    if isinstance(frame, narwhals.DataFrame) and frame.implementation.is_polars():
        converted.attrs[_POLARS] = {name: type(dtype).__name__ for name, dtype in frame.schema.items()}
    return converted


def polars_types(given: Any, columns: Sequence[Any]) -> tuple[str, ...]:
    """Of these columns, if the caller's frame was one of polars."""
    types = getattr(given, "attrs", {}).get(_POLARS)
    return tuple(types[name] for name in columns) if types else ()


def as_polars(frame: pd.DataFrame, types: Sequence[str]) -> Any:
    """The way back. pandas has no days, and makes floats of integers with gaps."""
    polars = import_module("polars")
    restored = {}
    for (name, column), dtype in zip(frame.items(), types, strict=True):
        if dtype == "Enum" and column.dtype == "category":
            restored[name] = polars.Enum(list(column.dtype.categories))
        elif dtype.startswith(("Int", "UInt")) and not (column.dropna() % 1).any():
            restored[name] = getattr(polars, dtype)
        elif dtype == "Date":
            restored[name] = polars.Date
    return polars.from_pandas(frame).cast(restored)


def is_dask_frame(x: Any) -> bool:
    """One that our CPU workers can compute. They see no GPU."""
    return hasattr(x, "dask") and hasattr(x, "loc") and x.ndim == 2 and _library_of(x) != "dask_cudf"


def _library_of(x: Any) -> str:
    """Without importing it."""
    return type(x).__module__.partition(".")[0]


def _as_arrow_table(x: Any) -> Any:
    """narwhals takes Arrow's data in its chunked forms only."""
    if isinstance(x, pa.RecordBatch):
        return pa.table(x)
    return pa.chunked_array([x]) if isinstance(x, pa.Array) else x


def without_missing_codes(x: Any, codes: Sequence[str], *, keep_text: bool = False) -> Any:
    """A data frame or an array with NaN for each --missing code, and for whatever a masked array hides."""
    if np.ma.is_masked(x):
        x = x.astype(float).filled(np.nan)
    if not codes:
        return x
    if not isinstance(x, pd.DataFrame):
        if hasattr(x, "tocsr") or (x := np.asarray(x)).dtype.kind not in "iuf":
            raise InputError("--missing needs a data frame, or a dense array of numbers. Put NaN into X yourself.")
        return np.where(found, np.nan, x) if (found := is_code(x, codes)).any() else x
    table, cleaned = FrameCells(x), x.copy(deep=False)
    for name, place in table.names.places.items():
        cells, column = table.cells(name), table.original(name)
        kept = without_codes(cells, codes).array
        if kept.null_count > cells.array.null_count:
            column = column.mask(kept.is_null().to_numpy(zero_copy_only=False))
            is_text = pd.api.types.is_object_dtype(column) or pd.api.types.is_string_dtype(column.dtype)
            cleaned.isetitem(place, _as_numbers(column) if is_text and not keep_text else column)
    return cleaned


def _as_numbers(column: pd.Series) -> pd.Series:
    """Numbers that were text only because of a code. Labels such as 01, or 1.1 beside 1.10, stay as they are."""
    with suppress(ValueError, TypeError):
        numbers = pd.to_numeric(column)
        if numbers.nunique() == column.nunique() and not column.astype(str).str.match(r"0\d").any():
            return numbers
    return column


def describe_series(columns: Sequence[pd.Series], names: Sequence[Any], rows: int, notes: Notes) -> dict[str, Any]:
    """The `raw` of a store's recipe: each column's name and dtype, and what the dtype does not say of its values.

    The columns may each be `abridged`.
    """
    dtypes = [[name, str(column.dtype)] for name, column in zip(names, columns, strict=True)]
    values = [{**_describe(column, rows), **notes.get(name, {})} for name, column in zip(names, columns, strict=True)]
    return {"columns": dtypes, "values": values}


def abridged(column: pd.Series) -> pd.Series:
    """A few values that are described as the whole column is."""
    filled = column.dropna()
    if column.dtype.kind in "iuf" and len(filled):
        return filled.iloc[[filled.argmin(), filled.argmax()]]
    return pd.concat([filled.drop_duplicates().head(_MOST_LABELS + 1), column[column.isna()].drop_duplicates()])


def _describe(column: pd.Series, rows: int) -> dict[str, Any]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.dtype.categories
        described = {"holds": _holds(categories), "dtype": str(categories.dtype), "ordered": bool(column.dtype.ordered)}
        return described | {"labels": categories.tolist()}
    described = {"holds": _holds(column)}
    if described["holds"] == "number":
        described["fractions"] = holds_fractions(column.dropna())
    if column.dtype == object and any(value is None for value in column[column.isna()]):
        described["none"] = True  # scikit-learn's encoders tell None from NaN
    labels = column.dropna().unique() if described["holds"] in ("text", "mixed") else None
    if labels is not None and len(labels) <= min(_MOST_LABELS, rows / 2):
        described["labels"] = sorted(labels, key=str)
    return described


def _holds(values: pd.Series | pd.Index) -> str:
    return _HOLDS.get(pd.api.types.infer_dtype(values, skipna=True), "other")


def as_trained(
    rows: pd.DataFrame | pa.Table,
    raw: dict[str, Any],
    *,
    missing: Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
    first_row: int = 0,
) -> pd.DataFrame:
    """The columns that `raw` describes, in their order and their types, whichever container `rows` came from."""
    if not missing and is_as_trained(rows, raw):
        return rows.reset_index(drop=True)
    table, typed = FrameCells(rows, first_row=first_row), []
    plain = {} if missing else plain_cells(rows)
    for place, (name, dtype) in enumerate(raw["columns"]):
        found = table.names.find(str(name), "a feature of the model")
        about = raw["values"][place]
        is_unknown = about.get("unknown", False)  # what it held is only guessed from its dtype
        is_plain = dtype == "category" and not (is_unknown or "missing" in about)
        if is_plain and (ready := as_categories(plain.get(name), about)) is not None:
            typed.append(ready)
            continue
        given = table.original(found).reset_index(drop=True) if isinstance(rows, pd.DataFrame) else None
        if given is not None and "gap" not in about and (is_unknown or _is_ready(given, dtype, about)):
            if missing:
                given = without_missing_codes(given.to_frame(), missing, keep_text=about["holds"] == "text").iloc[:, 0]
            typed.append(given)
            continue
        cells = without_codes(table.cells(found), [*missing, *about.get("missing", ())])
        try:
            if about["holds"] == "other":
                column = rows.column(table.names.places[found]).to_pandas() if given is None else given
                if not is_unknown and dtype in ("object", "category") and _holds(column) == "text":
                    raise ValueError("it held objects, such as intervals or times of day, and now holds text")
                typed.append(column.replace("", None).astype(dtype))
            else:
                typed.append(_in_dtype(_values(cells, about, decimal, date_format), dtype, about))
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"Column {name!r} was {dtype} in training, and cannot be read so: {error}.") from None
    return pd.concat(typed, axis=1).set_axis([name for name, _ in raw["columns"]], axis=1)


def untyped_categories(rows: pd.DataFrame | pa.Table, raw: dict[str, Any]) -> list[str]:
    """Columns of text that were categories in training, where it is unknown whether of text or of numbers."""
    described = zip(raw["columns"], raw["values"], strict=True)
    names = [name for (name, dtype), about in described if dtype == "category" and about.get("unknown")]
    if not names or not isinstance(rows, pa.Table):
        return []
    table = FrameCells(rows)
    columns = [table.cells(str(name)) for name in names]
    return [cells.name for cells in columns if not cells.is_numeric and _may_be_typed(cells)]


def _may_be_typed(cells: Cells) -> bool:
    try:
        parse_numbers(cells, Spelling(truths=True), "")
    except InputError:
        return False
    return True


def _is_ready(given: pd.Series, dtype: str, about: dict[str, Any]) -> bool:
    """Whether the column is one that scikit-learn's user would pass as it is."""
    if about["holds"] == "other":
        return _holds(given) != "text"
    if dtype == "category" or isinstance(given.dtype, pd.CategoricalDtype) or str(given.dtype) == "string" != dtype:
        return False
    if about["holds"] == "number" and str(given.dtype) != dtype and _holds(given) == "number":
        return not np.any(given.dropna().abs() > _EXACT)  # scikit-learn would turn Int64 into floats
    return _holds(given) == about["holds"] and (about["holds"] != "date" or str(given.dtype) == dtype)


def _values(cells: Cells, about: dict[str, Any], decimal: str | None, date_format: str | None) -> pd.Series:
    holds = about["holds"]
    if holds == "text":
        texts = texts_of(cells, about.get("labels", ()), trims=about.get("trims", False))
        return texts.fillna(about["gap"]) if "gap" in about else texts
    if holds == "mixed":
        known = {str(label): label for label in about.get("labels", ())}
        return texts_of(cells, list(known)).map(lambda text: known.get(text, text)).astype(object)
    if holds in ("date", "day"):
        dates = pd.Series(
            pd.to_datetime(parse_dates(cells, date_format or about.get("date_format")), unit="us", utc=True)
        )
        return dates.dt.date if holds == "day" else dates
    spelling = replace(Spelling(**about.get("spelling", {})), truths=True)
    spelling = replace(spelling, decimal=decimal, thousands=True) if decimal else spelling
    numbers = pd.Series(parse_numbers(cells, spelling, "Training saw numbers there: mend or empty the cell."))
    if holds == "boolean":
        if not numbers.dropna().isin((0, 1)).all():
            raise ValueError("it holds more than True and False")
        return numbers.map({0.0: False, 1.0: True})
    if numbers.abs().max() > _EXACT:
        texts, codes = cells.distinct
        return pd.to_numeric(
            pd.Series(texts.take(codes).to_pylist()).mask(numbers.isna()), dtype_backend="numpy_nullable"
        )
    return numbers


def texts_of(cells: Cells, known: Sequence[str], *, trims: bool = False) -> pd.Series:
    """Text as it is written, unless it is another spelling of a `known` label or of a missing value."""
    texts, codes = cells.distinct
    is_kept = pa.types.is_large_string(cells.array.type) and not trims
    written = cells.array.to_pandas() if is_kept else texts.to_pandas().take(codes)
    written = pd.Series(written.to_numpy(object), dtype=object)
    if not known:
        return written.mask(written.isna() | (written == ""))
    labels = match_labels(read_labels(cells), known)
    matched = pd.Series(np.array(labels.names, object)[labels.codes], dtype=object)
    chosen = written.where(written.isin(known) | ~matched.isin(known), matched)
    return chosen.mask((matched == MISSING) & ~chosen.isin(known))


def _in_dtype(values: pd.Series, dtype: str, about: dict[str, Any]) -> pd.Series:
    if dtype == "category":
        labels = pd.Series(about["labels"], dtype=object)
        if about["holds"] in ("date", "day"):
            labels = pd.to_datetime(labels, utc=True, format="ISO8601")
            labels = labels.dt.date if about["holds"] == "day" else labels
        known = pd.Index(_in_dtype(labels, about["dtype"], {}))
        present = _in_dtype(values.dropna(), about["dtype"], {})
        # Training's order is kept, because some libraries go by a category's position.
        new = pd.Index(present.unique()).difference(known)
        kind = pd.CategoricalDtype(known.append(new) if len(new) else known, about["ordered"])
        return present.astype(kind).reindex(values.index)
    if dtype == "object":
        return values.astype(object).where(values.notna(), None if about.get("none") else np.nan)
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return (values if "," in dtype else values.dt.tz_localize(None)).astype(dtype)
    if dtype.lower().startswith(("int", "uint")) and (values.dropna() % 1).any():
        return values
    if dtype.startswith(("int", "uint", "bool")) and dtype != "boolean" and values.isna().any():
        return values.astype(float)  # NumPy's own types have no missing value
    narrowed = values.astype(dtype)
    return values if dtype.lower().startswith(("int", "uint")) and (narrowed != values).any() else narrowed
