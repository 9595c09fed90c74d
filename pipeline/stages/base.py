"""The protocol that every kind of stage follows, and the records that it is given."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.role import Device, Tag
from pipeline.base.seeds import derive_seed
from pipeline.cluster.gpus.checks import HealthCheck
from pipeline.data.dataset import Dataset, NamedInput, Schema, take
from pipeline.data.frames import as_polars
from pipeline.data.own_columns import TextForm
from pipeline.data.splits import Sides, hold_out
from pipeline.data.target_transform import TargetTransform, balanced_weights
from pipeline.errors import InputError
from pipeline.models import user_code
from pipeline.models.chain import Stage
from pipeline.models.column_parameters import with_encoded_columns
from pipeline.models.lengths import training_for, validation_share
from pipeline.results import Curve, Prediction, SavedStage
from pipeline.scoring.metric_set import PackedMetrics
from pipeline.spec.settings import Fitting
from pipeline.spec.training import TrainingSettings
from pipeline.stages.factory import maker, offered_arguments, steps_for
from pipeline.stages.sample import Sample
from pipeline.training.keras.setup import load_keras
from pipeline.training.spec import Choice, Footprint

STOPPING = ("patience", "validation_size")  # the settings of networks that boosters have too


@dataclass(frozen=True, eq=False)
class FitData:
    """The training rows of one fit, as one stage sees them."""

    x: Any
    y: np.ndarray  # regression: (rows, targets), already transformed; classification: (rows,) class codes
    rows: np.ndarray  # positions in the dataset
    seed: int
    weights: np.ndarray | None = None  # (rows,): from --weight and --class-weight together
    held: np.ndarray | None = None  # (rows,) bool: of a fit on an inner fold, those that it stops on

    def take(self, chosen: np.ndarray) -> "FitData":
        weights, held = (None if each is None else each[chosen] for each in (self.weights, self.held))
        return FitData(take(self.x, chosen), self.y[chosen], self.rows[chosen], self.seed, weights, held)

    def within(self, fold: Sides) -> "FitData":
        data, is_used = replace(self, held=np.isin(self.rows, fold[1])), np.isin(self.rows, np.concatenate(fold))
        return data if is_used.all() else data.take(is_used)


@dataclass(frozen=True, eq=False)
class Head:
    """A table's first rows, by which a first stage says which input it takes."""

    rows: Any  # as they were read
    columns: Any  # the features among them, as `own_columns` gives them
    y: np.ndarray  # made up, and in ascending order
    polars: tuple[str, ...]  # as in a schema
    repeats: int = 1

    def repeated(self, times: int) -> "Head":
        places = np.repeat(np.arange(len(self.y)), times)
        return Head(self.rows.take(places), self.columns.take(places), self.y[places], self.polars, times)

    @property
    def declares_categories(self) -> bool:
        return any(dtype == "category" for dtype in self.columns.dtypes)

    @property
    def dates(self) -> list[Any]:
        return [name for name, dtype in self.columns.dtypes.items() if dtype.kind == "M"]

    @property
    def as_given(self) -> Any:
        return as_polars(self.columns, self.polars) if self.polars else self.columns


@dataclass(frozen=True)
class EstimatorCost:
    name: str  # of a built-in
    columns: int


@dataclass(frozen=True, eq=False)
class StagePlan:
    """What inspection found a stage to be, and then where and how it will run. It travels to the driver."""

    tag: Tag
    wants_gpu: bool = False
    gpu_obstacle: str = ""
    cpu_obstacle: str = ""  # why it cannot do without a GPU
    is_checked_on_gpu: bool = False  # by `check_on_gpu`
    rows: tuple[Any, np.ndarray] | None = None  # until then, for a later stage: some of its input, and their positions
    gpu_check: HealthCheck | None = None  # for another library than Keras's backend or cuML. It also sets the cap
    trains: bool = True
    ranks: bool = True  # a classifier has probabilities or a decision function
    uses_epochs: bool = False  # --epochs and its like shape the fit, and an engine is selected for it
    stops_early: bool = False  # a booster, whose fits get validation rows
    details: Any = None  # for the kind's own use
    premises: Mapping[str, Any] = field(default_factory=dict)  # by description: what all tuned trials must share
    cost: Footprint | EstimatorCost | None = None  # by which small work stays on the CPU
    build: str = ""  # a digest of what the user's function built, for where there is no fit to repeat
    kind: str = ""  # this and the rest are filled in by the planner
    device: Device = "CPU"
    choice: Choice | None = None

    @property
    def can_leave_gpu(self) -> bool:
        """For one fit that fails there. A network's engine was chosen for its device."""
        return self.device == "GPU" and not (self.uses_epochs or self.cpu_obstacle)


