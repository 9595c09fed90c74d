"""What the driver tells the workers. Nothing here needs a machine-learning library to unpickle."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pipeline.base.messages import Caution
from pipeline.cluster.jobs import WorkerLost
from pipeline.data.dataset import Dataset
from pipeline.data.input import Input
from pipeline.data.preprocessing import Statistics
from pipeline.data.shard import Shard
from pipeline.execution.fit import Fit, Params
from pipeline.models.blends import CHOSEN_TRIALS, LEARNERS
from pipeline.models.chain import Chain
from pipeline.models.spaces import Extent, Space, space_of
from pipeline.results import FitResult
from pipeline.scoring.metric_set import PackedMetrics
from pipeline.spec.settings import FOLDS, Fitting
from pipeline.stages.base import FitContext, StagePlan
from pipeline.training.spec import Choice


@dataclass(frozen=True, eq=False)
class ChainPlan:
    """One chain, ready to fit. With an `error` it could not even be inspected, and all its fits fail."""

    chain: int  # its place in the experiment
    stages: tuple[StagePlan, ...] = ()
    libraries: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)  # for the record, as JSON
    warnings: tuple[Caution, ...] = ()
    unscaled: tuple[int, ...] = ()  # encoded columns that the first stage preprocesses by itself
    error: str = ""
    params: Params = field(default_factory=dict)  # of a tuned chain: the trial that was inspected
    trials: int = 0  # in each of its searches. A chain without any is not tuned
    digest: str = ""  # if its fits are saved: of all that they have in common
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # no other plan has it, in any run

    @property
    def choices(self) -> list[Choice]:
        return [stage.choice for stage in self.stages if stage.choice]

    @property
    def width(self) -> int:
        """The most fits that are worth training at once."""
        return max((choice.width for choice in self.choices), default=1)

    @property
    def has_epochs(self) -> bool:
        return any(stage.uses_epochs and stage.trains for stage in self.stages)

    @property
    def can_stop_early(self) -> bool:
        return any(stage.uses_epochs or stage.stops_early for stage in self.stages)

    @property
    def engine(self) -> str | None:
        return "+".join(dict.fromkeys(choice.engine for choice in self.choices)) or None

    def with_stage(self, index: int, **changes: Any) -> Self:
        stages = list(self.stages)
        stages[index] = replace(stages[index], **changes)
        return replace(self, stages=tuple(stages))


Plans = Mapping[int, ChainPlan]  # by chain


@dataclass(frozen=True, eq=False)
class Experiment:
    """All that a run's fits have in common, with the rows that are at hand. It goes to each worker once."""

    shard: Shard
    chains: tuple[Chain, ...]
    settings: Fitting
    lost: Mapping[int, WorkerLost] = field(default_factory=dict)  # chains that ended a worker as the table was read
    is_in_row_order: bool = False  # the caller's splitter never tests on the past, though no column holds the time
    metrics: PackedMetrics | None = None  # for a blend, and for a baseline that may not be the mean
    group_columns: int = 0  # for pooled models: so many at the end of a frame that is passed as it is mark the group

    @property
    def dataset(self) -> Dataset:
        return self.shard.dataset

    @property
    def inputs(self) -> tuple[Input, ...]:
        """By chain."""
        return self.shard.inputs

    @property
    def is_in_time_order(self) -> bool:
        return self.is_in_row_order or self.dataset.times is not None

    def on(self, shard: Shard | None) -> Self:
        """With other rows, if there are any."""
        return replace(self, shard=shard) if shard else self

    def context(self, plan: ChainPlan, index: int, params: Mapping[str, Any] = {}) -> FitContext:
        """Stage `index` of a chain, with a fit's own parameters."""
        stages = self.chains[plan.chain].stages
        planned = plan.stages[index] if index < len(plan.stages) else StagePlan("PREP")
        context = FitContext(
            stages[index],
            index,
            index == len(stages) - 1,
            self.inputs[plan.chain].schema,
            self.dataset,
            self.settings,
            planned,
            f"{plan.token} {index}",
            self.metrics,
            self.group_columns,
        )
        return context.with_params(params or plan.params)

    def statistics(self, plan: ChainPlan, rows: np.ndarray) -> Statistics | None:
        """The preprocessing that these training rows give."""
        return self.inputs[plan.chain].learn(
            rows, scale=self.settings.scale, unscaled=plan.unscaled, dataset=self.dataset
        )

    def training_input(self, chain: int, statistics: Statistics | None, rows: np.ndarray) -> Any:
        return self.inputs[chain].prepared_for_training(statistics, rows, self.dataset)

    def space(self, plan: ChainPlan, training_rows: Sequence[np.ndarray] = ()) -> Space:
        """What a search tries, for fits on these rows of each group. Without them, `auto`'s ranges are arbitrary."""
        extent = Extent.of(self.dataset, self.settings, training_rows) if training_rows else Extent()
        return space_of(self.chains[plan.chain], self.settings, extent, has_epochs=plan.has_epochs)

    def members(self, chain: int) -> int:
        """In one of its ensembles."""
        return self.settings.ensemble if self.chains[chain].learns else 1

    def single_fits(self, chain: int) -> int:
        """The most that one of its fits takes."""
        folds = self.settings.inner_folds if self.settings.interval else 0
        own = self.chains[chain]
        learners = len(LEARNERS) if own.is_blend else 1
        candidates = learners * self.members(chain) + CHOSEN_TRIALS * (own.is_blend and bool(self.settings.tune))
        return candidates * (FOLDS if own.is_bagged else 1) * (1 + folds)

    def result(self, fit: Fit, error: str = "", key: str = "") -> FitResult:
        """One without a prediction, as yet."""
        name = self.chains[fit.chain].name
        return FitResult(name, fit.split, fit.by, key, len(fit.train), fit.test, error=error)
