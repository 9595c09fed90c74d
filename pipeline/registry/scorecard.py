"""How a candidate's groups have fared: their held-out rows, and their failures."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.execution.work import Lost
from pipeline.registry.candidate import Candidate
from pipeline.registry.held_rows import HeldOutRows, pooled
from pipeline.registry.tuning import Tuning
from pipeline.scoring.model_summary import mean_shares, model_summary
from pipeline.scoring.statistics import number
from pipeline.spec.summaries import Figures, ModelSummary

Models = dict[str, ModelSummary]


class Scorecard:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self.held: dict[str | None, HeldOutRows] = {}
        self.failures: dict[str | None, str] = {}  # of groups that get no new model
        self.attempted: set[str | None] = set()
        self.blends: list[Mapping[str, float]] = []  # of the models that are stored

    def entered(self, records: Iterable[tuple[str | None, Any]]) -> Iterator[tuple[str | None, Any]]:
        """The records of the groups that were not lost. Each has its `held` rows, if it was tried on any."""
        for by, record in records:
            if isinstance(record, Lost):
                self.failures[by] = record.error
                self.attempted.add(by)
                continue
            if record.held:
                self.held[by] = record.held
                self.attempted.add(by)
            yield by, record

    def models(self, groups: Collection[str | None], tuning: Tuning | None = None) -> Models:
        """The summary's `models`: the held-out scores, pooled over `groups`, and a count of all groups' fits."""
        candidate, name = self._candidate, self._candidate.chain.name
        models = self._pooled([self.held[by] for by in sorted(self.held.keys() & groups, key=lambda by: by or "")])
        failures = {by: f"the held-out fit failed: {held.error}" for by, held in self.held.items() if held.error}
        errors = Counter((failures | self.failures).values())
        engine = candidate.plan.engine if self.attempted else None
        engines = Counter({engine: len(self.attempted)} if engine else {})
        models[name] = model_summary(models[name]["metrics"] if models else {}, len(self.attempted), errors, engines)
        if self.attempted:
            models[name]["parameters"] = candidate.plan.parameters
        if shares := mean_shares(self.blends):
            models[name]["blend"] = shares
        if tuning and tuning.search:
            found = tuning.search.record
            models[name]["searches"] = [{"split": 0, "score": found["score"], "members": found["members"]}]
        return models

    def _pooled(self, held: list[HeldOutRows]) -> Models:
        if not held:
            return {}
        candidate, models = self._candidate, {}
        rows, predictions = pooled(held, candidate.experiment.dataset)
        metrics = candidate.metrics.on(rows, candidate.session.warn)
        for side, chain in enumerate(candidate.experiment.chains):
            prediction = predictions[side]
            scores = (
                metrics.score(np.arange(len(rows)), prediction) if prediction else dict.fromkeys(metrics.names, np.nan)
            )
            figures = {key: Figures(mean=number(each), std=None, low=None, high=None) for key, each in scores.items()}
            errors = Counter(filter(None, (each.errors[side] for each in held)))
            models[chain.name] = model_summary(figures, len(held), errors, Counter())
        return models
