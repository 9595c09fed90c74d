"""The work of watching: before anything is trained, each champion is scored on its new and rewritten rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.base.messages import Caution, Warn
from pipeline.data.dataset import Dataset
from pipeline.data.drift import Drift
from pipeline.data.row_keys import Values
from pipeline.errors import InputError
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
from pipeline.scoring.oddities import Oddity, lost_rows, repeated_rows
from pipeline.scoring.residuals import Residuals, spread_of, usual_before_format_3, usual_of
from pipeline.scoring.soundness import Signs
from pipeline.spec.summaries import Live


class Sighting(NamedTuple):
    """What a worker has seen of one group."""

    signs: Signs
    live: Live | None
    rows: HeldOutRows | None  # the new ones, with the champion's predictions and the baseline's
    has_seen_them: bool  # they are old rows in another form
    drift: Drift  # of its whole batch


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
        try:
            answers = self._answers(experiment, items, changes)
        except InputError as error:
            if not self.has_other_columns:
                unreadable = Signs(oddity=Oddity(0.0, f"the current model cannot read it ({str(error).rstrip('.')})"))
                return [Sighting(unreadable, None, None, False, Drift())] * len(items)
            text = f"The current model cannot read this table, so its record stands in. {error}"
            warn(Caution("champion-cannot-read", text))
            answers = {}
        signs, scored = [], list[HoldOut | None]()
        for change in changes:
            constant, answer = _constant(experiment, change), answers.get(change.by)
            signs.append(self._signs(dataset, values, change, answer, constant))
            sides = answer and _on_new_rows(change, answer, constant)
            scored.append(HoldOut(*sides, metrics) if sides else None)
        drift = self._drift(experiment, changes)
        return [
            Sighting(
                own, tried.live if tried else None, rows, bool(own.replaces and own.new and has_seen(own.new)), drift
            )
            for own, tried, rows in zip(signs, scored, held_out_rows(experiment, scored), strict=True)
        ]

    def _answers(
        self, experiment: Experiment, items: Sequence[Contest], changes: Sequence[Change]
    ) -> dict[str | None, Prediction]:
        if problem := next(filter(None, (change.problem for change in changes)), None):
            raise problem
        rows = {each.by: _watched(each) for each in changes if each.group.recipe not in self.broken}
        return self.champion.predictions(experiment.shard, {by: own for by, own in rows.items() if len(own)}, items)

    def _signs(
        self, dataset: Dataset, values: Values, change: Change, answer: Prediction | None, constant: Prediction
    ) -> Signs:
        history, watched = change.history, _watched(change)
        spread = history.spread or spread_of(dataset, change.members)
        like = change.same if len(change.same) > len(change.members) / 2 else change.members
        usual = history.usual or usual_before_format_3(dataset, like, spread, history.held_out)
        if not answer:
            answer, usual = constant.take(np.zeros(len(watched), int)), usual_of(dataset, like, spread, None)

        def errors(rows: np.ndarray) -> Errors | None:
            if not len(rows := weighty(dataset, rows)):
                return None
            residuals = Residuals.of(dataset, rows, answer.take(np.searchsorted(watched, rows)), spread)
            return Errors.of(dataset, values, rows, change.same, residuals, usual, self.far)

        oddity = lost_rows(len(change.members), len(change.new), len(history.seen))
        if change.digests is not None:
            oddity = oddity or repeated_rows(history.seen, change.digests[~change.is_same])
        old = errors(change.old) if len(change.rewritten) else None
        is_replaced = dataset.times is None and change.gone > len(change.new) / 2 > 0
        return Signs(errors(change.new), old, oddity, bool(old) or is_replaced)

    def _drift(self, experiment: Experiment, changes: Sequence[Change]) -> Drift:
        own, drift = experiment.inputs[0], Drift()
        rows = np.concatenate([NO_ROWS, *(change.members[~change.is_same] for change in changes)])
        drift.look_at(own.x, own.schema, rows, self.champion.profile)
        return drift


def _watched(change: Change) -> np.ndarray:
    """A few corrected labels are wrong by the old model's lights, so they are judged with all the old rows."""
    return change.members if len(change.rewritten) else change.new


def _constant(experiment: Experiment, change: Change) -> Prediction:
    """Before format 3, a store did not keep it."""
    if (constant := change.history.constant) is None:
        return constant_of(experiment, change.old if len(change.old) else change.members)
    return in_todays_classes(experiment.dataset, constant, change.recipe.schema.classes, change.members[:1])


def _on_new_rows(change: Change, answer: Prediction, constant: Prediction) -> tuple[FitResult, FitResult] | None:
    if not len(new := change.new):
        return None
    model = answer.take(np.searchsorted(_watched(change), new))
    baseline = constant.take(np.zeros(len(new), int))
    return FitResult("", 0, change.by, "", 0, new, model), FitResult("", 0, change.by, "", 0, new, baseline)
