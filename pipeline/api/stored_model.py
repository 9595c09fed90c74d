"""`load`: a stored model in the caller's own process."""

import os
import warnings
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from pipeline.api.session import in_callers_process
from pipeline.errors import InputError
from pipeline.serving.in_process import LoadedVersion, answer, from_records
from pipeline.serving.writer import kept_names
from pipeline.spec.settings import Versions
from pipeline.spec.sources import validate
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version

if TYPE_CHECKING:
    from pipeline.api.estimators import Classifier, Regressor


class StoredModel(LoadedVersion):
    """One version of a store. Neither a later promotion nor its removal changes it."""

    def predict(self, frame: Any, *, unknown: Literal["error", "blank"] = "error") -> pd.DataFrame:
        """What the `predict` command writes: the frame's own columns, `predicted`, `proba_<class>` and `version`.

        It also takes one row as a dict or a Series, and several as a list of dicts.
        """
        if unknown not in ("error", "blank"):
            raise InputError(f"unknown must be 'error' or 'blank', not {unknown!r}.")
        frame = self._converted(from_records(frame))
        with in_callers_process():
            found = answer(self, frame, blank_unknown=unknown == "blank")
        added = pd.DataFrame({name: column.to_pandas() for name, column in self._predictor.columns(found).items()})
        if isinstance(frame, pd.DataFrame):
            given = frame.set_axis(kept_names(list(frame), list(added), found.warnings.append), axis=1)
            added = pd.concat([given.reset_index(drop=True), added], axis=1).set_axis(frame.index)
        for message in dict.fromkeys([*found.warnings, *found.drift.warnings()]):
            warnings.warn(str(message), stacklevel=2)
        return added

    def as_estimator(self) -> "Regressor | Classifier":
        """This model as a fitted scikit-learn estimator, for `permutation_importance` and its like."""
        from pipeline.api.estimators import estimator_for  # scikit-learn is slow to import

        return estimator_for(self, self._manifest["model"], list(self._predictor.classes.values()))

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
