"""What the engines are asked to do. Imports no Keras, so the driver may hold these records."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from pipeline.base.messages import Caution
from pipeline.errors import RunError
from pipeline.results import Curve
from pipeline.spec.settings import EngineName
from pipeline.spec.training import TrainingSettings
from pipeline.training.order import RowOrders

Goal = Literal["regression", "classification", "reconstruction"]


@dataclass(frozen=True)
class Network:
    """A network to fit many times."""

    name: str
    build: Callable[[], Any]  # returns a compiled model, or (model, callbacks)
    input_shape: tuple[int, ...]
    goal: Goal
    n_outputs: int  # targets, classes, or quantiles of one target
    encodes: bool  # hands its encoding to a later stage, instead of predicting
    schedule: TrainingSettings
    # One model in one run. What another owner compiled is checked before it is used. Empty for a built-in.
    owner: str = ""
    inspected: "Footprint | None" = None  # by a worker of the CPU pool
    source: Any = None  # the user's function and its parameters, if they are all that `build` depends on
    has_quantiles: bool = False


@dataclass(frozen=True)
class Rows:
    x: np.ndarray  # (rows, *input_shape)
    y: np.ndarray  # regression: (rows, targets) floats; classification: (rows,) class codes; unused in reconstruction
    weights: np.ndarray | None = None  # (rows,)

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(self.x[chosen], self.y[chosen], None if self.weights is None else self.weights[chosen])


@dataclass(frozen=True)
class Start:
    """What a program needs of one build of a network, so that the worker that trains need not make it."""

    signature: str
    state: list[np.ndarray]
    orders: RowOrders


@dataclass(frozen=True)
class End:
    """A fit as the worker that trained it hands it back."""

    weights: list[np.ndarray]
    curve: Curve
    signature: str
    form: str
    library: str
    on_gpu: bool


@dataclass(frozen=True)
class Replica:
    """One fit of a network. The seed fixes its starting weights, its row order and its random layers."""

    seed: int
    train: Rows
    validation: Rows | None = None
    start: Start | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(rows.x) for rows in (self.train, self.validation) if rows is not None)


@dataclass(frozen=True)
class NetworkFacts:
    """What building a network shows about it."""

    goal: Goal
    trainable: bool
    wants_validation: bool  # one of its callbacks monitors a validation metric


@dataclass(frozen=True)
class Footprint:
    """What bears on where a network should run."""

    products: int  # multiplications in one row's forward pass
    stacks: bool = False
    pads: bool = False  # fits whose last batches differ in size can share a program
    needs_cudnn: bool = False
    signature: str = ""  # of a build for rows of `input_shape`; a built-in that has never been a Keras model has none
    input_shape: tuple[int, ...] = ()
    step_seconds: tuple[float, float] | None = None  # beyond the arithmetic, on a CPU and a GPU, if not as for Keras
    unless_stacked: "Footprint | None" = None  # where only the engine's trial will tell whether it `stacks`


@dataclass(frozen=True)
class Mode:
    """How a fast engine runs one model."""

    fused: bool = True  # whole epochs are one XLA program
    pads_training: bool = False  # the last batch is filled up with rows of zero weight
    pads_validation: bool = False
    counted: bool = False  # steps run in blocks of a fixed length, within which a GPU need not wait for the host


@dataclass(frozen=True)
class Choice:
    """The engine for a network, with all that any worker needs in order to use it."""

    engine: EngineName | Literal["loop"]  # the latter is to PyTorch what `keras` is to Keras
    reason: str = ""  # why it is not the device's default, or runs in a slower loop than usual
    width: int = 1  # the most replicas worth fitting at once
    mode: Mode = Mode()
    quick_seeds: bool = False  # seeding `random` and NumPy is enough to fix what the builder returns
    trains: bool = True  # false for a frozen network
    notice: str = ""  # what keeps this machine from a faster engine
    most_rows: tuple[int, ...] = ()  # in the run's largest fit: for training, then for any validation
    is_fixed_width: bool = False  # its stacks are cut without regard to the number of workers
    from_arrays: bool = False  # it trains from a `Start`, so the CPU pool builds before it and predicts after it

    def explained(self, stage: str) -> Caution:
        text = f"{stage} uses the {self.engine} engine: {self.reason.rstrip('.')}."
        return Caution("slower-engine", text, stage, self.engine)


class NeedsPlainFit(Exception):
    """A fast engine cannot go on as `model.fit` would. The message ends the sentence "it has ..."."""


def divergence(curve: Curve, weights: Sequence[np.ndarray]) -> RunError | None:
    remedy = "Lower the learning rate, or scale the target with --scale-target."
    if not (finite := np.isfinite(curve.loss)).all():
        return RunError(f"The loss stopped being finite (NaN or infinity) in epoch {finite.argmin() + 1}. {remedy}")
    if not all(np.isfinite(weight).all() for weight in weights):
        return RunError(f"The weights stopped being finite (NaN or infinity). {remedy}")
    return None


def safest(choices: Sequence[Choice]) -> Choice:
    """One choice for all workers. Each has checked its own, so one that had to step down is never overruled."""

    def boldness(choice: Choice) -> tuple[int, ...]:
        return ("loop", *get_args(EngineName)).index(choice.engine), *astuple(choice.mode), choice.width

    choice = replace(
        min(choices, key=boldness),
        quick_seeds=all(each.quick_seeds for each in choices),
        from_arrays=all(each.from_arrays for each in choices),
    )
    if fewer := sum((each.engine, each.mode) != (choice.engine, choice.mode) for each in choices):
        stepped = f"{len(choices) - fewer} of {len(choices)} workers failed the check of a faster way"
        return replace(choice, reason="; ".join(filter(None, (stepped, choice.reason))))
    return choice
