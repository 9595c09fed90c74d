"""The tables that a run writes: scores, predictions and loss curves."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.spreadsheets import inert
from pipeline.data.dataset import Dataset
from pipeline.results import FitResult

BOUNDS = ("predicted_low", "predicted_high")
_PIECE_CELLS = 500_000  # written at a time
_PIECE_FITS = 2_000
_REPEATED, _CODED = ("model", "by", "target"), pa.dictionary(pa.int32(), pa.string())
_ALWAYS_FILLED = ("model", "split", "row", "target", "actual")
_LOSSES = pa.list_(pa.float32())
_CURVES = pa.schema(
    {
        "model": pa.string(),
        "split": pa.int64(),
        "by": pa.string(),
        "stage": pa.string(),
        "loss": _LOSSES,
        "validation_loss": _LOSSES,
    }
)


def as_csv(table: pd.DataFrame) -> bytes:
    """In which no text runs as a spreadsheet's formula."""
    text = {
        name: pd.Series([inert(cell) if isinstance(cell, str) else cell for cell in column], column.index, object)
        for name, column in table.select_dtypes(exclude="number").items()
    }
    return table.assign(**text).rename(columns=inert).to_csv(index=False, lineterminator="\n").encode()


def predictions_frame(dataset: Dataset, results: Iterable[FitResult], models: Sequence[str] = ()) -> pd.DataFrame:
    """What predictions.parquet would hold for `results`. Models come in the order of `models`, or else by name."""
    place = {model: index for index, model in enumerate(models)}
    fits = sorted(
        (result for result in results if result.prediction is not None),
        key=lambda fit: (place.get(fit.model, len(place)), fit.model, fit.by or "", fit.split),
    )
    return _predictions(dataset, fits, _columns(dataset, fits[:1])).to_pandas()


def write_fits(predictions: Path, curves: Path, dataset: Dataset, fits: Iterable[FitResult]) -> None:
    """Write the predictions and loss curves of successful `fits`, a piece at a time."""
    fits = iter(fits)
    first = list(islice(fits, 1))
    columns = _columns(dataset, first)
    coded = pa.schema(field.with_type(_CODED) if field.name in _REPEATED else field for field in columns)
    coded = pa.schema(field.with_nullable(field.name not in _ALWAYS_FILLED) for field in coded)  # quicker to write
    quickly: dict[str, Any] = {"use_dictionary": [field.name for field in columns if field.type != pa.float64()]}
    # Predictions are all but random bits.
    quickly["compression"] = {name: "none" if name.startswith("predicted") else "snappy" for name in columns.names}
    quickly |= {"write_statistics": ["model"], "store_schema": False}  # so that the coded are read back as text
    with (
        pq.ParquetWriter(predictions, coded, **quickly) as predictions_file,
        pq.ParquetWriter(curves, _CURVES) as curves_file,
    ):
        for piece in _pieces(chain(first, fits), len(columns) * len(dataset.schema.targets)):
            predictions_file.write_table(_predictions(dataset, piece, coded))
            if any(fit.curves for fit in piece):
                curves_file.write_table(_curves(piece))


def _pieces(fits: Iterable[FitResult], cells_a_row: int) -> Iterator[list[FitResult]]:
    piece, cells = [], 0
    for fit in fits:
        piece.append(fit)
        cells += len(fit.test) * cells_a_row + sum(len(curve.loss) for curve in fit.curves.values())
        if cells >= _PIECE_CELLS or len(piece) == _PIECE_FITS:
            yield piece
            piece, cells = [], 0
    if piece:
        yield piece


def _columns(dataset: Dataset, examples: Sequence[FitResult]) -> pa.Schema:
    """A run's fits all have intervals, or none has."""
    has_bounds = any(fit.prediction and fit.prediction.bounds is not None for fit in examples)
    schema = dataset.schema
    value = pa.float64() if schema.task == "regression" else pa.string()
    return pa.schema(
        {"model": pa.string(), "split": pa.int64()}
        | ({"by": pa.string()} if schema.by else {})
        | {"row": pa.int64(), "target": pa.string(), "actual": value, "predicted": value}
        | dict.fromkeys(BOUNDS * has_bounds, pa.float64())
        | dict.fromkeys(schema.quantile_names, pa.float64())
        | {f"proba_{label}": pa.float64() for label in schema.classes}
        | ({} if dataset.weights is None else {"weight": pa.float64()})
    )


def _predictions(dataset: Dataset, fits: Sequence[FitResult], layout: pa.Schema) -> pa.Table:
    """One row for each fit, test row and target."""
    schema, targets = dataset.schema, len(dataset.schema.targets)
    if not fits:
        return layout.empty_table()
    test = np.concatenate([fit.test for fit in fits])
    sizes = [len(fit.test) * targets for fit in fits]
    columns = {
        "model": _repeated([fit.model for fit in fits], sizes),
        "split": np.repeat([fit.split for fit in fits], sizes),
        "by": _repeated([fit.by for fit in fits], sizes) if schema.by else None,
        "row": np.repeat(dataset.rows[test], targets),
        "target": pa.DictionaryArray.from_arrays(
            np.tile(np.arange(targets, dtype=np.int32), len(test)), schema.targets
        ),
        "actual": dataset.y[test].ravel(),
        "predicted": np.concatenate([fit.prediction.values.ravel() for fit in fits if fit.prediction]),
    }
    if schema.task == "classification":
        columns |= {name: pa.array(schema.classes).take(columns[name]) for name in ("actual", "predicted")}
        probabilities = np.concatenate([_probabilities(fit, len(schema.classes)) for fit in fits])
        for label, column in zip(schema.classes, probabilities.T, strict=True):
            columns[f"proba_{label}"] = pa.array(column, from_pandas=True)  # NaN becomes null
    if bounds := [fit.prediction.bounds for fit in fits if fit.prediction and fit.prediction.bounds is not None]:
        for name, ends in zip(BOUNDS, np.concatenate(bounds).swapaxes(0, 1), strict=True):
            columns[name] = pa.array(ends.ravel(), from_pandas=True)
    if schema.quantiles:
        quantiles = np.concatenate([fit.prediction.outputs["quantiles"] for fit in fits if fit.prediction])
        columns |= dict(zip(schema.quantile_names, quantiles.T, strict=True))
    if dataset.weights is not None:
        columns["weight"] = np.repeat(dataset.weights[test], targets)
    return pa.table(columns, schema=layout)


def _repeated(names: Sequence[str | None], counts: Sequence[int]) -> pa.Array:
    coded = pa.array(names, _CODED)
    return pa.DictionaryArray.from_arrays(np.repeat(coded.indices.to_numpy(), counts), coded.dictionary, safe=False)


def _probabilities(fit: FitResult, classes: int) -> np.ndarray:
    if fit.prediction is None or fit.prediction.probabilities is None:
        return np.full((len(fit.test), classes), np.nan)
    return fit.prediction.probabilities.astype(np.float64)


def _curves(fits: Sequence[FitResult]) -> pa.Table:
    """One row for each fit and network, with a list of losses, one for each epoch."""
    rows = [
        (fit.model, fit.split, fit.by, stage, _single(curve.loss), _single(curve.validation_loss))
        for fit in fits
        for stage, curve in fit.curves.items()
    ]
    return pa.table([list(column) for column in zip(*rows, strict=True)], schema=_CURVES)


def _single(losses: np.ndarray | None) -> np.ndarray | None:
    return None if losses is None else losses.astype(np.float32)
