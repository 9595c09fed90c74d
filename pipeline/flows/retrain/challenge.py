"""The candidate against the current model: gathering the evidence for each group that has changed."""

import math
from dataclasses import replace

import numpy as np

from pipeline.data.drift import Drift
from pipeline.errors import InputError
from pipeline.execution.cache import build_digest
from pipeline.execution.experiment import Fit
from pipeline.flows.retrain import changes
from pipeline.flows.retrain.changes import Change
from pipeline.flows.retrain.incumbent import Incumbent
from pipeline.flows.train.candidate import HELD_SHARE, Candidate
from pipeline.records import Decision
from pipeline.results import Prediction
from pipeline.scoring.comparisons import MUCH, SURELY, Losses, SkillScore
from pipeline.scoring.promotion import Evidence, Judgement, Ruling, judge
from pipeline.scoring.statistics import number
from pipeline.store.group_records import History
from pipeline.store.recipe import Recipe

WINNING = ("promoted", "added")
_UNCHANGED: Decision = {"status": "unchanged", "reason": "same rows, settings and code"}


class Challenge:
    def __init__(self, candidate: Candidate, incumbent: Incumbent) -> None:
        self._candidate, self._incumbent, self._current = candidate, incumbent, incumbent.version
        self.changed = self._find_changed()
        self._changes = {by: self._change(by) for by in self.changed if by in self._current.groups}
        self._on_new_rows: dict[str | None, Fit] = {}
        self._rivals: dict[str | None, Prediction] = {}  # the current model's answers there, once `decide` has asked

    def trials(self) -> list[Fit]:
        """For each changed group that is large enough, one or two."""
        trials = [trial for by in self.changed for trial in self._trials(by) if trial]
        self._incumbent.require_trust(list(self._on_new_rows))
        return trials

    def drift(self) -> Drift:
        """Of the rows that are new, against the latest table that was trained on."""
        experiment, drift = self._candidate.experiment, Drift()
        profile, dataset = self._current.newest_recipe.profile, experiment.dataset
        unseen = [change.members if change.places is None else change.unseen for change in self._changes.values()]
        if len(rows := np.concatenate([np.empty(0, np.intp), *unseen])):
            drift.look_at(
                experiment.raw if self._candidate.chain.raw else dataset.features, dataset.schema, rows, profile
            )
        for name in (name for name, role in dataset.roles.items() if role == "left out: empty" and name in profile):
            drift.add_gaps(name, len(dataset), len(dataset), profile)
        return drift

    def decide(self) -> tuple[Ruling, dict[str | None, Decision]]:
        """Once the trials have run. Each group's decision has the figures behind it."""
        candidate = self._candidate
        candidate.failures |= candidate.trial_failures
        rivals = self._rivals = self._incumbent.predictions({by: fit.test for by, fit in self._on_new_rows.items()})
        judged = [by for by in self.changed if by not in candidate.failures]
        ruling = judge({by: self._evidence(by, rivals.get(by)) for by in judged}, len(candidate.groups))
        decisions = dict.fromkeys(candidate.groups, _UNCHANGED)
        decisions |= {by: self._decision(by, ruling.groups[by], rivals.get(by)) for by in judged}
        return ruling, decisions

    def is_upended(self, by: str | None) -> bool:
        """Whether a current model that once led the baseline is much worse than it on the new rows."""
        trial, rival = self._candidate.trials.get(by), self._rivals.get(by)
        if not (trial and rival and self._changes[by].history.held_out.get("ahead")):
            return False
        losses = self._losses(trial.fit.test, rival, trial.baseline.prediction)
        return bool(losses and losses.shortfall.ratio > MUCH and losses.shortfall.p < SURELY / 10)

    def history(self, by: str | None) -> History:
        """Of a promoted group. A lead that was once shown must be defended from then on."""
        history, change = self._candidate.history(by), self._changes.get(by)
        if history.held_out and change and change.history.held_out.get("ahead"):
            history.held_out["ahead"] = True
        return history

    def _find_changed(self) -> list[str | None]:
        candidate, contents = self._candidate, self._candidate.rows.contents
        same = {
            key
            for key, recipe in self._current.recipes.items()
            if recipe.digest == candidate.recipe.digest
            and build_digest(recipe.builds, recipe.libraries) == candidate.build
            and key not in self._incumbent.obstacles
        }
        stored = self._current.groups.contents()
        unchanged = {by for by, key, content in stored if key in same and contents.get(by) == content}
        return [by for by in candidate.groups if by not in unchanged]

    def _change(self, by: str | None) -> Change:
        recipe, history = self._current.recipe(by), self._current.history(by)
        try:
            change = changes.change_in(self._candidate, by, recipe, history)
        except InputError as error:
            self._incumbent.cannot_read(error)
            change = Change(by, self._candidate.dataset.members[by], recipe, history, None)
        settings, stored = self._candidate.experiment.settings, self._current.manifest["settings"]
        splits_alike = all(bool(getattr(settings, name)) == bool(stored.get(name)) for name in ("group", "time"))
        return change if splits_alike else changes.without_its_trial(change)

    def _trials(self, by: str | None) -> list[Fit | None]:
        candidate = self._candidate
        if not (change := self._changes.get(by)):
            return [candidate.hold_out(by)]
        if self._obstacle(by) or not (on_new_rows := changes.trial_on_new_rows(candidate, change)):
            return [changes.trial_on_same_split(candidate, change)]
        self._on_new_rows[by] = on_new_rows
        is_enough = len(on_new_rows.test) >= HELD_SHARE / 2 * len(change.members)  # to be the group's record
        if is_enough and not (len(change.held[0]) and self._is_other(change.recipe)):
            return [on_new_rows]
        return [on_new_rows, changes.trial_on_same_split(candidate, change)]

    def _is_other(self, recipe: Recipe) -> bool:
        """A new category or a library's upgrade changes what is built, too. Format 1 does not say what that was."""
        ours, (builds, libraries, sources) = self._candidate.recipe, self._candidate.fitter.identity
        if recipe.digest != ours.digest:
            return True
        shapes = [
            (each.width, each.n_outputs, [column.codes for column in each.categorical])
            for each in (recipe.schema, ours.schema)
        ]
        is_comparable = shapes[0] == shapes[1] and build_digest([], recipe.libraries) == build_digest([], libraries)
        return bool(recipe.builds) and (recipe.sources != sources or (is_comparable and recipe.builds != builds))

    def _obstacle(self, by: str | None) -> str:
        return self._incumbent.obstacles.get(self._current.groups[by].recipe, "") if by in self._changes else ""

    def _evidence(self, by: str | None, rival: Prediction | None) -> Evidence:
        candidate, trial = self._candidate, self._candidate.trials.get(by)
        if not (change := self._changes.get(by)):
            return Evidence(candidate.lead(trial) if trial else None, is_new=True)
        recorded = change.history.held_out
        # Leads can be compared only in one metric, and the headline may have changed since.
        lead = (candidate.lead(trial, recorded.get("metric")) or candidate.lead(trial)) if trial else None
        on_new_rows = self._losses(trial.fit.test, trial.model.prediction, rival) if trial and rival else None
        evidence = Evidence(
            lead,
            has_other_recipe=self._is_other(change.recipe),
            is_mostly_unseen=change.places is None or len(change.unseen) > len(change.members) / 2,
            before=SkillScore(**saved) if (saved := recorded.get("lead")) else None,
            was_ahead=recorded.get("ahead", False),
            oddity=changes.oddity_in(candidate, change, on_new_rows.shortfall.ratio if on_new_rows else math.inf),
            on_new_rows=on_new_rows,
        )
        if not trial:
            return evidence
        baseline = float(candidate.losses(trial.fit.test, trial.baseline.prediction).mean())
        return replace(evidence, on_same_split=self._on_same_split(change), baseline=baseline)

    def _on_same_split(self, change: Change) -> Losses | None:
        """The current model's answers are those that its own trial recorded, so neither its code nor it is needed."""
        trial, recorded = self._candidate.records[change.by], change.history.prediction
        if not recorded or not trial.model.prediction:
            return None
        rows, places = change.held
        is_shared = (places < len(recorded.values)) & np.isin(rows, trial.fit.test)
        rows, theirs = rows[is_shared], recorded.take(places[is_shared])
        ours = trial.model.prediction.take(np.searchsorted(trial.fit.test, rows))
        return self._losses(rows, ours, self._incumbent.in_todays_classes(theirs, change.recipe.schema.classes, rows))

    def _losses(self, rows: np.ndarray, ours: Prediction | None, theirs: Prediction | None) -> Losses | None:
        return Losses.of(self._candidate.losses(rows, ours), self._candidate.losses(rows, theirs), len(rows))

    def _decision(self, by: str | None, judgement: Judgement, rival: Prediction | None) -> Decision:
        candidate, trial = self._candidate, self._candidate.trials.get(by)
        if trial and np.isinf(candidate.headline(trial, trial.model.prediction)) and by in self._changes:
            judgement = Judgement(False, "fit", f"the candidate's {candidate.metric} is infinite on held-out rows")
        elif self._obstacle(by) and not judgement.blames_the_data:
            judgement = Judgement(True, "loading", "the current model no longer loads")
        decision: Decision = {
            "status": "kept" if not judgement.promote else "promoted" if by in self._changes else "added",
            "reason": judgement.reason,
            "test": judgement.test,
            "p_worse": judgement.p_worse,
            "held_out": candidate.held_out(trial),
        }
        if trial and rival:
            decision["current_score"] = number(candidate.headline(trial, rival))
        return decision
