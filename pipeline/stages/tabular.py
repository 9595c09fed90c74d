"""`tabular`: a built-in network that squashes its own input, and is kept as arrays on whichever engine it trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.models.chain import Stage
from pipeline.stages.base import FitContext, FitData, FittedStage
from pipeline.stages.dense import DenseKind, TrainedStage
from pipeline.training.dense.engine import TrainedDense
from pipeline.training.dense.forward import DenseNetwork, squashed
from pipeline.training.dense.tabular import scaling_of
from pipeline.training.spec import Replica


@dataclass(frozen=True)
class _Squashed(Replica):
    scaling: tuple[np.ndarray, ...] = ()


class TabularKind(DenseKind):
    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin("tabular")

    def replica(self, context: FitContext, data: FitData) -> Replica:
        replica = super().replica(context, data)
        scaling = scaling_of(replica.train.x)
        train, held = (
            rows and replace(rows, x=squashed(rows.x, *scaling).astype(np.float32))
            for rows in (replica.train, replica.validation)
        )
        assert train
        return _Squashed(replica.seed, train, held, scaling=scaling)

    def fitted(self, context: FitContext, network: Any, replica: Replica) -> FittedStage:
        assert isinstance(replica, _Squashed)
        blueprint, is_native = context.builder(replica.train.x.shape[1:])(), isinstance(network, TrainedDense)
        weights = network.weights if is_native else blueprint.from_keras(network.weights)
        form = "logits" if context.schema.classes else "values"
        dense = DenseNetwork(blueprint.architecture.after_squashing(len(weights)), [*weights, *replica.scaling], form)
        stage = TrainedStage(context, dense, network.curve, replica)
        if not is_native:
            trained = super().fitted(context, network, replica)
            stage.engine, stage.library, stage.on_gpu = trained.engine, trained.library, trained.on_gpu
        return stage


KIND = TabularKind()
