"""`Regressor` and `Classifier`: any model as a scikit-learn estimator, fitted in this process."""

import sys
import warnings
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, ClassVar, Self, Unpack, overload

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from pipeline.api.keywords import EstimatorKeywords
from pipeline.api.models import chains_from
from pipeline.api.parameters import Parameters
from pipeline.api.session import in_callers_process, session_for
from pipeline.api.signatures import listing_keywords
from pipeline.cluster.inline import one_at_a_time
from pipeline.data.frames import as_pandas
from pipeline.data.named_inputs import by_position
from pipeline.data.target import class_places
from pipeline.errors import InputError
from pipeline.flows.train.unsaved import train_unsaved
from pipeline.models.chain import BUILT_INS, Chain, configure
from pipeline.serving.in_process import LoadedVersion, answer, stored_form
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Fitting, Task
from pipeline.spec.sources import validate
from pipeline.store.model_version import Version


@dataclass(frozen=True)
class Stored:
    """In place of the model of an estimator that came from a store."""

    name: str


class _Estimator(BaseEstimator):
    """Every keyword reads and sets as an attribute, as scikit-learn's users expect."""

    _task: ClassVar[Task]
    _takes_arrays = False  # one for each of a network's inputs

    @overload
    def __init__(self, model: Any = "auto", **settings: Unpack[EstimatorKeywords]) -> None: ...

    @overload
    def __init__(self, model: Any = "auto", **settings_and_parameters: Any) -> None: ...

    def __init__(self, model: Any = "auto", **settings: Any) -> None:
        self.model = model
        self._keywords = settings

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_keywords", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._keywords[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model" or name.startswith("_") or name.endswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self.set_params(**{name: value})

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if model := state.pop("_model", None):
            state["_stored_form"] = stored_form(model)
        if state.get("_columns") is not None:  # another pandas may not read an Index
            state["_columns"] = state["_columns"].tolist()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if saved := state.pop("_stored_form", None):
            state["_model"] = LoadedVersion(Version.from_plain(saved["version"]), saved["is_trusted"])
        if state.get("_columns") is not None:
            state["_columns"] = pd.Index(state["_columns"])
        super().__setstate__(state)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """What was given. With `deep`, also the defaults of the common settings and of the model's parameters."""
        given = {"model": self.model, **self._keywords}
        try:
            return self._parameters().defaults() | given if deep else given
        except InputError:  # `fit` says what is wrong with the model
            return given

    def set_params(self, **params: Any) -> Self:
        self.model = params.get("model", self.model)
        keywords = {name: value for name, value in params.items() if name != "model"}
        if new := [name for name in keywords if name not in self._keywords]:
            with in_callers_process():
                self._parameters().split(dict.fromkeys(new))
        # `width` and `model__width` are one parameter.
        replaced = {name.removeprefix("model__") for name in new}
        kept = {name: value for name, value in self._keywords.items() if name.removeprefix("model__") not in replaced}
        self._keywords = kept | keywords
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is an array of any rank, a data frame, or a list or dict with an array for each of a network's inputs."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        with one_at_a_time, in_callers_process():
            settings, chain = self._configured(is_weighted=sample_weight is not None)
            self.__dict__.pop("_model", None)
            rows = self._rows(by_position(X, len(y)) if isinstance(y, Sized) else X, reset=True)
            self._takes_arrays = isinstance(rows, Mapping)
            arguments = Arguments(rows, self._target(as_pandas(y), settings), weights=as_pandas(sample_weight))
            with session_for(settings, None, inline=True) as session:
                version, curve = train_unsaved(settings, chain, session, arguments)
        self._model = LoadedVersion(version, trust_code=True)
        self._is_stored = False
        self._columns = rows.columns if isinstance(rows, pd.DataFrame) else None
        losses = {"loss": curve.loss, "val_loss": curve.validation_loss} if curve else {}
        self.history_ = {name: each.tolist() for name, each in losses.items() if each is not None}
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        first = self.model[0] if isinstance(self.model, tuple) and self.model else self.model
        is_builtin = isinstance(first, str) and first.partition("+")[0].lower() in BUILT_INS
        tags.input_tags.allow_nan = is_builtin or hasattr(first, "fit") or self._keywords.get("scale") is True
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = not is_builtin
        return tags

    def _target(self, y: Any, settings: Fitting) -> Any:
        raise NotImplementedError

    def _chain(self) -> Chain:
        if isinstance(self.model, Stored):
            raise InputError(
                f"This estimator came from a store, which predicts but cannot train {self.model.name} again. "
                f"To fit it afresh, give the model itself to manyfit.{type(self).__name__}."
            )
        if isinstance(self.model, Mapping | list):
            raise InputError("An estimator has one model. Write a chain as a tuple, and compare with cross_validate.")
        return chains_from(self.model)[0]

    def _backend(self) -> str:
        """The one that was asked for, or else the one that the caller's Keras runs on."""
        running = keras.backend.backend() if (keras := sys.modules.get("keras")) else None
        return self._keywords.get("backend") or ("jax" if running == "jax" else "tensorflow")

    def _parameters(self, chain: Chain | None = None) -> Parameters:
        with one_at_a_time:
            return Parameters(chain or self._chain(), self._task, self._backend())

    def _configured(self, *, is_weighted: bool) -> tuple[Fitting, Chain]:
        chain = self._chain()
        keywords, parameters = self._parameters(chain).split(self._keywords)
        settings = validate(Fitting, keywords | {"task": self._task, "backend": self._backend()})
        if is_weighted and settings.weight:
            raise InputError("sample_weight and weight= cannot both be given. Remove one.")
        return settings, configure([chain], {**settings.set, **parameters}, {})[0]

    def _rows(self, x: Any, *, reset: bool) -> Any:
        """After scikit-learn's own checks. A model that was fitted on a table takes an array of the same columns."""
        x = as_pandas(x)
        if not hasattr(x, "shape") and (isinstance(x, Mapping) or (not reset and self._takes_arrays)):
            return x
        if isinstance(x, pd.DataFrame) and (reset or self._columns is not None):
            x = x if reset else self._with_weight_column(x, self._columns)
            validate_data(self, x, reset=reset, skip_check_array=True)
            return x if reset else x.set_axis(self._columns, axis=1)
        if not reset and self._columns is not None:
            array = validate_data(self, x, reset=False, dtype=None, ensure_all_finite=False)
            return pd.DataFrame(array, columns=self._columns).infer_objects()
        gaps = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        return validate_data(self, x, reset=reset, accept_sparse="csr", allow_nd=True, ensure_all_finite=gaps)

    def _with_weight_column(self, x: pd.DataFrame, columns: Any) -> pd.DataFrame:
        """Predicting does not read it, and scikit-learn's check of the names would miss it."""
        if (weight := self._keywords.get("weight")) not in columns or weight in x:
            return x
        x = x.copy()
        x.insert(min(columns.get_loc(weight), x.shape[1]), weight, 1.0)
        return x

    def _predict(self, x: Any) -> Any:
        """A `Prediction`, which for a classifier has every output."""
        check_is_fitted(self)
        with one_at_a_time:
            rows = x if self._is_stored else self._rows(x, reset=False)
            with in_callers_process():
                found = answer(self._model, rows)
        for message in dict.fromkeys(found.warnings):
            warnings.warn(str(message), stacklevel=3)
        return found.prediction


