"""`load`: a stored model in the caller's own process."""

import os
import warnings
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from pipeline.api.session import in_callers_process
from pipeline.base.messages import Warn
from pipeline.errors import InputError
from pipeline.serving.in_process import LoadedVersion, answer
from pipeline.serving.rows import from_records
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

        frame: any X that training takes but a path, one row as a dict or a Series, or a list of dicts.
        unknown: what becomes of a row whose `by` group has no model.
        """
        if unknown not in ("error", "blank"):
            raise InputError(f"unknown must be 'error' or 'blank', not {unknown!r}.")
        frame = self._converted(from_records(frame))
        with in_callers_process():
            found = answer(self, frame, blank_unknown=unknown == "blank")
        table = _beside(frame, self._predictor.arrays(found), found.warnings.append)
        for message in dict.fromkeys([*found.warnings, *found.drift.warnings()]):
            warnings.warn(str(message), stacklevel=2)
        return table

    def as_estimator(self) -> "Regressor | Classifier":
        """This model as a fitted scikit-learn estimator, as for `permutation_importance`. It cannot be refitted."""
        from pipeline.api.estimators import estimator_for  # scikit-learn is slow to import

        return estimator_for(self, self._manifest["model"], list(self._predictor.classes.values()))

    def __repr__(self) -> str:
        stored = f", version {self.version} of {self._manifest['created']}" if self.version else ""
        return f"<manyfit model {self._manifest['model']!r}{stored}>"


def _beside(frame: Any, added: dict[str, Any], warn: Warn) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        return pd.DataFrame(added)
    names = frame.columns.tolist()
    given = frame if (kept := kept_names(names, added, warn)) == names else frame.set_axis(kept, axis=1)
    return pd.concat([given, pd.DataFrame(added, frame.index, copy=False)], axis=1)


def load(store: str | os.PathLike[str], *, version: int | None = None, trust_code: bool = False) -> StoredModel:
    """The current version of `store`, or another, to predict with in this process and on the CPU.

    Returns a `StoredModel`. A version that keeps Python code loads only with `trust_code=True`, which runs that code.
    """
    with in_callers_process():
        loaded = Version.read(Store(validate(Versions, {"store": store}).store), version)
        loaded.require_trust(trust_code)
        return StoredModel(loaded, trust_code)
