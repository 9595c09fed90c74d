"""What every kind of stage that trains a network shares, whatever its library. This is no kind by itself."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.messages import Caution
from pipeline.base.seeds import derive_seed
from pipeline.data.target_transform import require_finite
from pipeline.errors import InputError, ShapeError
from pipeline.models.chain import Stage
from pipeline.models.lengths import own_settings
from pipeline.results import Curve, Prediction, SavedStage
from pipeline.stages.base import (
    FitContext,
    FitData,
    FittedStage,
    LoadContext,
    StageContext,
    StageKind,
    StagePlan,
    fit_alone,
    scaling_question,
)
from pipeline.stages.factory import function_of
from pipeline.stages.probes import CHANGED
from pipeline.stages.sample import Sample
from pipeline.training.dense.model import Architecture
from pipeline.training.engine import Engine, choose_engine, fit_many
from pipeline.training.forms import agree, probe_rows
from pipeline.training.spec import Choice, Footprint, Goal, Network, NetworkFacts, Replica, Rows
from pipeline.training.tracing import Needs


@dataclass(frozen=True, eq=False)
class Details:
    facts: NetworkFacts
    sample: np.ndarray | None  # a few input rows, for a network whose input comes from an earlier stage


class NeuralKind(StageKind):
    takes_weights = True

    @abstractmethod
    def engines(self, context: FitContext, network: Network) -> Iterable[Engine]: ...

    @abstractmethod
    def fitted(self, context: FitContext, network: Any, replica: Replica) -> FittedStage: ...

    def builder(self, context: StageContext, input_shape: tuple[int, ...]) -> Callable[[], Any]:
        return context.builder(input_shape)

    def replica(self, context: FitContext, data: FitData) -> Replica:
        """The fit as an engine takes it, with validation rows cut from the training rows if anything watches them."""
        facts = context.plan.details.facts
        weights = context.dataset.weights_of(data.rows) if facts.goal == "reconstruction" else data.weights
        rows = Rows(network_input(data.x), data.y, weights)
        seed = derive_seed(data.seed, context.index)
        held = _validation_rows(context, replace(data, weights=weights))
        return Replica(seed, rows) if held is None else Replica(seed, rows.take(~held), rows.take(held))

    def plan(
        self, context: FitContext, facts: NetworkFacts, cost: Footprint, x: np.ndarray, build: str = ""
    ) -> StagePlan:
        details = Details(facts, x[:64] if context.index else None)
        wants_gpu = context.settings.engine != "native"
        premises = {
            "what they are trained to output": facts.goal,
            "whether they need validation rows, which --validation-size gives to all": _validates(context, facts),
        }
        plan = StagePlan("TRAIN", wants_gpu, trains=facts.trainable, uses_epochs=True)
        return replace(plan, details=details, premises=premises, cost=cost, build=build)

    def select_engine(self, context: FitContext, data: FitData) -> Choice:
        if (sample := context.plan.details.sample) is not None:
            data = replace(data, x=sample[np.arange(len(data.rows)) % len(sample)])
        replica = self.replica(context, data)
        context = sized_for(context, replica)
        network = self.network(context, data.x.shape[1:])
        return choose_engine(self.engines(context, network), network.name, context.settings.engine, replica)

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        return fit_alone(self, context, data)

    def fit_many(self, context: FitContext, fits: Sequence[FitData]) -> list[FittedStage | Exception]:
        replicas: list[Replica | Exception] = []
        for data in fits:
            try:
                replicas.append(self.replica(context, data))
            except InputError as error:
                replicas.append(error)
        return [
            self.fitted(sized_for(context, replica), network, replica)
            if succeeded(network) and isinstance(replica, Replica)
            else network
            for network, replica in zip(self.train(context, replicas), replicas, strict=True)
        ]

    def train(self, context: FitContext, replicas: Sequence[Replica | Exception]) -> list[Any]:
        """Each replica's network, or its error. The engine is called once for all whose builds are given the same."""
        results: list[Any] = list(replicas)
        alike: dict[Any, dict[int, Replica]] = defaultdict(dict)
        for place, replica in enumerate(replicas):
            if isinstance(replica, Replica):
                sized = sized_for(context, replica)
                alike[replica.train.x.shape[1:], sized.training, *sized.steps.values()][place] = replica
        for own in alike.values():
            assert context.plan.choice
            first = next(iter(own.values()))
            sized = sized_for(context, first)
            engines = self.engines(sized, self.network(sized, first.train.x.shape[1:]))
            for place, network in zip(own, fit_many(engines, context.plan.choice, list(own.values())), strict=True):
                results[place] = network
        return results

    def network(self, context: FitContext, input_shape: tuple[int, ...], goal: Goal | None = None) -> Network:
        stage, cost = context.stage, context.plan.cost
        assert context.training
        if context.steps and isinstance(cost, Footprint):  # it was inspected with other steps
            cost = replace(cost, signature="")
        return Network(
            stage.name,
            self.builder(context, input_shape),
            input_shape,
            goal or context.plan.details.facts.goal,
            context.schema.n_outputs,
            encodes=not context.last,
            schedule=context.training,
            owner="" if stage.source == "builtin" else context.owner,
            inspected=cost if isinstance(cost, Footprint) else None,
            source=(function_of(stage), stage.params) if stage.source in ("file", "function") else None,
            has_quantiles=bool(context.schema.quantiles),
        )