@dataclass(frozen=True, eq=False)
class StageContext:
    """A stage at its place in a chain."""

    stage: Stage
    index: int
    last: bool  # it predicts; any other stage transforms
    schema: Schema
    steps: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # of one fit, if its function asks for them

    @property
    def inputs(self) -> tuple[NamedInput, ...]:
        """What its rows consist of, if it takes them by name."""
        return () if self.index else self.schema.inputs

    def offered(self, input_shape: tuple[int, ...]) -> dict[str, Any]:
        offered = offered_arguments(input_shape, self.schema, by_name=bool(self.inputs)) | dict(self.steps)
        if self.stage.is_builtin("tabular"):  # they come first in a row
            numbers = sum(len(column.number_names) for column in self.schema.features)
            offered["numbers"] = input_shape[-1] if self.index else numbers
        return offered

    def builder(self, input_shape: tuple[int, ...], *, seed: int = 0, gpu: bool = False) -> Callable[[], Any]:
        """A function that makes the user's or the built-in object afresh, unfitted."""
        return maker(self.stage, self.offered(input_shape), self.schema.task, seed=seed, gpu=gpu)


@dataclass(frozen=True, eq=False)
class FitContext(StageContext):
    dataset: Dataset
    settings: Fitting
    plan: StagePlan
    owner: str  # the same for this stage throughout a run, and for no other
    metrics: PackedMetrics | None = None  # this and the next are the experiment's
    group_columns: int = 0
    training: TrainingSettings | None = None  # of a network, once `for_rows` has sized it

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """With a fit's own: STAGE.PARAM values, and settings."""
        overrides = {name: value for name, value in params.items() if "." not in name}
        settings = self.settings.model_copy(update=overrides) if overrides else self.settings
        return replace(self, stage=self.stage.with_params(params), settings=settings, owner=digest(self.owner, params))

    def for_rows(self, rows: int, *, validates: bool = True) -> Self:
        """For a fit that trains on so many. Use inside `isolated`."""
        training = training_for(self.stage, self.settings, rows, validates=validates)
        if not (steps := steps_for(self.stage, rows, training)):
            return replace(self, training=training)
        return replace(self, training=training, steps=steps, owner=digest(self.owner, steps))

    def with_encoded_columns(self) -> Self:
        """A built-in's parameters, for the columns that it is given."""
        if self.index:
            return self
        return replace(self, stage=with_encoded_columns(self.stage, self.schema, self.dataset.roles))

    def validation_rows(self, data: FitData) -> np.ndarray:
        """Which of a fit's rows early stopping watches."""
        if data.held is not None:
            return data.held
        share = validation_share(self.stage, self.settings, len(data.rows))
        seed = derive_seed(derive_seed(data.seed, self.index), "validation")
        counted = data.rows if data.weights is None else data.rows[data.weights > 0]  # the others show no progress
        return np.isin(data.rows, hold_out(self.dataset, counted, share, seed)[1])


@dataclass(frozen=True, eq=False)
class LoadContext(StageContext):
    trusted: bool
    cache: dict[Any, Any]  # shared by all groups of a version
    backend: str | None  # None in the caller's own process, which looks after Keras by itself

    def builder(self, input_shape: tuple[int, ...], *, seed: int = 0, gpu: bool = False) -> Callable[[], Any]:
        if self.stage.source != "builtin" and not self.stage.has_code:
            raise InputError(f"The store has no code of {self.stage.name}: its kind did not save it with needs_code.")
        return super().builder(input_shape, seed=seed, gpu=gpu)

    def users_names(self) -> dict[str, Any]:
        """What the stored code defines. Refuses if the store is not trusted."""
        if not self.trusted:
            raise InputError(
                f"The stored {self.stage.name} needs code that is not Keras's or scikit-learn's. "
                "If you trust whoever wrote this store, add --trust-code."
            )
        return vars(user_code.load(self.stage.code)) if self.stage.code else {}


class FittedStage(Protocol):
    """One fit of one stage. Only the last of a chain predicts, and only the others transform."""

    library: str = "python"
    on_gpu: bool = False
    curve: Curve | None = None
    engine: str | None = None
    # If it chose how long to train: the parameters with which a fit on all its rows would train as long.
    length: Mapping[str, Any] | None = None

    def predict(self, x: Any) -> Prediction:
        """For regression, on the scale of the `y` that it was fitted to."""

    def transform(self, x: Any) -> np.ndarray:
        raise InputError("it can only end a chain")

    def transform_training_rows(self, x: Any) -> np.ndarray:
        """A stage that must not see its own rows as new ones, such as a target encoder, answers differently here."""
        return self.transform(x)

    def save(self) -> SavedStage:
        raise InputError("it cannot be stored")


