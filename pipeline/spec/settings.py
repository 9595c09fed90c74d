"""Every setting, once. A field is a command-line flag, a flow-file key and a keyword of the Python API."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from pipeline.base import limits
from pipeline.base.messages import flag
from pipeline.spec.spaces import TRAINING_SETTINGS, Spaces
from pipeline.spec.values import (
    Grid,
    Levels,
    Listed,
    Location,
    Overrides,
    PathOrUrl,
    as_text,
    byte_size,
    lowercase,
    metric_name,
)

Task = Literal["regression", "classification"]
EngineName = Literal["keras", "compiled", "stacked", "native"]  # from the safest to the boldest
WAYS_TO_SPLIT = ("group", "time", "shuffle")
SUITED_TO_THE_MODEL = ("splits", "epochs", "batch_size", "scale")  # unless they are given
FOLDS = 5
Backend = Literal["tensorflow", "jax"]
Names = Annotated[tuple[str, ...], Listed]
AnyCase = BeforeValidator(lowercase)


def _about(description: str, default: Any = None, *, affects: str = "", **bounds: Any) -> Any:
    """A setting that `affects` all "fits", or those of "networks", is part of the key under which a fit is reused."""
    return Field(default, description=description, json_schema_extra={"affects": affects}, **bounds)


def _count(description: str, default: int | None = None, *, least: int = 1, affects: str = "") -> Any:
    return _about(description, default, affects=affects, ge=least, le=limits.MAX_COUNT)


class Settings(BaseModel):
    """The base of every group of settings: immutable, and strict about unknown names."""

    # A column may be called 0 or 2024.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def affecting(cls, what: Literal["fits", "networks"]) -> list[str]:
        return [name for name, field in cls.model_fields.items() if field.json_schema_extra == {"affects": what}]

    @classmethod
    def group_of(cls, name: str) -> type["Settings"]:
        """The class that declares a setting. Its docstring is the heading under which help lists it."""
        return next(base for base in reversed(cls.__mro__) if name in getattr(base, "model_fields", ()))

    def given(self, *names: str) -> list[str]:
        """Those of `names` that the user set, rather than left at their defaults."""
        return [name for name in names if name in self.model_fields_set and getattr(self, name) is not None]


class Output(Settings):
    """Output"""

    quiet: bool = _about("Show nothing but warnings and errors.", False)


class Reading(Settings):
    """Reading the table"""

    data: PathOrUrl | None = _about("The table's path or URL: CSV, TSV, Parquet (a file or a folder) or Excel.")
    encoding: str | None = _about("The text encoding of the table, if it is not UTF-8.")
    separator: str | None = _about("The field separator, if the detected one is wrong; or 'whitespace'.")
    header: bool = _about("The first row names the columns. Without it they are column1, column2, ...", True)
    missing: Names = _about(
        "Another spelling of a missing value, such as -200. Repeat for several.", (), affects="fits"
    )
    decimal: Literal[".", ","] | None = _about("The decimal mark, where the table leaves it ambiguous.")
    date_format: str | None = _about("How dates are spelled, such as %d/%m/%Y, where that is ambiguous.")
    skip_rows: int | None = _count("Lines above the header, if the detected number is wrong.", least=0)
    sheet: str | None = _about("The sheet of an Excel workbook.")


class Columns(Settings):
    """Columns"""

    target: Names = _about("The column to predict. Repeat for several.", ())
    feature: Names = _about("Use only these columns as features.", ())
    drop: Names = _about("Leave these columns out.", ())
    categorical: Names = _about("Treat these columns as categories.", ())
    raw: Names = _about(
        "Give the model these columns as numbers, unscaled. Of a target: take its values as they are.",
        (),
        affects="fits",
    )
    task: Annotated[Task | None, AnyCase] = _about("Default: classification for a text or boolean target.")
    positive: Annotated[str | None, BeforeValidator(as_text)] = _about("The class that precision and recall are about.")
    by: Names = _about("Fit one model for each value of this column. Repeat for each combination of values.", ())
    weight: str | None = _about("The column of row weights, for fitting and for every score. It is not a feature.")
    group: str | None = _about("Keep rows that share this column's value on one side of every split.")
    time: str | None = _about("Order rows by this column, and never test on the past.")
    shuffle: bool = _about("The rows are independent: split them at random, whatever the table suggests.", False)

    @field_validator("by")
    @classmethod
    def _named_only(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, names))  # by="" means no groups

    @property
    def takes_any_columns(self) -> bool:
        """An empty --feature has `retrain` take the table's columns as `train` would."""
        return "feature" in self.model_fields_set and not self.feature