class AppliedNetwork(FittedStage):
    """`network` has `apply(x)`, and the `form` of what that gives."""

    def __init__(self, context: StageContext, network: Any) -> None:
        self.context, self.network = context, network

    def transform(self, x: Any) -> np.ndarray:
        encoding = self.network.apply(network_input(x))
        return encoding.reshape(len(encoding), -1).astype(np.float64)

    def predict(self, x: Any) -> Prediction:
        output = self.network.apply(network_input(x))
        if not self.context.schema.classes:
            return Prediction(output)
        require_finite(output)
        if self.network.form == "scores":
            return Prediction(output.argmax(axis=1), decisions=output)
        return Prediction(output.argmax(axis=1), output / output.sum(axis=1, keepdims=True))

    def saved_as(
        self, network: Any, name: str, replica: Replica, dense: Architecture | None, *, repeatable: bool = True
    ) -> SavedStage:
        """A network that we trained. `name` is the same for all that differ only in their weights."""
        x = replica.train.x
        about = {
            "network": name,
            "form": network.form,
            "seed": replica.seed,
            "input_shape": list(x.shape[1:]),
            "input_type": x.dtype.name,
            "weights": len(network.weights),
        }
        about |= {"steps": self.context.steps} if self.context.steps else {}
        arrays = {f"weights/{place}": np.asarray(each) for place, each in enumerate(network.weights)}
        if repeatable:
            arrays["probe"] = np.asarray(network.apply(probe_rows(x.shape[1:], x.dtype.name)))
        if dense:
            return SavedStage(about | {"dense": dense.to_json()}, arrays, kind="dense")
        return SavedStage(about, arrays, kind="network")


def succeeded(outcome: Any) -> bool:
    return not isinstance(outcome, Exception)


def suit_scaling(context: FitContext, sample: Sample, needs_of: Callable[[np.ndarray, list[int]], Needs]) -> None:
    """Go on standardising a first stage's columns only where that is shown to be harmless, or was asked for."""
    if context.index or not (columns := sample.scaled_columns()):
        return
    needs = needs_of(sample.unscaled_rows(), columns)
    if not context.settings.given("scale"):
        if needs.unknown:
            raise scaling_question(
                f"The network's use of {sample.names(needs.unknown)} does not begin with trainable weights"
            )
        sample.stop_scaling(needs.unused)
    for layer, places in needs.raw.items():
        sample.stop_scaling(places, layer)


def check_scaled_target(context: FitContext, facts: NetworkFacts, is_bounded: Callable[[], bool]) -> None:
    if context.settings.scale_target and facts.goal == "regression" and facts.trainable and is_bounded():
        raise InputError(
            "--scale-target makes about half of the targets negative, which the network's output or its loss cannot "
            "take: it ends in a softplus, an exponential, a sigmoid or the like. Leave out --scale-target."
        )


