"""The current version as a rival: whether its models still load, and what they predict."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from pipeline.cluster.batches import run_each
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.errors import InputError
from pipeline.flows.train.candidate import Candidate
from pipeline.hashing import digest
from pipeline.installed import installed_version
from pipeline.models.chain import Stage
from pipeline.results import Prediction
from pipeline.serving.pieces import predict_in_order
from pipeline.serving.predictor import Predictor
from pipeline.store.model_version import Version
from pipeline.store.recipe import Recipe


class Incumbent:
    def __init__(self, candidate: Candidate, version: Version, *, trust_code: bool) -> None:
        self._candidate, self.version, self._trust_code = candidate, version, trust_code

    @cached_property
    def obstacles(self) -> dict[str, str]:
        """Why the models of some recipes no longer load. One group is tried for all of the same code and libraries."""
        doubted = {key: _kin(recipe) for key, recipe in self.version.recipes.items() if _may_not_load(recipe)}
        groups = self.version.groups.contents() if doubted else ()
        examples = {doubted[key]: by for by, key, _ in groups if key in doubted}
        examples = {kin: by for kin, by in examples.items() if self._may_run(by)}
        if not examples:
            return {}
        session = self._candidate.session
        shared = session.workers.share(self._predictor(list(examples.values())))
        steps = [Step("load", "PREP", "CPU", Predictor.obstacle, (shared, by)) for by in examples.values()]
        found = {list(examples)[place]: answer for place, answer in run_each(session.workers, steps, session.notify)}
        found |= {kin: "Loading it ends the process." for kin, each in found.items() if isinstance(each, WorkerLost)}
        return {key: found[kin] for key, kin in doubted.items() if found.get(kin)}

    def require_trust(self, groups: Sequence[str | None]) -> None:
        if not all(map(self._may_run, groups)):
            raise InputError(
                f"Judging version {self.version.number} runs the code that it keeps, which differs from your model's. "
                "If you trust this store, add --trust-code."
            )

    def predictions(self, held: Mapping[str | None, np.ndarray]) -> dict[str | None, Prediction]:
        """For these rows of each group, in today's classes."""
        if not held:
            return {}
        candidate, predictor = self._candidate, self._predictor(list(held))
        pieces = iter([candidate.rows.as_given(np.concatenate(list(held.values())))])
        try:
            [(_, found)] = predict_in_order(candidate.session, predictor, pieces)
        except InputError as error:  # a column of another type
            self.cannot_read(error)
            return {}
        predictions, start = {}, 0
        for by, rows in held.items():
            own, start = slice(start, start + len(rows)), start + len(rows)
            extras = (
                None if np.isnan(each[own]).any() else each[own] for each in (found.probabilities, found.confidence)
            )
            predictions[by] = self.in_todays_classes(
                Prediction(found.values[own], *extras), list(predictor.classes), rows
            )
        return predictions

    def cannot_read(self, error: InputError) -> None:
        self._candidate.session.warn(f"The current model cannot read this table, so its record stands in. {error}")

    def in_todays_classes(self, prediction: Prediction, known: Sequence[str], rows: np.ndarray) -> Prediction:
        """`known` are the classes that the prediction is in."""
        classes, actual = self._candidate.dataset.schema.classes, self._candidate.dataset.y[rows]
        if not classes:
            return Prediction(prediction.values)
        today = np.array([classes.index(name) if name in classes else -1 for name in known])
        codes = today[prediction.values]
        codes = np.where(codes < 0, (actual + 1) % len(classes), codes)  # a class that is gone is simply wrong

        def in_todays_order(given: np.ndarray | None, absent: float) -> np.ndarray | None:
            if given is None:
                return None
            ordered = np.full((len(rows), len(classes)), absent)
            ordered[:, today[today >= 0]] = given[:, today >= 0]
            return ordered

        probabilities = in_todays_order(prediction.probabilities, 0.0)
        return Prediction(codes, probabilities, in_todays_order(prediction.confidence, -np.inf))

    def _predictor(self, groups: Sequence[str | None]) -> Predictor:
        settings, version = self._candidate.experiment.settings, self.version
        trusted = self._trust_code or any(version.groups[by].needs_code for by in groups)  # each `_may_run`
        return Predictor(version.with_groups(version.groups.take(groups)), settings.backend, trusted, settings)

    def _may_run(self, by: str | None) -> bool:
        if self._trust_code or not self.version.groups[by].needs_code:
            return True
        stored = _code_of(self.version.recipe(by).stages)
        return bool(stored) and stored <= _code_of(self._candidate.chain.stages)


def _code_of(stages: Sequence[Stage]) -> set[str]:
    return {stage.code.digest for stage in stages if stage.code}


def _may_not_load(recipe: Recipe) -> bool:
    is_upgraded = any(installed_version(name) != then for name, then in recipe.libraries.items() if name != "manyfit")
    return is_upgraded or any(stage.source not in ("builtin", "column") for stage in recipe.stages)


def _kin(recipe: Recipe) -> str:
    return digest(recipe.digest, recipe.libraries)