class Splitting(Settings):
    """Splits"""

    splits: int = _about(
        "The number of random splits. Default: 100, unless folds are the default.", 100, ge=1, le=limits.MAX_SPLITS
    )
    test_size: float = _about(
        "The share of rows that a random split tests on. Default: 0.2. With --time, a count of periods for each fold.",
        0.2,
        gt=0,
    )
    folds: int | None = _about(
        "Use k-fold splits instead. With auto, --time or --tune the default is 5.", ge=2, le=limits.MAX_SPLITS
    )
    repeats: int = _about("Repeat the k-fold splits with new shuffles.", 1, ge=1, le=limits.MAX_SPLITS)
    splits_file: Location | None = _about("A CSV 'split,row' of test rows; with a 'role' column, of both sides.")
    gap: int = _count("With --time: distinct times to leave out between training and test rows.", 0, least=0)


class Modelling(Settings):
    """Models and training"""

    model: Names = _about(
        "auto, tabular, mlp, autoencoder, linear, ridge, lasso, elasticnet, logistic, forest, boosting, xgboost, svm, "
        "knn, baseline; file.py:function; file.keras; column:NAME; or a chain A+B. NAME=M names it. Repeat to compare.",
        ("auto",),
    )
    set: Overrides = _about("A parameter: STAGE.PARAM=VALUE, with a TOML value.", {})
    epochs: int = _about(
        "Passes over the training rows. Default: 100, but auto, tabular and mlp choose their own.",
        100,
        ge=1,
        le=limits.MAX_EPOCHS,
        affects="networks",
    )
    batch_size: int = _count(
        "Rows in each training step. Default: 32, or for auto and tabular 128.", 32, affects="networks"
    )
    patience: int | None = _count(
        "Stop after this many epochs, or a booster's rounds, without progress, and keep the best.", affects="networks"
    )
    validation_size: float | None = _about(
        "The share of training rows held out for --patience and callbacks. Default: 0.1 when needed.",
        gt=0,
        lt=1,
        affects="networks",
    )
    scale: bool = _about("Standardise numeric features. Default: where that is harmless.", True, affects="fits")
    scale_target: bool = _about(
        "Standardise the target for training. Scores stay in its own units.", False, affects="fits"
    )
    log_target: bool = _about("Train on log(1 + target). Scores stay in its own units.", False, affects="fits")
    class_weight: Annotated[Literal["balanced"] | None, AnyCase] = _about(
        "Weigh every class equally in training.", affects="fits"
    )
    quantiles: Levels = _about(
        "Predict these quantiles of the target, such as 0.1,0.5,0.9. The middle one is the prediction.",
        (),
        affects="fits",
    )
    metric: Annotated[str | None, BeforeValidator(metric_name)] = _about(
        "The headline metric, by which models are compared: ours, a scikit-learn scorer's name, or file.py:scorer."
    )
    seed: int = _about("The seed of splits, starting weights and row order.", 0, ge=0, affects="fits")
    engine: Annotated[Literal["auto", EngineName], AnyCase] = _about(
        "How networks train. A named one is never swapped.", "auto"
    )
    fit_timeout: float | None = _about("Fail any fit that takes longer than this many seconds.", gt=0)

    @model_validator(mode="before")
    @classmethod
    def _leave_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """No value of these is the same as leaving them out, so their keywords' default is None."""
        return {name: value for name, value in values.items() if name not in SUITED_TO_THE_MODEL or value is not None}


class Searching(Settings):
    """Search and uncertainty"""

    tune: Spaces = _about(
        "Search inside the training rows: auto, or NAME=SPACE. NAME is STAGE.PARAM, epochs or batch_size. "
        "SPACE is [V1,V2], LOW..HIGH or LOW..HIGH:log. Repeat for several.",
        {},
    )
    trials: int = _about("Sets of parameters in each search.", 40, ge=1, le=limits.MAX_TRIALS)
    inner_folds: int = _about(
        "Folds of the training rows, for --tune and --interval.", FOLDS, ge=2, le=limits.MAX_INNER_FOLDS
    )
    ensemble: int = _about(
        "Average this many fits: of as many seeds or, with --tune, of chosen trials.",
        1,
        ge=1,
        le=limits.MAX_MEMBERS,
    )
    interval: float | None = _about("Give prediction intervals at this level, such as 0.9.", gt=0, lt=1)

    @property
    def method(self) -> dict[str, Any]:
        """Those of these settings that are in use. Without any, a model is a single fit."""
        names = ["tune", "trials", "inner_folds"] * bool(self.tune) + ["interval", "inner_folds"] * bool(self.interval)
        return {name: getattr(self, name) for name in names + ["ensemble"] * (self.ensemble > 1)}


