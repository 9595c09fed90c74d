"""The `native` engine for a built-in network, which needs no Keras."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.results import Curve
from pipeline.training.dense.builtin import AnyBlueprint
from pipeline.training.dense.model import Architecture, DenseModel
from pipeline.training.dense.tabular import TabularBlueprint
from pipeline.training.dense.trainer import Trainer, is_faster_than_xla
from pipeline.training.engine import Declined, Engine, side_by_side
from pipeline.training.spec import Choice, Network, Replica

_FITS_FOR_A_THREAD = 10


class TrainedDense(NamedTuple):
    architecture: Architecture
    weights: list[np.ndarray]
    curve: Curve


@dataclass(frozen=True, eq=False)
class BlueprintEngine(Engine):
    """Tests hold a blueprint equal to its Keras model, so no run checks that."""

    network: Network
    blueprint: Callable[[], AnyBlueprint]
    backend: str  # whose arithmetic it follows
    is_on_cpu: bool
    threads: int = 1  # that each train a fit. The core does not hold the GIL
    name = "native"

    @property
    def is_default(self) -> bool:
        return self.is_on_cpu

    def check(self, sample: Replica, *, is_named: bool) -> Choice | Declined:
        blueprint, size = self.blueprint(), self.network.schedule.batch_size
        wins = isinstance(blueprint, TabularBlueprint) or is_faster_than_xla(self._model(blueprint), size)
        width = _FITS_FOR_A_THREAD * self.threads if self.threads > 1 else 1
        return Choice("native", width=width, quick_seeds=True) if self.is_on_cpu and (is_named or wins) else Declined()

    def fit_many(self, choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
        return side_by_side(partial(self._fit, self.blueprint()), replicas, self.threads)

    def _fit(self, blueprint: AnyBlueprint, replica: Replica, after_epoch: Callable[..., None]) -> TrainedDense:
        model, schedule = self._model(blueprint), self.network.schedule
        start = blueprint.draw_start(np.random.RandomState(replica.seed))  # as its Keras form draws under that seed
        trainer = Trainer(model, start.weights, replica, self.network.goal, schedule.batch_size, blueprint.steps)
        for state, seed in zip(trainer.state.seeds, start.dropout_seeds, strict=True):
            state[0] = seed
        return TrainedDense(model.architecture, *trainer.fit(schedule, after_epoch))

    def _model(self, blueprint: AnyBlueprint) -> DenseModel:
        return blueprint.dense_model(self.backend, encodes=self.network.encodes)
