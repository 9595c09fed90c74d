"""Predicting with a version in the caller's own process, from whatever container the caller has."""

from contextlib import nullcontext
from os import PathLike
from typing import Any

import pandas as pd

from pipeline.data.frames import as_pandas
from pipeline.data.io.headers import numbered_names
from pipeline.errors import InputError
from pipeline.serving.predictor import Answer, Predictor
from pipeline.serving.rows import rows_from
from pipeline.store.model_store import backend_for, needs_keras
from pipeline.store.model_version import Version
from pipeline.training.keras.setup import borrowed_keras


class LoadedVersion:
    def __init__(self, version: Version, trust_code: bool) -> None:
        self.version: int = version.number
        self._manifest = version.manifest
        self._backend = backend_for(version.manifest)
        self._has_header = version.manifest["settings"].get("header", True)
        self._predictor = Predictor(version, None, trust_code=trust_code)

    def _converted(self, frame: Any) -> Any:
        """Another library's frame as pandas's or, where its names mean nothing to the model, as an array."""
        if (converted := as_pandas(frame)) is frame:
            return frame
        return converted.to_numpy() if hasattr(converted, "iloc") and self._takes_positions(converted) else converted

    def _takes_positions(self, frame: pd.DataFrame) -> bool:
        """Whether the model was trained on an array, whose columns are x0, x1, ..., and the frame has other names."""
        names = [column.name for column in self._predictor.schema.features]
        return bool(names) and names == [f"x{place}" for place in range(len(names))] and "x0" not in frame


def answer(model: LoadedVersion, x: Any, *, blank_unknown: bool = False) -> Answer:
    """No method, since a user's model has only its documented ones."""
    if isinstance(x, str | PathLike):
        raise InputError("predict takes rows, and no path. Read the file with pandas, or use `manyfit predict`.")
    predictor, rows = model._predictor, model._converted(x)
    if not hasattr(rows, "shape"):
        rows = rows_from(rows, predictor.schema, predictor.version.newest_recipe.raw)
    if isinstance(rows, pd.DataFrame) and isinstance(rows.columns, pd.RangeIndex) and not model._has_header:
        rows = rows.set_axis(numbered_names(rows.shape[1]), axis=1)
    with borrowed_keras(model._backend) if needs_keras(model._manifest) else nullcontext():
        return predictor.predict(rows, 0, blank_unknown, is_whole=True)


def stored_form(model: LoadedVersion) -> dict[str, Any]:
    """The arguments that make it again, as plain data."""
    return {"version": model._predictor.version.to_plain(), "is_trusted": model._predictor._trust_code}