class Placement(Settings):
    """Where it runs"""

    backend: Annotated[Backend, AnyCase] = _about("The library under Keras.", "tensorflow", affects="networks")
    gpus: Annotated[str, BeforeValidator(as_text), AnyCase] = _about(
        "auto (where the work repays them), all, none, or GPU numbers such as 0,2.", "auto"
    )
    workers_per_gpu: int = _about("Processes that share each GPU's memory budget.", 1, ge=1, le=64)
    gpu_memory: Annotated[int | None, BeforeValidator(byte_size)] = _about(
        "The budget on each GPU, such as 4GB. Default: 90% of what is free."
    )
    cpu_workers: int | None = _about("CPU processes. Default: one for each usable core.", ge=1, le=1024)
    scheduler: str | None = _about("The address of an existing Dask scheduler to use.")
    dashboard: Annotated[str, BeforeValidator(as_text)] = _about(
        "Where the Dask dashboard listens, or 'none'. Default: a free port on loopback.", "127.0.0.1:0"
    )

    @field_validator("gpus")
    @classmethod
    def _gpu_list(cls, value: str) -> str:
        value = value.replace(" ", "")
        if not re.fullmatch(r"auto|all|none|\d+(,\d+)*", value):
            raise ValueError("must be auto, all, none, or GPU numbers such as 0,2")
        if len(set(value.split(","))) < len(value.split(",")):
            raise ValueError("names a GPU twice; to share one between processes use --workers-per-gpu")
        return value

    @field_validator("dashboard")
    @classmethod
    def _dashboard_address(cls, value: str) -> str:
        if value.lower() == "none":
            return "none"
        match = re.fullmatch(r"(?:([\w.-]*):)?(\d{1,5})", value)
        if not match or int(match[2]) > 65535:
            raise ValueError("must be HOST:PORT, a port, or none")
        return f"{match[1] or '127.0.0.1'}:{match[2]}"

    @property
    def asks_for_workers(self) -> bool:
        choices = "workers_per_gpu", "gpu_memory", "cpu_workers", "scheduler", "dashboard"
        return bool(self.given(*choices)) or self.gpus not in ("auto", "none")

    @property
    def named_gpus(self) -> list[int] | None:
        """The GPUs that the user insisted on, if any."""
        return [int(number) for number in self.gpus.split(",")] if self.gpus[0].isdecimal() else None


class Fitting(Output, Placement, Searching, Modelling, Columns, Reading):
    """What every flow that fits models has in common."""

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        if len(ways := [flag(name) for name in WAYS_TO_SPLIT if getattr(self, name)]) > 1:
            raise ValueError(f"{ways[0]} and {ways[1]} are different ways to split. Choose one")
        if self.group in self.by:
            raise ValueError("--group and --by name the same column, which leaves nothing to split on. Choose one")
        return self

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        if self.given("trials") and not self.tune:
            raise ValueError("--trials needs --tune")
        if self.given("inner_folds") and not (self.tune or self.interval):
            raise ValueError("--inner-folds needs --tune or --interval")
        if self.interval and len(self.quantiles) == 1:
            raise ValueError("--interval widens the outer pair of --quantiles, which needs two")
        if fixed := [name for name in self.given(*TRAINING_SETTINGS) if name in self.tune]:
            raise ValueError(f"{flag(fixed[0])} fixes what --tune {fixed[0]} searches. Remove one")
        return self