def check_quantile_loss(context: FitContext, facts: NetworkFacts, is_stock: bool) -> None:
    """No loss of Keras's or PyTorch's own treats the two sides of an error differently."""
    needs_own = context.last and facts.trainable and context.schema.quantiles not in ((), (0.5,))
    if needs_own and is_stock and context.stage.source != "builtin":
        raise InputError(
            "Its loss would train every output towards the middle. For --quantiles, give it a pinball loss: a "
            "function with the parameter `quantiles` is given them."
        )


def require_code(stage: Stage) -> None:
    if not stage.has_code:
        raise InputError(
            "it needs your own code, whose source could not be copied for the store. "
            "Put that in a file, and give the model as file.py:function."
        )


def rebuilding(context: LoadContext, saved: SavedStage) -> dict[str, Any]:
    """What an export needs in order to call the user's function as the fit did."""
    shape = tuple(saved.about["input_shape"])
    return {"offered": context.offered(shape), "params": context.stage.params, "seed": saved.about["seed"]}


def check_probe(network: Any, saved: SavedStage) -> None:
    if (expected := saved.arrays.get("probe")) is not None:
        probe = probe_rows(tuple(saved.about["input_shape"]), saved.about["input_type"])
        if not agree(network.apply(probe), expected):
            raise ValueError(CHANGED)


def network_input(x: Any) -> np.ndarray:
    """An array of numbers, of any type: each model converts it to its own."""
    array = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    try:
        return array if array.dtype.kind in "iuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"A network takes numbers ({error}). Give X as a data frame, whose text is encoded.") from None


@contextmanager
def explaining_the_width(context: FitContext, sample: Sample) -> Iterator[None]:
    """Add to a complaint about the rows' shape what became of the table's columns."""
    try:
        yield
    except ShapeError as error:
        if context.index or not sample.input.is_encoded:
            raise
        raise InputError(f"{error} {sample.input.explain_width()}".strip()) from None


def input_scale_warnings(context: FitContext, sample: Sample) -> Iterator[Caution]:
    """For a caller's array, which a dense layer gets as it is. A loop's StandardScaler is easily left behind."""
    if context.index or sample.input.is_encoded or context.settings.given("scale"):
        return
    x = sample.x
    if isinstance(x, np.ndarray) and x.ndim == 2 and (size := np.abs(network_input(x)).mean(axis=0).max()) > 100:
        yield (
            Caution(
                "large-input",
                f"gets the array X as it is, with a column of values around {size:.4g}. Networks learn slowly that far "
                "from unit scale. Add --scale to standardise it, or --no-scale if you mean this.",
            )
        )


def target_scale_warnings(context: FitContext, sample: Sample, facts: NetworkFacts) -> Iterator[Caution]:
    if facts.goal != "regression" or not facts.trainable or context.stage.scales_target:
        return
    y = context.dataset.y[sample.rows]
    size = np.sqrt(np.mean((np.log1p(y) if context.settings.log_target else y) ** 2, axis=0))
    if not context.settings.scale_target and ((size > 10) | (size < 0.01)).any():
        yield (
            Caution(
                "large-target",
                f"sees the target as it is, with values around {size.max():.3g}. Networks learn "
                "slowly that far from unit scale; unless its output or loss needs these units, add --scale-target.",
            )
        )


def sized_for(context: FitContext, replica: Replica) -> FitContext:
    return context.for_rows(len(replica.train.x), validates=replica.validation is not None)


def chosen_length(context: FitContext, curve: Curve) -> dict[str, Any] | None:
    """See `FittedStage.length`."""
    is_own = context.stage.is_builtin("tabular") or own_settings(context.stage, context.settings)
    if not is_own or curve.validation_loss is None:
        return None
    return {"epochs": int(np.nanargmin(curve.validation_loss)) + 1, "patience": None, "validation_size": None}


def _validation_rows(context: FitContext, data: FitData) -> np.ndarray | None:
    if data.held is not None or _validates(context, context.plan.details.facts):
        return context.validation_rows(data)
    if "epochs" in own_settings(context.stage, context.settings):
        with suppress(InputError):  # rows of one time or one group cannot be cut
            return context.validation_rows(data)
    return None


def _validates(context: FitContext, facts: NetworkFacts) -> bool:
    return bool(context.settings.patience or context.settings.validation_size or facts.wants_validation)
