"""A model and today's table: all that is known of them before any fit, and the runner that will fit them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.usable_groups import skipped_groups, usable
from pipeline.execution import preflight
from pipeline.execution.experiment import ChainPlan
from pipeline.execution.fit import Params
from pipeline.execution.inspection import library_versions
from pipeline.execution.loading.opening import open_table
from pipeline.execution.loading.precedent import NO_PRECEDENT, Precedent
from pipeline.execution.metrics import metrics_for, packed, suited_to, with_headline
from pipeline.execution.runner import Assignment, Runner
from pipeline.execution.session import Session
from pipeline.execution.work import Work
from pipeline.models.chain import Chain, with_baseline
from pipeline.models.estimators import package_of
from pipeline.registry.hold_out import HoldOuts, final_fit
from pipeline.registry.recipes import identifying_columns, recipe_of
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import WAYS_TO_SPLIT, Train
from pipeline.store.model_version import KeptSearch, Version
from pipeline.store.recipe import Recipe

_FEW_GROUPS = 32  # whose table is sent to every worker, so that their fits can be spread


class Candidate:
    """Its experiment's first chain is the model, and its last the baseline. Workers start only with `start`."""

    def __init__(
        self, settings: Train, chain: Chain, session: Session, arguments: Arguments, champion: Version | None = None
    ) -> None:
        """Read the table. A `champion` will be asked to recognise its rows, and to predict some."""
        self.session = session
        self.arguments = arguments
        self.asked = settings  # before the table had its say
        precedent = _precedent(champion, settings, chain) if champion else NO_PRECEDENT
        self.experiment, self.table = open_table(settings, with_baseline([chain]), arguments, session, precedent)
        experiment = self.experiment
        assert isinstance(experiment.settings, Train)
        self.settings = experiment.settings
        self.chain = experiment.chains[0]
        self.schema = experiment.dataset.schema
        theirs = [recipe.identifying for recipe in champion.recipes.values()] if champion else []
        self.inventory = self.table.inventory([identifying_columns(experiment), *theirs], keeps_given=bool(champion))
        self.rows = sum(self.table.sizes.values())
        headline = _headline_beside(champion, self.schema.quantiles) if champion else None
        self.metrics = metrics_for(
            self.settings, experiment.dataset, arguments.metrics, session, self.inventory.targets, headline
        )
        self.groups, self.skipped = usable(self.inventory.obstacles, self.table.sizes)
        if self.skipped:
            session.warn(skipped_groups(self.skipped))
        self.largest = max(self.groups, key=self.table.sizes.__getitem__)
        self.recipe = recipe_of(experiment, self.inventory.ranges, self.inventory.columns, self.rows)
        self._runner: Runner | None = None
        self._has_engines = False
        self.experiment = with_headline(self.metrics, experiment, session)
        if self.metrics.presumes_ranks and any(stage.source != "builtin" for stage in self.chain.stages):
            self.metrics = suited_to(self.metrics, self.start(engines=False).planner.plans.values())
        self.fingerprint = self.inventory.fingerprint(self.recipe.digest, self.metrics.headline)

    def start(self, *, engines: bool = True) -> Runner:
        """Have the workers inspect the model and select its `engines`, unless they have."""
        if not self._runner:
            session, table, dataset = self.session, self.table, self.experiment.dataset
            is_few = len(self.groups) <= _FEW_GROUPS
            experiment = self.experiment.on(table.whole if table.whole and is_few else table.take([self.largest]))
            session.observer.columns(self.rows, dataset.schema.task, dataset.roles)
            self._runner = Runner(session, experiment, table, final_fit(experiment, self.largest), 2)
            preflight.mind_idle_settings(session, experiment, self._runner.planner.plans.values())
        if engines and not self._has_engines:
            self._runner.planner.complete()
            self._has_engines = True
        return self._runner

    @property
    def columns(self) -> dict[str, str]:
        """The table's, with what became of each."""
        return dict.fromkeys(self.recipe.identifying, "as it is") | self.experiment.dataset.roles

    @property
    def plan(self) -> ChainPlan:
        """Use after `start`."""
        assert self._runner
        return self._runner.planner.plans[0]

    def run(
        self,
        work: Work,
        item: Callable[[str | None], Any],
        groups: Sequence[str | None],
        label: str,
        fits_each: int = 1,
    ) -> Iterator[tuple[str | None, Any]]:
        """Each group with its record, or with `Lost`."""
        self.start()
        return self._run(work, range(len(self.experiment.chains)), item, groups, label, fits_each)

    def look(
        self, work: Work, item: Callable[[str | None], Any], groups: Sequence[str | None], label: str
    ) -> Iterator[tuple[str | None, Any]]:
        """The same for work that fits nothing, and so needs neither the model's engines nor its devices."""
        return self._run(work, [len(self.experiment.chains) - 1], item, groups, label, 1) if groups else iter(())

    def hold_outs(self, earlier: KeptSearch | None = None) -> HoldOuts:
        """How it is tried. The rows that an `earlier` search saw never judge its choice."""
        metrics = packed(self.metrics.without_columns(), self.session)
        return HoldOuts(metrics, self.recipe.identifying, earlier.rows if earlier else np.empty(0, np.uint64))

    def libraries(self) -> dict[str, str]:
        """Those that fit it. For a built-in in our own environment, no worker needs to say."""
        stages = self.chain.stages
        if all(stage.source == "builtin" for stage in stages) and self.session.shares_environment:
            keras = {"keras", self.settings.backend}
            needs = [keras if stage.uses_keras else {package_of(stage.name)} for stage in stages]
            return library_versions(set().union(*needs))
        self.start(engines=False)
        pairs = zip(stages, self.plan.stages, strict=False)
        has_files = any(stage.source != "builtin" and planned.kind == "estimator" for stage, planned in pairs)
        return self.plan.libraries | (library_versions({"scipy", "skops"}) if has_files else {})

    def has_libraries(self, recorded: Mapping[str, str]) -> bool:
        """Our own version is no part of a stored model."""
        ours = self.libraries()
        return all(recorded[name] == ours[name] for name in ours.keys() & recorded.keys() - {"manyfit"})

    def looks_like(self, recipe: Recipe) -> bool:
        """For a built-in, that makes it the same model."""
        return recipe.digest == self.recipe.digest and self.has_libraries(recipe.libraries)

    def builds(self) -> list[str]:
        self.start(engines=False)
        return [stage.build for stage in self.plan.stages] if self.chain.has_users_code else []

    def fitted_recipe(self, members: Sequence[Params], lineage: str) -> Recipe:
        lineage = lineage if self.chain.has_users_code else ""
        return replace(
            self.recipe, libraries=self.libraries(), builds=self.builds(), members=list(members), lineage=lineage
        )

    def _run(
        self,
        work: Work,
        chains: Sequence[int],
        item: Callable[[str | None], Any],
        groups: Sequence[str | None],
        label: str,
        fits_each: int,
    ) -> Iterator[tuple[str | None, Any]]:
        ordered = sorted(groups, key=self.table.home)
        assignment = Assignment(work, chains, lambda: map(item, ordered), len(ordered), label, fits_each)
        for records in self.start(engines=False).run([assignment]):
            yield from ((own.by, record) for own, record in records)


def _headline_beside(champion: Version, quantiles: tuple[float, ...]) -> str:
    """A model that lacks tonight's quantiles can be compared only by its prediction."""
    if not quantiles:
        return champion.manifest["metric"]
    return "pinball" if all(each.schema.quantiles == quantiles for each in champion.recipes.values()) else "mae"


def _precedent(champion: Version, settings: Train, chain: Chain) -> Precedent:
    """A way of splitting that the user gave is among the settings, unless it has been reset."""
    was_stated = any(champion.manifest["settings"].get(name) for name in WAYS_TO_SPLIT)
    columns = [*champion.columns, *(stage.name for stage in chain.stages if stage.source == "column")]
    return Precedent(
        champion.conventions, None if was_stated else champion.split_by, None if settings.takes_any_columns else columns
    )