class Cv(Splitting, Fitting):
    """Comparison and output"""

    grid: Grid = _about("Try each value as a model of its own: STAGE.PARAM=[V1,V2].", {})
    importance: bool = _about("Measure how much the headline metric worsens when each column is shuffled.", False)
    segment: Names = _about("Also score each slice of this column. A number is cut at its quartiles.", ())
    pooled: bool = _about("With --by: also fit each model once on all groups, with the group as a feature.", False)
    out: Location | None = _about("The run folder. Finished fits in it are reused. Default: a new one under runs/.")
    fresh: bool = _about("Refit everything, even if the run folder has saved fits.", False)

    @property
    def fold_count(self) -> int | None:
        """None for random splits."""
        wants_folds = self.time or (self.tune and not self.given("splits", "test_size"))
        return self.folds or (FOLDS if wants_folds else None)

    @property
    def test_periods(self) -> int | None:
        return int(self.test_size) if self.test_size >= 1 else None

    @property
    def split_count(self) -> int:
        return self.fold_count * self.repeats if self.fold_count else self.splits

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        random, folds = self.given("splits", "test_size"), self.given("folds", "repeats")
        if self.test_periods and not (self.time and self.test_size == self.test_periods):
            raise ValueError("--test-size is a share of the rows, below 1, or with --time a whole number of periods")
        random = self.given("splits") if self.test_periods else random
        if self.splits_file and (other := random + folds + self.given("group", "time")):
            raise ValueError(f"--splits-file fixes the splits, so {flag(other[0])} would do nothing. Remove one")
        if self.time and "test_size" in random:
            raise ValueError("with --time, --test-size is a whole number of periods, and no share")
        if self.time and (other := random + self.given("repeats")):
            raise ValueError(f"--time makes expanding folds, so {flag(other[0])} would do nothing. Use --folds")
        if random and folds:
            raise ValueError(f"{flag(random[0])} asks for random splits and {flag(folds[0])} for k-fold. Choose one")
        if self.repeats > 1 and not self.fold_count:
            raise ValueError("--repeats needs --folds")
        if self.gap and not self.time:
            raise ValueError("--gap needs --time")
        if self.pooled and not self.by:
            raise ValueError("--pooled needs --by")
        if self.split_count > limits.MAX_SPLITS:
            raise ValueError(f"--folds times --repeats is over the limit of {limits.MAX_SPLITS:,} splits. Lower one")
        return self


class Train(Fitting):
    """The store"""

    store: Location = _about("The folder of model versions.", ...)

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if len(self.model) != 1:
            raise ValueError("a store serves one model. Compare several with cv, then give the best as --model")
        return self


class Retrain(Train):
    """Retraining"""

    cron: str | None = _about("Keep running, and retrain on this schedule, such as '0 3 * * *'.")
    strict: bool = _about("Exit with code 3 if the alarm is raised.", False)
    dry_run: bool = _about("Decide, and write nothing.", False)
    trust_code: bool = _about("Run the code that the current version keeps, even if it is not your model's.", False)

    @field_validator("cron")
    @classmethod
    def _schedule(cls, value: str | None) -> str | None:
        try:
            if value is not None:
                next(CronSim(value, datetime.now()))
        except (CronSimError, StopIteration) as error:
            raise ValueError(f"is not a cron schedule ({error}). Write five fields, such as '0 3 * * *'") from None
        return value


class Predict(Output, Placement, Reading):
    """Prediction"""

    store: Location = _about("The folder of model versions.", ...)
    out: Location = _about("The file to write: .csv, .tsv or .parquet.", ...)
    force: bool = _about("Replace --out even if it is not an earlier prediction. Never an input.", False)
    version: int | None = _count("Predict with this version instead of the current one.")
    unknown: Annotated[Literal["error", "blank"], AnyCase] = _about("For rows of a group that has no model.", "error")
    trust_code: bool = _about("Run the Python code that the version keeps.", False)


class Versions(Settings):
    """The store"""

    store: Location = _about("The folder of model versions.", ...)


class Prune(Output, Versions):
    """Pruning"""

    keep: int = _about("The number of newest versions to keep. The current one stays too.", ..., ge=1)


class Rollback(Output, Versions):
    """Rollback"""

    version: int | None = _count("The version to make current. Default: the one that the current replaced.")


class Export(Output, Versions):
    """Export"""

    out: Location = _about("A new or empty folder for the files.", ...)
    version: int | None = _count("Export this version instead of the current one.")
    by: Names = _about("Export only the models of these --by values.", ())
    trust_code: bool = _about("Run the Python code that the version keeps.", False)


class Doctor(Placement):
    """The workers"""

    model: Names = _about("Start the workers that this model would get.", ("mlp",))


class Joining(Doctor):
    """Joining a scheduler"""

    host: str | None = _about("With --scheduler: where the workers listen. Default: the address that reaches it.")


class Cluster(Output, Joining):
    """The cluster"""

    port: int = _about("The scheduler's port on loopback. Default: a free one.", 0, ge=0, le=65535)
