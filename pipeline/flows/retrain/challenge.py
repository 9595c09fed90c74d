"""The candidate against the current model, group by group, on rows that neither has trained on."""

from typing import Any

import numpy as np

from pipeline.data.row_hashes import unseen
from pipeline.errors import InputError
from pipeline.execution.cache import build_digest
from pipeline.execution.experiment import Fit
from pipeline.flows.train.candidate import HELD_SHARE, Candidate
from pipeline.records import Decision, HeldOut, Status
from pipeline.results import Prediction
from pipeline.scoring.promotion import judge
from pipeline.scoring.statistics import number
from pipeline.serving.predictor import Predictions, Predictor, predict_in_order
from pipeline.store.model_version import Version

FEWEST_ROWS = 10  # to compare two models on
WINNING = ("promoted", "added")


class Challenge:
    def __init__(self, candidate: Candidate, current: Version, *, trust_code: bool) -> None:
        self._candidate, self._current = candidate, current
        self._trusted = trust_code or self._is_own_code()
        self._unchanged: set[str | None] = set()
        self._direct: list[str | None] = []  # groups whose trial tests on rows that the current model has not seen
        self._lost_leads = 0

    def trials(self) -> list[Fit]:
        """A trial for each group that has changed and is large enough."""
        trials = [trial for trial in map(self._trial, self._candidate.groups) if trial]
        if not self._trusted and any(self._current.groups[by].needs_code for by in self._direct):
            raise InputError(
                f"Judging version {self._current.number} runs the code that it keeps, which differs from your model's. "
                "If you trust this store, add --trust-code."
            )
        return trials

    def decide(self) -> dict[str | None, Decision]:
        """Each group's status and reason, with the figures behind them."""
        incumbent = self._current_predictions()
        decisions = {by: self._decision(by, incumbent.get(by)) for by in self._candidate.groups}
        if self._lost_leads > len(decisions) / 2:  # the table is spoiled, and some of many groups pass by luck
            reason = "most groups have lost their lead over the baseline, and this one's may be luck"
            for by, decision in decisions.items():
                lead = self._candidate.lead(by)
                if decision["status"] in WINNING and not (lead and lead.stands_out(among=len(decisions))):
                    decision |= {"status": "kept", "reason": reason}
        return decisions

    def record(self, by: str | None) -> HeldOut:
        """A promoted group's held-out record. A lead that was once shown must be defended from then on."""
        record, before = self._candidate.held_out(by), self._current.groups.get(by)
        if record and before and before.held_out.get("ahead"):
            record["ahead"] = True
        return record

    def _is_own_code(self) -> bool:
        def code(stages: Any) -> set[str]:
            return {stage.code.digest for stage in stages if stage.code}

        stored = [self._current.recipes[group.recipe] for group in self._current.groups.values() if group.needs_code]
        return all(code(each.stages) and code(each.stages) <= code(self._candidate.chain.stages) for each in stored)

    def _trial(self, by: str | None) -> Fit | None:
        candidate, members = self._candidate, self._candidate.dataset.members[by]
        if by not in self._current.groups:
            return candidate.hold_out(by)
        recipe, seen = self._current.recipes[self._current.groups[by].recipe], self._current.seen(by)
        try:
            digests = candidate.digests(by, recipe.identifying)
        except InputError as error:
            self._cannot_read(error)
            return candidate.hold_out(by)
        same_rows = recipe.digest == candidate.recipe.digest and np.array_equal(np.sort(digests), seen)
        same_rows = same_rows and self._current.groups[by].weighting == candidate.weighting(by)
        if same_rows and build_digest(recipe.builds, recipe.libraries) == candidate.build:
            self._unchanged.add(by)
            return None
        is_new = unseen(digests, seen)
        if (units := candidate.dataset.groups) is not None and candidate.dataset.times is None:
            is_new &= ~np.isin(units[members], units[members[~is_new]])  # --group: both have seen these rows' kin
        new = members[is_new]
        # The candidate gets half of the new rows at least, or it could not show that it has followed a drift.
        wanted = max(FEWEST_ROWS, min(len(new) / 2, HELD_SHARE * len(members)))
        if len(new) > wanted and (trial := candidate.hold_out(by, new, wanted / len(new))):
            self._direct.append(by)
            return trial
        return candidate.hold_out(by)

    def _current_predictions(self) -> dict[str | None, Prediction]:
        if not self._direct:
            return {}
        candidate, settings = self._candidate, self._candidate.experiment.settings
        held = [candidate.trials[by].fit.test for by in self._direct]
        predictor = Predictor(self._current, settings.backend, self._trusted, settings)
        pieces = iter([candidate.input_rows(np.concatenate(held))])
        try:
            [(_, predictions)] = predict_in_order(candidate.session, predictor, pieces)
        except InputError as error:  # a column of another type, or libraries that no longer load it
            self._cannot_read(error)
            return {}
        places = np.split(np.arange(len(predictions.known)), np.cumsum([len(rows) for rows in held])[:-1])
        return {
            by: self._in_todays_classes(predictor, predictions, place, rows)
            for by, place, rows in zip(self._direct, places, held, strict=True)
        }

    def _cannot_read(self, error: InputError) -> None:
        self._candidate.session.warn(f"The current model cannot read this table, so its record stands in. {error}")

    def _in_todays_classes(
        self, predictor: Predictor, predictions: Predictions, places: np.ndarray, rows: np.ndarray
    ) -> Prediction:
        classes, actual = self._candidate.dataset.schema.classes, self._candidate.dataset.y[rows]
        if not classes:
            return Prediction(predictions.values[places])
        today = np.array([classes.index(name) if name in classes else -1 for name in predictor.classes])
        codes = today[predictions.values[places]]
        codes = np.where(codes < 0, (actual + 1) % len(classes), codes)  # a class that is gone is simply wrong

        def in_todays_order(given: np.ndarray, absent: float) -> np.ndarray | None:
            ordered = np.full((len(rows), len(classes)), absent)
            ordered[:, today[today >= 0]] = given[:, today >= 0]
            return None if np.isnan(given).any() else ordered

        probabilities = in_todays_order(predictions.probabilities[places], 0.0)
        return Prediction(codes, probabilities, in_todays_order(predictions.confidence[places], -np.inf))

    def _decision(self, by: str | None, incumbent: Prediction | None) -> Decision:
        candidate, trial = self._candidate, self._candidate.trials.get(by)
        if by in self._unchanged:
            return {"status": "unchanged", "reason": "same rows, settings and code"}
        decision: Decision = {"status": "kept", "reason": "", "held_out": candidate.held_out(by)}
        if trial and trial.model.error:
            candidate.failures[by] = trial.model.error
            return decision
        if by not in self._current.groups:
            return decision | {"status": "added", "reason": "a new group"}
        excess, recorded = None, self._current.groups[by].held_out
        if trial and incumbent:
            excess = candidate.losses(trial, trial.model.prediction) - candidate.losses(trial, incumbent)
            excess = excess if np.isfinite(excess).all() else None
            decision["current_score"] = number(candidate.headline(trial, incumbent))
        if trial and np.isinf(candidate.headline(trial, trial.model.prediction)):
            return decision | {"reason": f"the candidate's {candidate.metric} is infinite on held-out rows"}
        # Leads can be compared only in one metric, and the headline may have changed since.
        lead = candidate.lead(by, recorded.get("metric")) or candidate.lead(by)
        verdict = judge(lead, recorded, excess, len(trial.fit.test) if trial else 0)
        self._lost_leads += verdict.lost_lead
        status: Status = "promoted" if verdict.promote else "kept"
        return decision | {"status": status, "reason": verdict.reason, "p_worse": verdict.p_worse}
