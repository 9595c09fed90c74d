"""The work of retraining: each changed group's candidate on held-out rows, and the evidence against its champion."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base.messages import Warn
from pipeline.data.dataset import Dataset
from pipeline.data.row_keys import Values
from pipeline.execution.ensemble import Fits, Results
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.work import Work
from pipeline.registry import rematch
from pipeline.registry.champion import Champion, Contest, in_todays_classes
from pipeline.registry.changes import Change
from pipeline.registry.decisions import Finding
from pipeline.registry.held_rows import held_out_rows
from pipeline.registry.histories import Historian
from pipeline.registry.hold_out import HELD_SHARE, HoldOut, HoldOuts, Splitter, beside_baseline
from pipeline.results import Prediction
from pipeline.scoring.comparisons import Losses, SkillScore
from pipeline.scoring.promotion import Evidence
from pipeline.scoring.statistics import number
from pipeline.spec.summaries import HeldOut
from pipeline.store.group_records import encode_history

# A group has one of these hold-outs, or both. Then the first is reported, and the second recorded.
_NEW_ROWS, _SAME_SPLIT = "new rows", "same split"


@dataclass(frozen=True, eq=False)
class Comparison(Work):
    """Recipes are known by their keys."""

    hold_outs: HoldOuts
    champion: Champion
    others: Collection[str]  # recipes that are not the candidate's
    broken: Collection[str]  # those whose models no longer load
    splits_alike: bool  # the current version was tried under today's rule of splitting
    needs_identity = loads_models = True

    def plan(self, experiment: Experiment, items: Sequence[Contest]) -> list[Fits]:
        changes = self._changes(experiment, items)
        splitter, planned = self._splitter(experiment, changes), list[Fits]()
        for item, change in zip(items, changes, strict=True):
            held = self._held(splitter, change) if change else {_SAME_SPLIT: splitter.hold_out(item.by)}
            planned.append(beside_baseline(experiment, held, item.members))
        return planned

    def reduce(
        self, experiment: Experiment, items: Sequence[Contest], results: Sequence[Results], warn: Warn
    ) -> list[Finding]:
        changes = self._changes(experiment, items)
        on_new_rows = self.hold_outs.scored(experiment, results, _NEW_ROWS, warn)
        on_same_split = self.hold_outs.scored(experiment, results, _SAME_SPLIT, warn)
        reported = [new or same for new, same in zip(on_new_rows, on_same_split, strict=True)]
        recorded = [same or new for new, same in zip(on_new_rows, on_same_split, strict=True)]
        answers = self._champions_answers(experiment, items, on_new_rows)
        searched = self._splitter(experiment, changes).searched if len(self.hold_outs.searched) else None
        historian, findings = Historian(experiment, self.hold_outs, searched), []
        groups = zip(items, changes, reported, recorded, held_out_rows(experiment, reported), strict=True)
        for item, change, first, last, rows in groups:
            answer = answers.get(item.by)
            figures: dict[str, Any] = {"held_out": first.figures if first else HeldOut()}
            if first and answer:
                figures["current_score"] = number(first.headline(answer))
            is_infinite = bool(first and np.isinf(first.headline(first.model.prediction)))
            evidence = self._evidence(experiment.dataset, change, first, last, answer)
            history = encode_history(historian.history(item.by, last))
            findings.append(Finding(rows, evidence, figures, is_infinite, history))
        return findings

    def _changes(self, experiment: Experiment, items: Sequence[Contest]) -> list[Change | None]:
        values = Values.of(experiment.inputs[0], experiment.dataset)
        changes = [self.champion.change(experiment, values, item) if item.champion else None for item in items]
        return changes if self.splits_alike else [each and each.without_its_hold_out() for each in changes]

    def _splitter(self, experiment: Experiment, changes: Sequence[Change | None]) -> Splitter:
        digests = self.hold_outs.searched
        searched = [each.searched(digests) for each in changes if each and len(digests)]
        return self.hold_outs.splitter(experiment, searched)

    def _held(self, splitter: Splitter, change: Change) -> dict[str, Fit | None]:
        if change.group.recipe in self.broken or not (on_new_rows := rematch.on_new_rows(splitter, change)):
            return {_SAME_SPLIT: rematch.on_same_split(splitter, change)}
        is_enough = len(on_new_rows.test) >= HELD_SHARE / 2 * len(change.members)  # to be the group's record
        if is_enough and not (len(change.held[0]) and change.group.recipe in self.others):
            return {_NEW_ROWS: on_new_rows}
        return {_NEW_ROWS: on_new_rows, _SAME_SPLIT: rematch.on_same_split(splitter, change)}

    def _champions_answers(
        self, experiment: Experiment, items: Sequence[Contest], on_new_rows: Sequence[HoldOut | None]
    ) -> dict[str | None, Prediction]:
        held = {item.by: each.rows for item, each in zip(items, on_new_rows, strict=True) if each}
        answers = self.champion.predictions(experiment.shard, held, items)
        return {
            by: each for by, each in answers.items() if isinstance(each, Prediction)
        }  # the watch told of the others

    def _evidence(
        self,
        dataset: Dataset,
        change: Change | None,
        first: HoldOut | None,
        last: HoldOut | None,
        answer: Prediction | None,
    ) -> Evidence:
        if not change:
            return Evidence(is_new=True)
        has_other_recipe, recorded = change.group.recipe in self.others, change.history.held_out
        if not (first and last):
            return Evidence(has_other_recipe=has_other_recipe)
        # Leads can be compared only in one metric, and the headline may have changed since.
        lead, before = first.lead(recorded.get("metric")) or first.lead(), recorded.get("lead")
        return Evidence(
            has_other_recipe=has_other_recipe,
            leads=(lead, SkillScore(**before)) if lead and before else None,
            on_new_rows=_on_new_rows(first, answer) if answer else None,
            on_same_split=_on_same_split(dataset, change, last),
            baseline=float(first.losses(first.baseline.prediction).mean()),
        )


def _on_new_rows(hold_out: HoldOut, answer: Prediction) -> Losses | None:
    return Losses.of(hold_out.losses(hold_out.model.prediction), hold_out.losses(answer), len(hold_out.rows))


def _on_same_split(dataset: Dataset, change: Change, hold_out: HoldOut) -> Losses | None:
    """The champion's answers are those that its own hold-out recorded, so neither its code nor it is needed."""
    if not (recorded := change.history.prediction) or not hold_out.model.prediction:
        return None
    rows, places = change.held
    is_shared = (places < len(recorded.values)) & np.isin(rows, hold_out.rows)
    rows = rows[is_shared]
    ours = hold_out.model.prediction.take(np.searchsorted(hold_out.rows, rows))
    theirs = in_todays_classes(dataset, recorded.take(places[is_shared]), change.recipe.schema.classes, rows)
    return Losses.of(hold_out.metrics.losses(rows, ours), hold_out.metrics.losses(rows, theirs), len(rows))
