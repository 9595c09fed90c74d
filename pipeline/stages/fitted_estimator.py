"""A fitted estimator or transformer of scikit-learn's protocol: applying it, and saving it."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline.base.messages import Caution
from pipeline.base.redaction import secrets_in
from pipeline.data.dataset import take
from pipeline.data.frames import as_polars
from pipeline.models import rapids
from pipeline.models.columns import has_own_code
from pipeline.models.estimators import params_of
from pipeline.models.indices import check_range
from pipeline.models.portable import Unsupported
from pipeline.results import Prediction, SavedStage
from pipeline.stages import probes
from pipeline.stages.as_arrays import as_arrays
from pipeline.stages.base import (
    FittedStage,
    StageContext,
)
from pipeline.stages.estimator_files import write_estimator
from pipeline.stages.isolation import sklearn_settings
from pipeline.stages.probe_rows import made_up_rows

_COMPARED_ROWS = 64  # on which a built-in must agree with its arrays


@dataclass(eq=False)
class FittedEstimator(FittedStage):
    context: StageContext
    estimator: Any
    codes: np.ndarray | None  # a classifier: our code for each of its `classes_`
    training_output: Any = None  # a transformer: what `fit_transform` gave
    training_rows: Any = None

    def __post_init__(self) -> None:
        if self.codes is not None:
            check_range(self.codes, len(self.context.schema.classes), "a class")
        self.on_gpu = rapids.uses_cuml(self.estimator)
        self.library = "cuml" if self.on_gpu else "scikit-learn"

    def transform(self, x: Any) -> np.ndarray:
        return dense(self.estimator.transform(as_taken(self.context, self.estimator, x)))

    def transform_training_rows(self, x: Any) -> np.ndarray:
        return self.training_output

    def predict(self, x: Any) -> Prediction:
        rows = x.shape[0]
        x = as_taken(self.context, self.estimator, x)
        output = rapids.to_host(self.estimator.predict(x))
        if len(output) != rows:
            raise ValueError(f"it gave {len(output):,} predictions for {rows:,} rows")
        if self.codes is None:
            return Prediction(output)
        probabilities = None
        if hasattr(self.estimator, "predict_proba"):
            probabilities = self._by_class(rapids.to_host(self.estimator.predict_proba(x)), absent=0.0)
        # Of two classes, scikit-learn's roc_auc ranks by the decision function, and of more by the probabilities.
        ranks_well = probabilities is not None and probabilities.shape[1] > 2
        predicted = self.codes[self._places(output.reshape(rows))]
        return Prediction(predicted, probabilities, None if ranks_well else self._decisions(x))

    def save(self) -> SavedStage:
        if self.on_gpu:
            return replace(self, estimator=rapids.to_sklearn(self.estimator)).save()
        if self.context.stage.source == "builtin":
            step = math.ceil(self.training_rows.shape[0] / _COMPARED_ROWS)
            try:
                return as_arrays(self.estimator, self.codes, dense(take(self.training_rows, slice(0, None, step))))
            except Unsupported as reason:
                warnings.warn(
                    Caution("not-portable", f"it is stored for this version of scikit-learn only, because {reason}"),
                    stacklevel=1,
                )
        return self._as_file()

    def answer(self, x: Any) -> np.ndarray:
        """All that it says of these rows, as numbers."""
        if not self.context.last:
            return (
                pd.DataFrame(self.transform(x).reshape(x.shape[0], -1))
                .infer_objects()
                .select_dtypes("number")
                .to_numpy(float)
            )
        prediction = self.predict(x)
        return np.asarray(prediction.values if prediction.confidence is None else prediction.confidence, float)

    def _as_file(self) -> SavedStage:
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be about made-up rows
                probe = probes.probed(made_up_rows(self.training_rows, self.answer), self.answer)
        except Exception as error:
            probe = SavedStage()
            probes.warn_of_no_probe(error)

        def check(estimator: Any) -> None:
            probes.check_probe(probe, replace(self, estimator=estimator).answer)

        file = write_estimator(self.context.stage, self.estimator, check)
        about = probe.about | file.about | {"sklearn": sklearn_settings()}
        arrays = probe.arrays | ({} if self.codes is None else {"classes": self.codes})
        saved = SavedStage(about, arrays, probe.files | file.files, file.needs_code, kind="estimator")
        texts = {name: each for name, each in getattr(self.estimator, "__dict__", {}).items() if isinstance(each, str)}
        return saved.checked_for(secrets_in([params_of(self.estimator), texts]))

    def _places(self, labels: np.ndarray) -> np.ndarray:
        """Where each label stands in the estimator's `classes_`."""
        classes = rapids.to_host(self.estimator.classes_)
        order = np.argsort(classes)
        places = order[np.searchsorted(classes, labels, sorter=order).clip(max=len(classes) - 1)]
        if (foreign := classes[places] != labels).any():
            raise ValueError(f"it predicted {labels[foreign][0]!r}, which is not one of its classes_")
        return places

    def _by_class(self, columns: np.ndarray, absent: float) -> np.ndarray:
        """A column for each of our classes, from one for each of the estimator's."""
        spread = np.full((len(columns), self.context.schema.n_outputs), absent)
        spread[:, self.codes] = columns
        return spread

    def _decisions(self, x: Any) -> np.ndarray | None:
        """The confidence in each class, if the estimator has a decision function with a column for each."""
        if not hasattr(self.estimator, "decision_function"):
            return None
        found = rapids.to_host(self.estimator.decision_function(x))
        found = found.reshape(len(found), -1)
        shapes = [value for key, value in params_of(self.estimator).items() if key.endswith("decision_function_shape")]
        if found.shape[1] == 1:
            found = np.hstack([-found, found])
        elif "ovo" in shapes:
            return None
        return self._by_class(found, absent=-np.inf) if found.shape[1] == len(self.estimator.classes_) else None


def as_taken(context: StageContext, estimator: Any, x: Any) -> Any:
    types = taken_polars_types(context, estimator)
    return as_polars(x, types) if types else rapids.rows_for(estimator, x)


def taken_polars_types(context: StageContext, estimator: Any) -> tuple[str, ...]:
    """A user's own code was written for the frame that they gave. The libraries' parts all take pandas's."""
    return context.schema.polars if context.schema.polars and not context.index and has_own_code(estimator) else ()


def dense(output: Any) -> np.ndarray:
    return rapids.to_host(output.toarray() if hasattr(output, "toarray") else output)