class StageKind(Protocol):
    """A kind needs `recognises`, `fit` and `load`. The other methods have defaults.

    All run on a worker, inside `isolated`. Import a heavy library inside the methods that need it.
    """

    takes_weights: bool = False  # it honours `FitData.weights`. Otherwise it is refused where there are any
    takes_named_inputs: bool = False

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        """Whether this kind fits the stage. `built()` is what the user's function returns."""

    def fit(self, context: FitContext, data: FitData) -> FittedStage: ...

    def load(self, context: LoadContext, saved: SavedStage) -> FittedStage: ...

    def start(self, stage: Stage, backend: str, choice: Choice | None = None) -> None:
        """Load libraries that must be set up before the user's code imports them. Called outside `isolated`."""
        if stage.uses_keras:
            load_keras(backend)

    def named_inputs(self, context: StageContext, built: Any) -> tuple[NamedInput, ...]:
        """The inputs that it declares. If there are several, each gets the table's column of its name."""
        return ()

    def own_columns(self, context: StageContext, built: Any, head: Head, settings: Fitting) -> TextForm | None:
        """If it takes the table's own columns in place of preprocessed ones, the form of their text."""
        return None

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        """Refuse what cannot work, before any fit. Unless it is last, a stage leaves its output in `sample.x`."""
        if not context.last:
            sample.x = self.fit(context, self.training_data(context, sample.x, sample.rows, 0)[0]).transform(sample.x)
        return StagePlan("ESTIMATE" if context.last else "PREP")

    def check_on_gpu(self, context: FitContext, data: FitData) -> str:
        """For a plan that `is_checked_on_gpu`: how its fit to these rows differs there from the CPU's, if it does."""
        return "its kind cannot compare it with the CPU"

    def select_engine(self, context: FitContext, data: FitData) -> Choice | None:
        """For a plan that `uses_epochs`: choose how to train, on the device that will."""
        return None

    def fit_many(self, context: FitContext, fits: Sequence[FitData]) -> Sequence[FittedStage | Exception]:
        """As many fits as the engine's width, which is one unless `select_engine` says otherwise."""
        return [self.fit(context, data) for data in fits]

    def start_fit(self, context: FitContext, data: FitData) -> Any:
        """These three stand for `fit_many` if the engine trains `from_arrays`. The CPU pool runs this one."""
        return data

    def train_started(self, context: FitContext, started: Sequence[Any]) -> Sequence[Any | Exception]:
        """On the stage's device. What comes back has a `library` and `on_gpu`, as a fitted stage has."""
        return self.fit_many(context, started)

    def finish_fit(self, context: FitContext, data: FitData, trained: Any) -> FittedStage:
        """On the CPU pool again."""
        return trained

    def target_transform(self, context: FitContext, y: np.ndarray) -> TargetTransform:
        standardise = context.settings.scale_target or context.stage.scales_target
        return TargetTransform.learn(y, log=context.settings.log_target, standardise=standardise)

    def training_data(
        self, context: FitContext, x: Any, rows: np.ndarray, seed: int
    ) -> tuple[FitData, TargetTransform | None]:
        """The rows with their target and, for regression, the way back to the target's own units."""
        y, weights = context.dataset.y[rows], context.dataset.weights_of(rows)
        if weights is not None and not weights.any():
            raise InputError("all its training rows have the weight zero")
        if context.settings.class_weight and context.schema.classes and not context.stage.is_builtin("baseline"):
            weights = balanced_weights(y, weights)
        counted = y if weights is None else y[weights > 0]
        if context.schema.classes:
            return FitData(x, y, rows, seed, weights), None
        transform = self.target_transform(context, counted)
        if quantiles := len(context.schema.quantiles):
            is_floored = context.stage.source == "builtin" and counted.min() >= 0
            transform = replace(transform, quantiles=quantiles, is_floored=is_floored)
        return FitData(x, transform.apply(y), rows, seed, weights), transform

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        """The stage's entry in an export's model.json, which names its `file`, and that file's content.

        The script opens `.keras`, `.skops` and `.pickle` files. For any other, the entry has a `loader` and an
        `output`: see `exported_with`.
        """
        raise InputError(f"{context.stage.name} is a kind of stage that cannot be exported. Use `manyfit predict`.")


def scaling_question(doubt: str) -> InputError:
    """For a model of which it cannot be shown that standardising its input is harmless."""
    return InputError(
        f"{doubt}, so standardising might spoil it. Give --no-scale if it expects the table's own values, "
        "--scale if it expects them standardised, or --raw for each column that must stay as it is."
    )


def exported_with(
    loader: Callable[..., Any], file: str, output: str, helpers: Sequence[Callable[..., Any]] = (), **about: Any
) -> dict[str, Any]:
    """An export's entry for a file that `loader(path, entry, build)` turns into a function of the stage's rows.

    Its source and that of its `helpers` are copied, so they import what they need by themselves. `build()` calls the
    user's function, and `output` is one of the forms of `read_output`.
    """
    source = inspect.getsource(loader).replace(f"def {loader.__name__}(", "def load(", 1)
    source = "\n\n".join([source, *map(inspect.getsource, helpers)])
    return {"file": file, "output": output, "loader": f"from __future__ import annotations\n\n\n{source}", **about}


def fit_alone(kind: StageKind, context: FitContext, data: FitData) -> FittedStage:
    """`fit`, for a kind whose work is in its own `fit_many`."""
    [fitted] = kind.fit_many(context, [data])
    if isinstance(fitted, Exception):
        raise fitted
    return fitted
