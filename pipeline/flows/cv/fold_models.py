"""The fitted models of a cross-validation, for a caller who asks for them."""

from collections import defaultdict
from dataclasses import replace

from pipeline.data.memory import own_room
from pipeline.errors import InputError
from pipeline.execution.runner import Assignment, Records, Runner
from pipeline.flows.cv.plan import Fold, Folds, Scored
from pipeline.registry.recipes import held_recipe
from pipeline.store.group_records import PackedModel
from pipeline.store.model_version import Version

_SHARE_OF_MEMORY = 0.5  # of what is free


class FoldModels:
    """They stay compressed, as in a store, until one is asked to predict."""

    def __init__(self, runner: Runner, folds: Folds) -> None:
        self._runner, self._folds = runner, folds
        self._room = _SHARE_OF_MEMORY * own_room().size
        self._models: dict[int, dict[int, dict[str | None, PackedModel]]] = defaultdict(lambda: defaultdict(dict))
        self._examples: dict[tuple[int, int], Fold] = {}  # by chain and split

    def make_room(self, assignment: Assignment) -> None:
        """Before a model's fits, by one more fit of its largest group. The runner must have no other work."""
        experiment = self._runner.experiment
        members = experiment.dataset.members
        largest = max(assignment.items(), key=lambda fold: len(members[fold.by]), default=None)
        if not largest:
            return
        [trial] = self._runner.fit([self._folds.fit(largest)], warns=False)
        if not trial.artifact:
            return  # its fits will say what is wrong
        size = assignment.size * len(PackedModel.of(trial.artifact).record)
        needs = f"The {assignment.size:,} models of {assignment.label} take up to {size / 1e6:,.1f} MB"
        if size > self._room:
            raise InputError(
                f"{needs}, and there is room for {self._room / 1e6:,.1f} MB. Use fewer splits, or leave out "
                "return_models."
            )
        self._room -= size
        self._runner.session.notify(f"{needs} of memory.")

    def enter(self, records: Records) -> None:
        for fold, record in records:
            if isinstance(record, Scored) and record.model:
                self._models[fold.chain][fold.split][fold.by] = record.model
                self._examples[fold.chain, fold.split] = fold

    def versions(self) -> dict[str, dict[int, Version]]:
        """By model and split. A split whose fits all failed has none."""
        experiment, found = self._runner.experiment, {}
        for chain in self._folds.kept:
            name, recipe, versions = experiment.chains[chain].name, held_recipe(experiment, chain), {}
            for split, models in sorted(self._models[chain].items()):
                members = list(self._examples[chain, split].members) or [{}] * experiment.members(chain)
                own = replace(recipe, members=members)
                versions[split] = Version.unsaved(own, models, name, experiment.settings.backend)
            found[name] = versions
        return found
