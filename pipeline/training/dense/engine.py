"""The `native` engine for a built-in network, which needs no Keras."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.results import Curve
from pipeline.training.dense.builtin import Blueprint
from pipeline.training.dense.model import Architecture, DenseModel
from pipeline.training.dense.trainer import Trainer, is_faster_than_xla
from pipeline.training.engine import Declined, Engine, one_by_one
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
    blueprint: Callable[[], Blueprint]
    backend: str  # whose arithmetic it follows
    is_on_cpu: bool
    threads: int = 1  # that each train a fit. The core does not hold the GIL
    name = "native"

    @property
    def is_default(self) -> bool:
        return self.is_on_cpu

    def check(self, sample: Replica, *, is_named: bool) -> Choice | Declined:
        wins = is_faster_than_xla(self._model(self.blueprint()), self.network.schedule.batch_size)
        width = _FITS_FOR_A_THREAD * self.threads if self.threads > 1 else 1
        return Choice("native", width=width, quick_seeds=True) if self.is_on_cpu and (is_named or wins) else Declined()

    def fit_many(self, choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
        fit, is_over = partial(self._fit, self.blueprint()), threading.Event()
        if self.threads == 1 or len(replicas) == 1:
            return one_by_one(partial(fit, is_over), replicas)
        with ThreadPoolExecutor(self.threads) as threads:
            try:
                return [each for [each] in threads.map(partial(one_by_one, partial(fit, is_over)), zip(replicas))]
            finally:
                is_over.set()  # after Ctrl-C, nobody waits for their last epochs

    def _fit(self, blueprint: Blueprint, is_over: threading.Event, replica: Replica) -> TrainedDense:
        def after_epoch(loss: float) -> None:
            if is_over.is_set():
                raise CancelledError

        model, schedule = self._model(blueprint), self.network.schedule
        start = blueprint.draw_start(np.random.RandomState(replica.seed))  # as its Keras form draws under that seed
        trainer = Trainer(model, start.weights, replica, self.network.goal, schedule.batch_size)
        for state, seed in zip(trainer.state.seeds, start.dropout_seeds, strict=True):
            state[0] = seed
        return TrainedDense(model.architecture, *trainer.fit(schedule, after_epoch))

    def _model(self, blueprint: Blueprint) -> DenseModel:
        return blueprint.dense_model(self.backend, encodes=self.network.encodes)
