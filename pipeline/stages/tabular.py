"""`tabular`: a built-in network that conditions its own rows, and is kept as arrays on whichever engine it trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pipeline.models.chain import Stage
from pipeline.stages.base import FitContext, FitData
from pipeline.stages.dense import DenseKind
from pipeline.stages.neural import network_input
from pipeline.training.dense.conditioning import Conditioning, clock_among
from pipeline.training.dense.engine import TrainedDense
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.spec import Replica


@dataclass(frozen=True, kw_only=True)
class _Conditioned(Replica):
    conditioning: Conditioning


class TabularKind(DenseKind):
    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin("tabular")

    def replica(self, context: FitContext, data: FitData) -> Replica:
        replica, times = super().replica(context, data), context.dataset.times
        clock = clock_among(network_input(data.x), None if times is None else times[data.rows])
        own = Conditioning.learn(replica.train, clock)
        held = replica.validation and own.applied_to(replica.validation)
        return _Conditioned(replica.seed, own.applied_to(replica.train), held, conditioning=own)

    def dense_network(self, context: FitContext, network: Any, replica: Replica) -> DenseNetwork:
        assert isinstance(replica, _Conditioned)
        dense = super().dense_network(context, network, replica)
        if not isinstance(network, TrainedDense):
            dense = replace(dense, weights=context.builder(replica.train.x.shape[1:])().from_keras(dense.weights))
        return replica.conditioning.around(dense)


KIND = TabularKind()
