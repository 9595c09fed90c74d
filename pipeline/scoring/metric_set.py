"""The metrics of one run: ours, those that the user adds, and the headline among them."""

import copy
import math
import pickle
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.messages import Caution, Warn, counted, ignore, nearest
from pipeline.data.dataset import Dataset
from pipeline.data.parse.labels import typed_labels
from pipeline.data.tally import TargetTally
from pipeline.errors import InputError, describe
from pipeline.results import Prediction
from pipeline.scoring import intervals, metrics
from pipeline.scoring.metrics import ON_REQUEST, Tested
from pipeline.scoring.scorers import NoAnswer, OwnMetric

KEY_COLUMNS = ("model", "split", "by", "error")  # of the scores
_BLOCKS = 20  # of rows, each left out in turn, to see how a scorer's figure varies
_TRIAL_ROWS = 2_000


class MetricSet:
    """The headline is a scorer among `own`, or the `requested` name, or a `stored` one, or what suits the target.

    `from_file` says that the labels were text because the file was. A `tally` is for a dataset of only some rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        requested: str | None = None,
        own: Mapping[str, Any] = {},
        *,
        from_file: bool = False,
        has_intervals: bool = False,
        warn: Warn = ignore,
        tally: TargetTally | None = None,
        stored: str | None = None,
    ) -> None:
        tally = tally or TargetTally.of(dataset)
        self._dataset, self._warn, self._of_intervals = dataset, warn, intervals.METRICS * has_intervals
        self._ours = metrics.metric_names(dataset.schema)
        if taken := [name for name in own if name in (*self._ours, *self._of_intervals, *KEY_COLUMNS)]:
            raise InputError(f"The scores already have a column {taken[0]!r}. Give your metric another name.")
        self._own = {name: OwnMetric(name, each, _labels(dataset, from_file)) for name, each in own.items()}
        scorer = next((name for name, each in self._own.items() if each.ranks), None)
        default = "pinball" if dataset.schema.quantiles else tally.default_metric
        default = stored if stored and stored in (*self._ours, *self._on_request) else default
        self.headline = scorer or (self._find(requested) if requested is not None else default)
        self.is_chosen = bool(scorer or requested)  # by the user
        self.names = list(dict.fromkeys([*self._ours, *self._of_intervals, *self._own, self.headline]))
        self.columns = [name for name, each in self._own.items() if not each.ranks]  # which rank nothing
        self._check(tally)

    @property
    def has_own(self) -> bool:
        return bool(self._own)

    @property
    def presumes_ranks(self) -> bool:
        return self.headline in metrics.RANKS and not self.is_chosen

    def for_labels(self) -> Self:
        """With the headline for rare classes where some model cannot rank the rows."""
        other = copy.copy(self)
        other.headline = "balanced_accuracy"
        return other

    def on(self, dataset: Any, warn: Warn) -> Self:
        """The same metrics, for other rows of the same table."""
        other = copy.copy(self)
        other._dataset, other._warn = dataset, warn
        return other

    def without_columns(self) -> Self:
        other = copy.copy(self)
        other._own = {name: each for name, each in self._own.items() if each.ranks}
        other.names, other.columns = [name for name in self.names if name not in self.columns], []
        return other

    @property
    def higher_is_better(self) -> bool:
        own = self._own.get(self.headline)
        return own.higher_is_better if own else metrics.higher_is_better(self.headline)

    def score(self, rows: np.ndarray, prediction: Prediction) -> dict[str, float]:
        """Each of `names`. NaN marks one that the rows leave undefined."""
        tested = Tested.of(self._dataset, rows, prediction)
        if not len(tested.actual):
            return dict.fromkeys(self.names, math.nan)
        scores = metrics.score(self._dataset.schema, *tested)
        scores |= intervals.scores(tested) if self._of_intervals else {}
        return scores | {name: self._added(name, tested) for name in self.names[len(scores) :]}

    def headline_score(self, rows: np.ndarray, prediction: Prediction) -> float:
        """What `score` has for the headline, without the cost of the user's other metrics."""
        tested = Tested.of(self._dataset, rows, prediction)
        if not len(tested.actual):
            return math.nan
        if self.headline in self._ours:
            return metrics.score(self._dataset.schema, *tested)[self.headline]
        return self._added(self.headline, tested)

    def range_of(self, name: str) -> tuple[float, float]:
        """A scorer of the user's is taken to be at its best for a perfect prediction."""
        if name == self.headline and name in self._own:
            perfect = self.perfect_score(np.arange(min(_TRIAL_ROWS, len(self._dataset.y))))
            if abs(perfect - (end := round(perfect, 0))) < 1e-3:
                return (-math.inf, end) if self.higher_is_better else (end, math.inf)
        return metrics.range_of(name)

    def perfect_score(self, rows: np.ndarray) -> float:
        """Of the headline."""
        actual = self._dataset.y[rows]
        return self.headline_score(rows, self._perfect(Tested(actual, Prediction(actual))).prediction)

    def losses(self, rows: np.ndarray, prediction: Prediction, metric: str | None = None) -> np.ndarray:
        """Terms for a paired test, whose mean is the shortfall from a perfect score. NaN if there is no such metric.

        Ours have one for each row. A scorer has the jackknife's pseudo-values, for blocks of rows.
        """
        tested, metric = Tested.of(self._dataset, rows, prediction), metric or self.headline
        if len(tested.actual) < 2:
            return np.full(1, np.nan)
        if metric not in self._own and metric in (*self._ours, *self._on_request):
            return metrics.row_losses(self._dataset.schema, tested.actual, tested.prediction, metric, tested.weights)
        if metric not in self._own:
            return np.full(1, np.nan)
        own, count = self._own[metric], min(_BLOCKS, len(tested.actual))
        blocks = np.arange(len(tested.actual)) % count
        perfect = self._scored(own, self._perfect(tested))
        without = np.array([self._scored(own, tested.take(blocks != block)) for block in range(count)])
        with np.errstate(invalid="ignore"):
            scores = self._scored(own, tested) - (count - 1) * (without - without.mean())
        return perfect - scores if own.higher_is_better else scores - perfect

    @property
    def _on_request(self) -> list[str]:
        return [name for name, task in ON_REQUEST.items() if task == self._dataset.schema.task]

    def _find(self, requested: str) -> str:
        ours = [*self._ours, *self._on_request]
        if alike := [name for name in ours if name.casefold() == requested.casefold()]:
            return requested if requested in alike else alike[0]
        from sklearn.metrics import get_scorer, get_scorer_names

        schema = self._dataset.schema
        if requested not in get_scorer_names() or requested in (*metrics.REGRESSION, *metrics.CLASSIFICATION):
            hint = nearest(requested, [*ours, *(name for name in get_scorer_names() if name != requested)])
            raise InputError(f"There is no metric {requested!r} for {schema.task}. {hint}")
        labels = _labels(self._dataset, from_file=True)
        if len(schema.classes) == 2:  # these take 1 for the positive class
            labels = (np.arange(2) == schema.positive).astype(int)
        self._own[requested] = OwnMetric(requested, get_scorer(requested), labels)
        return requested

    def _added(self, name: str, tested: Tested) -> float:
        if name not in self._own:
            return metrics.requested_score(name, tested)
        own = self._own[name]
        return self._scored(own, tested) if own.ranks else self._insisting(own, tested)

    def _scored(self, own: OwnMetric, tested: Tested) -> float:
        """A prediction that the scorer rejects gets the worst score: to leave its split out would flatter the model."""
        try:
            return own(tested)
        except NoAnswer:
            return math.nan
        except Exception as error:
            problem = describe(error)
        try:
            own(self._perfect(tested))
        except Exception as error:  # the rows are to blame
            text = f"{own.name} is undefined on some test rows, even for a perfect prediction: {describe(error)}."
            self._warn(Caution("metric-undefined", text, own.name))
            return math.nan
        self._warn(
            Caution(
                "predictions-rejected",
                f"{own.name} rejects some predictions, which get an infinitely bad score: {problem}.",
                own.name,
            )
        )
        return -math.inf if own.higher_is_better else math.inf

    def _insisting(self, own: OwnMetric, tested: Tested) -> float:
        try:
            return own(tested)
        except Exception as error:
            weighted = tested.weights is not None
            remedy = f"It must take (y_true, y_pred{', sample_weight=' * weighted}) and return one number."
            if own.ranks:
                remedy = (
                    f"It must suit {self._dataset.schema.task} of this target{', and take sample_weight' * weighted}."
                )
            raise InputError(f"The metric {own.name!r} failed ({describe(error)}). {remedy}") from error

    def _perfect(self, tested: Tested) -> Tested:
        """Very nearly, since some metrics reject a prediction of exactly zero."""
        actual, classes = tested.actual, len(self._dataset.schema.classes)
        if not classes:
            return tested._replace(prediction=Prediction(actual + 1e-9 * np.abs(actual).max(axis=0).clip(1e-9)))
        certain = (actual[:, None] == np.arange(classes)).astype(float)
        return tested._replace(prediction=Prediction(actual, certain, 1e6 * (2 * certain - 1)))

    def _check(self, tally: TargetTally) -> None:
        """Before any fit."""
        y, weights = self._dataset.y, self._dataset.weights
        counted_rows = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
        if self.headline == "poisson_deviance" and self.headline not in self._own and tally.negative:
            raise InputError(
                "poisson_deviance is for counts and rates, and the target has negative values. Choose another --metric."
            )
        if self.headline == "mape" and (zeros := tally.zero):
            self._warn(
                Caution(
                    "zeros-under-mape",
                    f"mape divides by the target, which is 0 in {counted(zeros, 'row')}. Those will swamp it.",
                    zeros,
                )
            )
        if self._own:
            rows = counted_rows[:_TRIAL_ROWS]
            actual = np.append(y[rows], np.flatnonzero(tally.classes)) if self._dataset.schema.classes else y[rows]
            tested = Tested(
                actual, Prediction(actual), None if weights is None else np.resize(weights[rows], len(actual))
            )
            for own in (each for each in self._own.values() if each.ranks or weights is not None):
                self._insisting(own, self._perfect(tested))


class PackedMetrics:
    """Metrics on their way to a worker: without their rows, and with the user's functions by value."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self.digest = digest(packed)

    def on(self, dataset: Dataset, warn: Warn) -> MetricSet:
        return self.unpacked.on(dataset, warn)

    @cached_property
    def unpacked(self) -> MetricSet:
        return pickle.loads(self._packed)


def _labels(dataset: Dataset, from_file: bool) -> np.ndarray | None:
    if not dataset.schema.classes:
        return None
    labels = np.asarray(dataset.schema.classes if dataset.labels is None else dataset.labels)
    return typed_labels(dataset.schema.classes) if from_file and labels.dtype.kind in "OU" else labels
