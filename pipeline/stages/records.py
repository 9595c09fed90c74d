"""What the driver and the workers say to each other. Nothing here needs a machine-learning library to unpickle."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.models.chain import Chain
from pipeline.results import Curve, Kept, Prediction
from pipeline.runtime import Device, Tag
from pipeline.spec.settings import Fitting
from pipeline.training.contract import Choice, NetworkFacts

Kind = Literal["network", "frozen", "transformer", "estimator"]


@dataclass(frozen=True, eq=False)
class Study:
    """All that a run's fits have in common. It goes to each worker once."""

    dataset: Dataset
    chains: tuple[Chain, ...]
    settings: Fitting
    raw: Any = None  # the caller's X, one row for each of the dataset's, for chains that take it as it is

    @property
    def n_outputs(self) -> int:
        schema = self.dataset.schema
        return len(schema.classes) or len(schema.targets)

    def fingerprint(self) -> str:
        """A digest of the data."""
        if self.raw is None:
            return self.dataset.fingerprint()
        import joblib

        return self.dataset.fingerprint() + joblib.hash(self.raw)


@dataclass(frozen=True, eq=False)
class Fit:
    """Which rows to fit on and to predict."""

    split: int
    by: str | None
    seed: int
    train: np.ndarray
    test: np.ndarray
    keep: bool = False  # send back the fitted chain, for a store


@dataclass(frozen=True, eq=False)
class StagePlan:
    """What inspection found a stage to be, and then where and how it will run."""

    kind: Kind
    tag: Tag
    build: str  # a digest of what was built, so that changed pretrained weights are a changed model
    sample: Any = None  # a few input rows, for a network whose input comes from an earlier stage
    facts: NetworkFacts | None = None
    wants_gpu: bool = False
    gpu_obstacle: str = ""
    shares_state: bool = False  # the function returns some of the same objects each time, so a fit takes a copy
    device: Device = "CPU"
    choice: Choice | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    """One chain, ready to fit. With an `error` it could not even be inspected, and all its fits fail."""

    chain: int  # its place in the study
    stages: tuple[StagePlan, ...] = ()
    libraries: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unscaled: tuple[int, ...] = ()  # encoded columns that the first stage preprocesses by itself
    error: str = ""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # no other plan has it, in any run

    @property
    def choices(self) -> list[Choice]:
        return [stage.choice for stage in self.stages if stage.choice]

    @property
    def engine(self) -> str | None:
        return "+".join(dict.fromkeys(choice.engine for choice in self.choices)) or None


@dataclass
class Outcome:
    """What became of one fit."""

    prediction: Prediction | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    kept: Kept | None = None
    error: str = ""
    out_of_gpu_memory: bool = False


@dataclass(frozen=True)
class Observation:
    """Where a stage really ran, as its worker saw it."""

    stage: str
    tag: Tag
    worker: str
    device: str
    library: str


@dataclass
class Report:
    """A finished batch of fits."""

    outcomes: list[Outcome]
    seconds: dict[Observation, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
