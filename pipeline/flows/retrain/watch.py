"""The work of watching: before anything is trained, each champion is scored on its new and rewritten rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pipeline.base.messages import Caution, Warn
from pipeline.data.dataset import Dataset
from pipeline.data.drift import Drift
from pipeline.data.row_keys import Values
from pipeline.errors import InputError, describe
from pipeline.execution.ensemble import Fits, Results
from pipeline.execution.experiment import Experiment
from pipeline.execution.work import Work
from pipeline.registry.champion import Champion, Contest, in_todays_classes
from pipeline.registry.changes import Change
from pipeline.registry.held_rows import HeldOutRows, held_out_rows
from pipeline.registry.histories import constant_of, weighty
from pipeline.registry.hold_out import NO_ROWS, HoldOut
from pipeline.results import FitResult, Prediction
from pipeline.scoring.breaks import Errors, has_seen
from pipeline.scoring.metric_set import PackedMetrics
from pipeline.scoring.oddities import ClassCounts, Oddity, lost_rows, repeated_rows
from pipeline.scoring.residuals import Residuals, spread_of, usual_before_format_3, usual_of
from pipeline.scoring.soundness import Columns, Signs
from pipeline.spec.summaries import Live

_MOST_TRIED_SINGLY = 200  # rows of a group whose champion rejects some


class Sighting(NamedTuple):
    """What a worker has seen of one group."""

    signs: Signs
    live: Live | None
    rows: HeldOutRows | None  # the new ones, with the champion's predictions and the baseline's
    is_memorised: bool  # they are old rows in another form
    columns: Columns  # of its whole batch


class Answer(NamedTuple):
    """A champion's, for those of its rows that it can read."""

    rows: np.ndarray
    prediction: Prediction

    def on(self, rows: np.ndarray) -> Prediction:
        return self.prediction.take(np.searchsorted(self.rows, rows))


@dataclass(frozen=True, eq=False)
class Watch(Work):
    """It fits nothing. Where a champion cannot answer, its constant baseline does."""

    champion: Champion
    metrics: PackedMetrics
    broken: Collection[str]  # the keys of the recipes whose models no longer load
    far: float  # see `far_after`
    has_other_columns: bool  # on request, so a champion may well be unable to read the table
    needs_identity = loads_models = True

    def plan(self, experiment: Experiment, items: Sequence[Contest]) -> list[Fits]:
        return [{} for _ in items]

    def rows_to_read(
        self, experiment: Experiment, items: Sequence[Contest], planned: Sequence[Fits]
    ) -> list[np.ndarray]:
        values = Values.of(experiment.inputs[0], experiment.dataset)
        changes = [self.champion.change(experiment, values, item) for item in items]
        self.champion.require_trust(each.group for each in changes if len(_watched(each)) and not each.problem)
        return list(map(_watched, changes))

    def reduce(
        self, experiment: Experiment, items: Sequence[Contest], results: Sequence[Results], warn: Warn
    ) -> list[Sighting]:
        dataset = experiment.dataset
        values, metrics = Values.of(experiment.inputs[0], dataset), self.metrics.on(dataset, warn)
        changes = [self.champion.change(experiment, values, item) for item in items]
        answers = self._answers(experiment, items, changes)
        signs, scored, unscored = [], list[HoldOut | None](), [NO_ROWS]
        for item, change in zip(items, changes, strict=True):
            constant, found = _constant(experiment, change), change.problem or answers.get(change.by)
            answer = Answer(_watched(change), found) if isinstance(found, Prediction) else None
            sides = answer and _on_new_rows(change, answer, constant)
            scored.append(HoldOut(*sides, metrics) if sides else None)
            rejected = NO_ROWS if answer else _newest(dataset, change)
            if isinstance(found, Exception) and not isinstance(found, InputError):
                answer, rejected = self._row_by_row(experiment, item, _watched(change))
            own = self._signs(dataset, values, change, answer, constant)
            signs.append(self._after_refusal(own, found, warn) if isinstance(found, Exception) else own)
            unscored.append(rejected)
        columns = Columns(self._drift(experiment, list(map(_changed, changes))), self._drift(experiment, unscored))
        return [
            Sighting(own, tried.live if tried else None, rows, bool(tried) and _is_memorised(own), columns)
            for own, tried, rows in zip(signs, scored, held_out_rows(experiment, scored), strict=True)
        ]

    def _row_by_row(self, experiment: Experiment, item: Contest, rows: np.ndarray) -> tuple[Answer | None, np.ndarray]:
        """Of a sample: the answer for the rows that the champion reads, and those that it rejects."""
        sample = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_TRIED_SINGLY])
        tried = (self.champion.predictions(experiment.shard, {item.by: row}, [item]) for row in sample[:, None])
        is_read = np.array([isinstance(each[item.by], Prediction) for each in tried])
        if not is_read.any():
            return None, rows
        found = self.champion.predictions(experiment.shard, {item.by: sample[is_read]}, [item])[item.by]
        return (Answer(sample[is_read], found), sample[~is_read]) if isinstance(found, Prediction) else (None, rows)

    def _answers(
        self, experiment: Experiment, items: Sequence[Contest], changes: Sequence[Change]
    ) -> Mapping[str | None, Prediction | Exception]:
        able = [each for each in changes if each.group.recipe not in self.broken and not each.problem]
        rows = {each.by: own for each in able if len(own := _watched(each))}
        return self.champion.predictions(experiment.shard, rows, items)

    def _after_refusal(self, signs: Signs, error: Exception, warn: Warn) -> Signs:
        """A column of another type is spoiled. A category that the user's encoder rejects is a reason to retrain."""
        is_about_columns = isinstance(error, InputError)
        why = (str(error) if is_about_columns else describe(error)).rstrip(".")
        if is_about_columns and not self.has_other_columns:
            return replace(signs, oddity=Oddity(0.0, f"the current model cannot read it ({why})"))
        text = f"The current model cannot read this table, or some of its rows. There its baseline stands in. {why}."
        warn(Caution("champion-cannot-read", text))
        return signs

    def _signs(
        self, dataset: Dataset, values: Values, change: Change, answer: Answer | None, constant: Prediction
    ) -> Signs:
        history = change.history
        spread = history.spread or spread_of(dataset, change.members)
        like = change.same if len(change.same) > len(change.members) / 2 else change.members
        usual = history.usual or usual_before_format_3(dataset, like, spread, history.held_out)
        baseline = Answer(change.members, constant.take(np.zeros(len(change.members), int)))

        def errors_of(answer: Answer, rows: np.ndarray) -> Errors | None:
            if not len(rows):
                return None
            residuals = Residuals.of(dataset, rows, answer.on(rows), spread)
            own = usual_of(dataset, like, spread, None) if answer is baseline else usual
            return Errors.of(dataset, values, rows, change.same, residuals, own, self.far)

        def errors(rows: np.ndarray) -> Errors | None:
            rows = weighty(dataset, rows)
            is_read = np.isin(rows, answer.rows if answer else NO_ROWS)
            read, unread = answer and errors_of(answer, rows[is_read]), errors_of(baseline, rows[~is_read])
            return replace(read, oddities=read.oddities + unread.oddities) if read and unread else read or unread

        oddity = lost_rows(len(change.members), len(change.new), len(history.seen))
        if change.digests is not None:
            oddity = oddity or repeated_rows(history.seen, change.digests[~change.is_same])
        old = errors(change.old) if len(change.rewritten) else None
        is_replaced = dataset.times is None and change.gone > len(change.new) / 2 > 0
        is_whole = answer and len(answer.rows) == len(_watched(change))
        classes = _class_counts(dataset, change, (answer if answer and is_whole else baseline).on(change.new), constant)
        return Signs(errors(change.new), old, oddity, bool(old) or is_replaced, classes)

    def _drift(self, experiment: Experiment, rows: Sequence[np.ndarray]) -> Drift:
        own, drift = experiment.inputs[0], Drift()
        drift.look_at(own.x, own.schema, np.concatenate([NO_ROWS, *rows]), self.champion.profile)
        return drift