@listing_keywords(Fitting, EstimatorKeywords)
class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that fits `model` in this process, on the CPU's fast engines.

    model: as for `cross_validate`, but one model.

    Beside the settings it takes the model's own parameters, as `width=128` or `model__width=128`; in a chain, as
    `ridge__alpha=5`. `seed` stands for `random_state`. After `fit`, `history_` has a network's losses. A fitted
    estimator pickles as its stored form, so later releases open it.
    """

    _task = "regression"
    _is_flat = True

    def predict(self, X: Any) -> np.ndarray:
        """In the target's own units, and in the shape in which it was given."""
        values = self._predict(X).values
        return values[:, 0] if self._is_flat and values.shape[1] == 1 else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _target(self, y: Any, settings: Fitting) -> Any:
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        self._is_flat = values.ndim == 1
        return y if isinstance(y, pd.Series | pd.DataFrame) else values


@listing_keywords(Fitting, EstimatorKeywords)
class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that fits `model` in this process. The arguments are those of `Regressor`."""

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """Each row's label, from `classes_`."""
        codes = self._predict(X).values
        return self.classes_[self._places[codes]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        probabilities = self._predict(X).probabilities
        if np.isnan(probabilities).any():
            raise InputError("This model gives no probabilities. Use one that does, or score its `predict`.")
        return probabilities[:, np.argsort(self._places)]

    def decision_function(self, X: Any) -> np.ndarray:
        """What ranks the rows: the model's own decision function if it has one, or else its probabilities."""
        confidence = np.nan_to_num(self._predict(X).confidence[:, np.argsort(self._places)])
        return (confidence[:, 1] - confidence[:, 0]) / 2 if len(self.classes_) == 2 else confidence

    def _target(self, y: Any, settings: Fitting) -> Any:
        """The labels, which a parameter may name. Codes stand in if one would be read as a gap, or as another."""
        labels = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y", estimator=self)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        places = class_places(self.classes_, settings.missing)
        self._places = np.arange(len(self.classes_)) if places is None else np.argsort(places)  # of the model's classes
        return pd.Series(codes if places is None else labels, name=getattr(y, "name", None))


def estimator_for(model: LoadedVersion, name: str, labels: list[Any]) -> Regressor | Classifier:
    """`labels` are the model's classes, if it has any."""
    estimator: Any = (Classifier if labels else Regressor)(Stored(name))
    estimator._model, estimator._is_stored = model, True
    if labels:
        is_uniform = len(set(map(type, labels))) == 1
        known = np.array(labels if is_uniform else list(map(str, labels)))
        estimator.classes_, estimator._places = np.unique(known, return_inverse=True)
    return estimator
