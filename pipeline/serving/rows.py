"""New rows as a stored model takes them, and its prediction as columns. An export carries this, and all it imports."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.base.messages import Caution, Warn
from pipeline.data.dataset import Schema, are_by_position
from pipeline.data.features import by_values, encode
from pipeline.data.frames import as_trained, untyped_categories, without_missing_codes
from pipeline.data.input import AsGiven, Encoded, Input
from pipeline.data.named_inputs import by_position, inputs_in, side_by_side
from pipeline.errors import InputError
from pipeline.results import Prediction

Raw = dict[str, Any] | None  # as in a recipe


def from_records(x: Any) -> Any:
    """One row as a dict or a Series, or several as a list of dicts, as a frame. Anything else as it is."""
    if isinstance(x, pd.Series) and all(isinstance(name, str) for name in x.index):
        return pd.DataFrame([x.to_dict()], index=[0 if x.name is None else x.name])
    if isinstance(x, Mapping) and x and all(map(pd.api.types.is_scalar, x.values())):
        return pd.DataFrame([dict(x)])
    if isinstance(x, list | tuple) and x and all(isinstance(row, Mapping) for row in x):
        return pd.DataFrame(map(dict, x))
    return x


def rows_from(arrays: Any, schema: Schema, raw: Raw) -> Any:
    """What a caller gives that has no shape. A dict is one array if training was given one too, or else a table."""
    arrays = by_position(arrays) if are_by_position(schema.inputs) else arrays
    if not isinstance(arrays, Mapping):
        return np.asarray(arrays)
    if raw and schema.inputs:
        return side_by_side(arrays, schema.inputs)
    try:
        columns = {name: np.squeeze(each, 1) if np.ndim(each) == 2 else each for name, each in arrays.items()}
        return pd.DataFrame(columns)
    except ValueError as error:
        raise InputError(f"This model takes a table, so each entry of X must be a column of it: {error}.") from None


def groups_in(rows: Any, schema: Schema) -> dict[str | None, np.ndarray]:
    """The places of each --by value's rows."""
    if not schema.by:
        return {None: np.arange(rows.shape[0])} if rows.shape[0] else {}
    codes, names = pd.factorize(by_values(rows, schema))
    order = np.argsort(codes, kind="stable")
    parts = np.split(order, np.searchsorted(codes[order], np.arange(len(names))))
    return {by: members for by, members in zip([None, *names], parts, strict=True) if len(members)}


def first_unknown(
    groups: Mapping[str | None, np.ndarray], known: Collection[str | None], schema: Schema, first_row: int = 0
) -> str:
    """Words for a row whose group is not `known`, if there is one."""
    for by in (by for by in groups if by not in known):
        return f"Data row {first_row + groups[by][0] + 1} has {'/'.join(schema.by)} = {by or ''!r}"
    return ""


def input_from(
    rows: Any, schema: Schema, raw: Raw, warn: Warn, *, first_row: int = 0, missing: Sequence[str] = (), **spelling: Any
) -> Input:
    """`rows` is a data frame, an Arrow table, or an array. A `decimal` or `date_format` replaces training's."""
    is_table, missing = isinstance(rows, pd.DataFrame | pa.Table), [*schema.missing, *missing]
    if raw and schema.inputs and is_table:
        rows, is_table = inputs_in(rows, schema.inputs, first_row), False
    if raw and "shape" in raw:
        if isinstance(rows, pa.Table) or list(rows.shape[1:]) != raw["shape"]:
            raise InputError(
                f"This model was trained on an array with rows of shape {tuple(raw['shape'])}. "
                "Give such an array to manyfit.load(store).predict."
            )
        return AsGiven(schema, without_missing_codes(rows.to_numpy() if is_table else rows, missing))
    if not is_table:
        dense = rows.toarray() if hasattr(rows, "toarray") else without_missing_codes(rows, ())
        rows = pd.DataFrame(dense.reshape(len(dense), -1)).add_prefix("x")
    if not raw:
        return Encoded(schema, encode(rows, schema, first_row=first_row, warn=warn, missing=missing, **spelling))
    for name in untyped_categories(rows, raw):
        text = (
            f"Column {name!r} is passed as text, and this version does not record whether its categories were "
            "numbers. If they were, these predictions are wrong: use Parquet, or train again."
        )
        warn(Caution("untyped-categories", text, name))
    return AsGiven(schema, as_trained(rows, raw, first_row=first_row, missing=missing, **spelling))


def columns_of(prediction: Prediction, schema: Schema, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns that are added to a table. A class is its place among `classes`."""
    if classes:
        unknown = np.full((len(prediction.values), len(classes)), np.nan)
        probabilities = unknown if prediction.probabilities is None else prediction.probabilities
        by_class = zip(classes, probabilities.T, strict=True)
        return {"predicted": prediction.values} | {f"proba_{name}": each for name, each in by_class}
    columns, targets = {}, schema.targets
    for place, target in enumerate(targets):
        name = f"predicted_{target}" if len(targets) > 1 else "predicted"
        columns[name] = prediction.values[:, place]
        if prediction.bounds is not None:
            columns[f"{name}_low"], columns[f"{name}_high"] = prediction.bounds[:, :, place].T
    if prediction.quantiles is not None:
        columns |= dict(zip(schema.quantile_names, prediction.quantiles.T, strict=True))
    return columns