def _class_counts(
    dataset: Dataset, change: Change, on_new_rows: Prediction, constant: Prediction
) -> dict[str, ClassCounts]:
    """By a description of the rows. With weights, the stored shares are not those of rows."""
    if constant.probabilities is None or dataset.weights is not None:
        return {}
    shares = constant.probabilities[0]

    def counts(rows: np.ndarray, expected: np.ndarray) -> ClassCounts:
        return ClassCounts(np.bincount(dataset.y[rows], minlength=len(shares)), expected)

    by_model = np.inf if on_new_rows.probabilities is None else on_new_rows.probabilities.sum(axis=0)
    found = {
        "new rows": counts(change.new, np.minimum(len(change.new) * shares, by_model)),  # it may know the season
        "rows": counts(change.members, len(change.members) * shares),
    }
    if len(change.relabelled):
        known = change.members[change.places >= 0]
        found["old rows with their old label"] = counts(np.setdiff1d(known, change.relabelled), len(known) * shares)
    return found


def _is_memorised(signs: Signs) -> bool:
    return bool(signs.replaces and signs.new and has_seen(signs.new))


def _changed(change: Change) -> np.ndarray:
    return change.members[~change.is_same]


def _newest(dataset: Dataset, change: Change) -> np.ndarray:
    """With other columns no row is known again, and only its time can show that it is new."""
    rows, latest = _changed(change), change.history.latest
    later = rows[:0] if dataset.times is None or latest is None else rows[dataset.times[rows] > latest]
    return later if len(later) else rows


def _watched(change: Change) -> np.ndarray:
    """A few corrected labels are wrong by the old model's lights, so they are judged with all the old rows."""
    return change.members if len(change.rewritten) else change.new


def _constant(experiment: Experiment, change: Change) -> Prediction:
    """Before format 3, a store did not keep it."""
    if (constant := change.history.constant) is None:
        return constant_of(experiment, change.old if len(change.old) else change.members)
    return in_todays_classes(experiment.dataset, constant, change.recipe.schema.classes, change.members[:1])


def _on_new_rows(change: Change, answer: Answer, constant: Prediction) -> tuple[FitResult, FitResult] | None:
    if not len(new := change.new):
        return None
    model = answer.on(new)
    baseline = constant.take(np.zeros(len(new), int))
    return FitResult("", 0, change.by, "", 0, new, model), FitResult("", 0, change.by, "", 0, new, baseline)
