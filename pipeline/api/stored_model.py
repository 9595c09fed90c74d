"""`load`: a stored model in the caller's own process."""

import os
import warnings
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import pandas as pd

from pipeline.api.session import in_callers_process
from pipeline.data.frames import as_pandas
from pipeline.data.io.headers import numbered_names
from pipeline.errors import InputError
from pipeline.flows.commands import backend_for
from pipeline.flows.predict.writer import kept_names
from pipeline.serving.predictor import Predictor
from pipeline.spec.settings import Versions
from pipeline.spec.sources import validate
from pipeline.store.model_store import Store, needs_keras
from pipeline.store.model_version import Version
from pipeline.training.keras_setup import borrowed_keras


class StoredModel:
    """One version of a store, held in memory. Later promotions do not change it."""

    def __init__(self, version: Version, trust_code: bool) -> None:
        self.version: int = version.number
        self._manifest, self._backend = version.manifest, backend_for(version.manifest)
        self._has_header = version.manifest["settings"].get("header", True)
        self._predictor = Predictor(version, None, trust_code=trust_code)

    def predict(self, frame: Any, *, unknown: Literal["error", "blank"] = "error") -> pd.DataFrame:
        """What the `predict` command writes: the frame's own columns, `predicted`, `proba_<class>` and `version`."""
        if unknown not in ("error", "blank"):
            raise InputError(f"unknown must be 'error' or 'blank', not {unknown!r}.")
        if (converted := as_pandas(frame)) is not frame:
            frame = converted.to_numpy() if self._takes_positions(converted) else converted
        rows = frame if hasattr(frame, "shape") else np.asarray(frame)
        if isinstance(rows, pd.DataFrame) and isinstance(rows.columns, pd.RangeIndex) and not self._has_header:
            rows = rows.set_axis(numbered_names(rows.shape[1]), axis=1)
        uses_keras = needs_keras(self._manifest)
        with in_callers_process(), borrowed_keras(self._backend) if uses_keras else nullcontext():
            predictions = self._predictor.predict(rows, 0, unknown == "blank")
        added = pd.DataFrame(
            {name: column.to_pandas() for name, column in self._predictor.columns(predictions).items()}
        )
        if isinstance(frame, pd.DataFrame):
            given = frame.set_axis(kept_names(list(frame), list(added), predictions.warnings.append), axis=1)
            added = pd.concat([given.reset_index(drop=True), added], axis=1).set_axis(frame.index)
        for message in dict.fromkeys(predictions.warnings):
            warnings.warn(message, stacklevel=2)
        return added

    def _takes_positions(self, frame: pd.DataFrame) -> bool:
        """Whether the model was trained on an array, whose columns are x0, x1, ..., and the frame has other names."""
        names = [column.name for column in self._predictor.schema.features]
        return bool(names) and names == [f"x{place}" for place in range(len(names))] and "x0" not in frame

    def __repr__(self) -> str:
        return f"<manyfit model {self._manifest['model']!r}, version {self.version} of {self._manifest['created']}>"


def load(store: str | os.PathLike[str], *, version: int | None = None, trust_code: bool = False) -> StoredModel:
    """The current version of `store`, or another, to predict with in this process and on the CPU.

    A version that keeps Python code loads only with `trust_code=True`, which runs that code.
    """
    with in_callers_process():
        loaded = Version.read(Store(validate(Versions, {"store": store}).store), version)
        loaded.require_trust(trust_code)
        return StoredModel(loaded, trust_code)
