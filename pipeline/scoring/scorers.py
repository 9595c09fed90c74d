"""Metrics that are not ours: scikit-learn's scorers, and plain functions of (y_true, y_pred)."""

import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.results import Prediction
from pipeline.scoring.metrics import Tested


def is_scorer(metric: Any) -> bool:
    """Whether it is called as scikit-learn calls a scorer, with (estimator, X, y)."""
    required = [name for name, each in _parameters(metric).items() if _is_required(each)]
    return len(required) == 3 and required[2] != "sample_weight"


def name_in(scorer: Any) -> str | None:
    """The name of the function inside one that `make_scorer` made, which only its repr shows."""
    match = re.match(r"make_scorer\((?:functools\.)?(?:partial\(<function )?<?(\w+)", repr(scorer))
    return match[1] if match else None


class NoAnswer(Exception):
    """The model gives no probabilities or decisions, and the scorer wants them."""


@dataclass(frozen=True, eq=False)
class OwnMetric:
    """`labels` has what the function is given for each class code, and is None for regression."""

    name: str
    function: Callable[..., Any]
    labels: np.ndarray | None

    def __post_init__(self) -> None:
        function = getattr(self.function, "func", self.function)
        # Given labels in place of probabilities, these would return a wrong number without complaint.
        if inspect.isfunction(function) and {"y_score", "y_prob", "y_proba"} & _parameters(function).keys():
            raise InputError(
                f"The metric {self.name!r} needs probabilities, and a plain function is given labels. "
                'Give it as sklearn.metrics.make_scorer(function, response_method="predict_proba").'
            )

    @property
    def ranks(self) -> bool:
        """Only a scorer says which way is better."""
        return is_scorer(self.function)

    @property
    def higher_is_better(self) -> bool:
        """scikit-learn negates a loss. Ours stays a loss, unless its name says that it is negated."""
        return "greater_is_better=False" not in repr(self.function) or self.name.startswith("neg_")

    def __call__(self, tested: Tested) -> float:
        actual, prediction, weights = tested
        weighted = {} if weights is None else {"sample_weight": weights.copy()}
        if not self.ranks:
            return float(self.function(self._as_given(actual), self._as_given(prediction.values), **weighted))
        replay = _replay_class()(self, prediction)
        with warnings.catch_warnings(action="ignore"):  # of classes that a split lacks, again and again
            try:
                found = float(self.function(replay, replay.rows, self._as_given(actual), **weighted))
            except AttributeError as error:
                lacks_it = prediction.probabilities is None or "decision_function" in str(error)
                if self.labels is not None and lacks_it:
                    raise NoAnswer from None
                raise
        return found if self.higher_is_better else -found

    def _as_given(self, values: np.ndarray) -> np.ndarray:
        """A copy of targets or predictions in the form that scikit-learn hands to a metric."""
        if self.labels is not None:
            return self.labels[values]
        return values.flatten() if values.size == len(values) else values.copy()


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _is_required(parameter: inspect.Parameter) -> bool:
    is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_positional and parameter.default is parameter.empty


class _Rows:
    """In place of X. A scorer that reads the features would otherwise get others than it expects."""

    def __getitem__(self, key: Any) -> Any:
        raise TypeError("a scorer can only hand X to the estimator")


@cache
def _replay_class() -> type:
    """Made on first use, since importing scikit-learn takes a second."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.metaestimators import available_if

    class Replay(BaseEstimator):
        """An estimator that repeats a fit's prediction."""

        def __init__(self, metric: OwnMetric, prediction: Prediction) -> None:
            self.metric, self.prediction, self.rows = metric, prediction, _Rows()
            if metric.labels is not None:
                self._order = np.argsort(metric.labels)
                self.classes_ = metric.labels[self._order]

        def __sklearn_tags__(self) -> Any:
            mixin = RegressorMixin if self.metric.labels is None else ClassifierMixin
            return type("Tagged", (mixin, BaseEstimator), {})().__sklearn_tags__()

        def predict(self, x: Any) -> np.ndarray:
            return self.metric._as_given(self._for(x).values)

        @available_if(lambda self: self.prediction.probabilities is not None)
        def predict_proba(self, x: Any) -> np.ndarray:
            return np.asarray(self._for(x).probabilities)[:, self._order]

        @available_if(lambda self: self.prediction.decisions is not None)
        def decision_function(self, x: Any) -> np.ndarray:
            decisions = np.nan_to_num(np.asarray(self._for(x).decisions))[:, self._order]
            return decisions[:, 1] if decisions.shape[1] == 2 else decisions

        def _for(self, x: Any) -> Prediction:
            if x is not self.rows:
                raise TypeError("a scorer can only ask for the predictions of the X that it is given")
            return self.prediction

    return Replay
