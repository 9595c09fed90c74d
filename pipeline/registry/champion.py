"""The current version as the champion: whether its models may run, and what they predict. Workers hold it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.installed import installed_version
from pipeline.cluster.batches import run_each
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.data.dataset import Dataset, Schema
from pipeline.data.row_keys import Values
from pipeline.data.shard import Shard
from pipeline.errors import InputError
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Params
from pipeline.execution.session import Session
from pipeline.models.chain import Chain
from pipeline.registry.changes import Change
from pipeline.results import Prediction
from pipeline.serving.predictor import Predictor
from pipeline.spec.settings import Retrain
from pipeline.store.group_records import GroupModel, Groups, HeldGroups, decode_history
from pipeline.store.model_version import Version
from pipeline.store.recipe import Recipe


class Contest(NamedTuple):
    """A group, with its champion's records if it has one."""

    by: str | None
    members: Sequence[Params]
    champion: GroupModel | None = None
    model: bytes = b""
    history: bytes = b""
    is_memorised: bool = False  # its champion has trained on what look like new rows

    @classmethod
    def of(
        cls, current: Version, by: str | None, members: Sequence[Params] = (), memorised: Collection[str | None] = ()
    ) -> Self:
        if by not in (groups := current.groups):
            return cls(by, members)
        return cls(
            by, members, groups[by], groups.record(by, "models"), groups.record(by, "histories"), by in memorised
        )


class Champion:
    """It is given the models of a few groups at a time. Their code may run if it is also the candidate's."""

    def __init__(self, version: Version, candidate: Chain, settings: Retrain, schema: Schema) -> None:
        """`schema` is that of tonight's table."""
        self.recipes, self.profile, self._number = version.recipes, version.newest_recipe.profile, version.number
        self._trusted = {key for key, each in self.recipes.items() if settings.trust_code or _is_own(each, candidate)}
        reading = settings.model_copy(update=_new_spelling(schema, version.newest_recipe.schema))
        self._predictor = Predictor(version, settings.backend, True, reading).without_models()

    def may_run(self, group: GroupModel) -> bool:
        return not group.needs_code or group.recipe in self._trusted

    def require_trust(self, groups: Iterable[GroupModel]) -> None:
        if not all(map(self.may_run, groups)):
            raise InputError(
                f"Judging version {self._number} runs the code that it keeps, which differs from your model's. "
                "If you trust this store, add --trust-code."
            )

    def obstacle(self, by: str | None, models: Groups) -> str:
        self.require_trust(models.values())
        return self._predictor.obstacle(by, models)

    def change(self, experiment: Experiment, values: Values, contest: Contest) -> Change:
        assert contest.champion
        recipe, history = self.recipes[contest.champion.recipe], decode_history(contest.history)
        change = Change.of(contest.champion, recipe, history, experiment.dataset, experiment.shard.identity, values)
        return change.without_new_rows() if contest.is_memorised else change

    def predictions(
        self, shard: Shard, held: Mapping[str | None, np.ndarray], contests: Iterable[Contest]
    ) -> Mapping[str | None, Prediction | Exception]:
        """For these rows of each group, in today's classes, or the error with which its model refuses them."""
        if not held:
            return {}
        models = HeldGroups({each.by: (each.champion, each.model) for each in contests if each.champion})
        self.require_trust(models[by] for by in held)
        return self._attempts(shard, held, models)

    def _attempts(
        self, shard: Shard, held: Mapping[str | None, np.ndarray], models: Groups
    ) -> Mapping[str | None, Prediction | Exception]:
        try:
            return self._predictions(shard, held, models)
        except Exception as error:  # a model of the user's may raise anything
            if len(held) == 1:
                return dict.fromkeys(held, error)
        return {by: self._attempts(shard, {by: rows}, models)[by] for by, rows in held.items()}

    def _predictions(
        self, shard: Shard, held: Mapping[str | None, np.ndarray], models: Groups
    ) -> dict[str | None, Prediction]:
        given = shard.identity.as_given(np.concatenate(list(held.values())))
        found = self._predictor.predict(given, 0, False, models).prediction
        predictions, start = {}, 0
        for by, rows in held.items():
            outputs = found.take(slice(start, start + len(rows))).outputs
            start += len(rows)
            if self._predictor.schema.quantiles != shard.dataset.schema.quantiles:
                outputs.pop("quantiles", None)
            known = {name: each for name, each in outputs.items() if name == "values" or not np.isnan(each).any()}
            predictions[by] = in_todays_classes(shard.dataset, Prediction(**known), list(self._predictor.classes), rows)
        return predictions


def obstacles_in(version: Version, champion: Champion, session: Session) -> dict[str, str]:
    """Why the models of some recipes no longer load. One group is tried for all of the same code and libraries."""
    doubted = {key: digest(each.digest, each.libraries) for key, each in version.recipes.items() if _may_not_load(each)}
    groups = version.groups.contents() if doubted else ()
    examples = {doubted[key]: by for by, key, _ in groups if key in doubted}
    examples = {alike: by for alike, by in examples.items() if champion.may_run(version.groups[by])}
    if not examples:
        return {}
    shared = session.executor.share(champion)
    arguments = ((shared, by, version.groups.take([by])) for by in examples.values())
    steps = [Step("load", "PREP", "CPU", Champion.obstacle, own) for own in arguments]
    found = {list(examples)[place]: answer for place, answer in run_each(session.executor, steps, session.notify)}
    found |= {alike: "Loading it ends the process." for alike, each in found.items() if isinstance(each, WorkerLost)}
    return {key: found[alike] for key, alike in doubted.items() if found.get(alike)}


def in_todays_classes(dataset: Dataset, prediction: Prediction, known: Sequence[str], rows: np.ndarray) -> Prediction:
    """`known` are the classes that the prediction is in."""
    if not (classes := dataset.schema.classes):
        return prediction
    codes = np.array([classes.index(name) if name in classes else -1 for name in known])
    found = replace(prediction, decisions=prediction.confidence).among(codes, len(classes))
    wrong = (dataset.y[rows] + 1) % len(classes)  # as a class that is gone always is
    return replace(found, values=np.where(found.values < 0, wrong, found.values))


def _new_spelling(tonight: Schema, trained: Schema) -> dict[str, str]:
    """The reading settings for a table whose decimal mark or form of dates is not training's."""
    found = {}
    for setting, kind in {"decimal": "number", "date_format": "date"}.items():
        ours, theirs = (
            {getattr(each, setting) for each in own.features if each.kind == kind} for own in (tonight, trained)
        )
        if len(ours) == 1 and ours != theirs:
            found[setting] = ours.pop() or "ISO8601"
    return found


def _may_not_load(recipe: Recipe) -> bool:
    is_upgraded = any(installed_version(name) != then for name, then in recipe.libraries.items() if name != "manyfit")
    return is_upgraded or any(stage.source not in ("builtin", "column") for stage in recipe.stages)


def _is_own(recipe: Recipe, candidate: Chain) -> bool:
    stored = [stage.code for stage in recipe.stages if stage.code]
    ours = [stage.code for stage in candidate.stages if stage.code]
    return bool(stored) and all(any(own.vouches_for(code) for own in ours) for code in stored)
