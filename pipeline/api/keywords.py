"""The API's keywords, for editors and type checkers. Written by `python -m tools.keywords`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, TypedDict


class _OneFit(TypedDict, total=False):
    missing: str | float | Iterable[str | float] | None
    """Another spelling of a missing value, such as -200. A list for several."""
    decimal: Literal[".", ","] | None
    """The decimal mark, where the table leaves it ambiguous."""
    date_format: str | None
    """How dates are spelled, such as %d/%m/%Y, where that is ambiguous."""
    feature: str | int | Iterable[str | int] | None
    """Use only these columns as features."""
    drop: str | int | Iterable[str | int] | None
    """Leave these columns out."""
    categorical: str | int | Iterable[str | int] | None
    """Treat these columns as categories."""
    raw: str | int | Iterable[str | int] | None
    """Give the model these columns as numbers, unscaled. Of a target: take its values as they are."""
    positive: str | int | None
    """The class that precision and recall are about."""
    by: str | int | Iterable[str | int] | None
    """Fit one model for each value of this column. A list for each combination of values."""
    group: str | int | None
    """Keep rows that share this column's value on one side of every split."""
    time: str | int | None
    """Order rows by this column, and never test on the past."""
    shuffle: bool
    """The rows are independent: split them at random, whatever the table suggests. Default: False."""
    set: str | Mapping[str, Any] | Iterable[str]
    """The models' parameters, such as {'ridge.alpha': 0.5}."""
    epochs: int | None
    """Passes over the training rows. Default: 100, but auto, tabular and mlp choose their own."""
    batch_size: int | None
    """Rows in each training step. Default: 32, or for auto and tabular 128."""
    patience: int | None
    """Stop after this many epochs, or a booster's rounds, without progress, and keep the best."""
    validation_size: float | None
    """The share of training rows held out for patience= and callbacks. Default: 0.1 when needed."""
    scale: bool | None
    """Standardise the features. By default a table is, where that is harmless and unless it goes to an estimator
    object, and an array only for a built-in. True also does so for those."""
    scale_target: bool
    """Standardise the target for training. Scores stay in its own units. Default: False."""
    log_target: bool
    """Train on log(1 + target). Scores stay in its own units. Default: False."""
    class_weight: Literal["balanced"] | None
    """Weigh every class equally in training."""
    quantiles: str | float | Iterable[float] | None
    """Predict these quantiles of the target, such as [0.1, 0.5, 0.9]. The middle one is the prediction."""
    seed: int
    """The seed of splits, starting weights and row order. Default: 0."""
    engine: Literal["auto", "keras", "compiled", "stacked", "native"]
    """How networks train. A named one is never swapped. Default: 'auto'."""


class EstimatorKeywords(_OneFit, total=False):
    weight: str | int | None
    """The column of row weights, for fitting and for every score. It is not a feature."""
    backend: Literal["tensorflow", "jax"]
    """The library under Keras. Default: 'tensorflow'."""


class PlacementKeywords(TypedDict, total=False):
    backend: Literal["tensorflow", "jax"]
    """The library under Keras. Default: 'tensorflow'."""
    gpus: str | int | list[int] | tuple[int, ...]
    """auto (where the work repays them), all, none, or GPU numbers such as 0,2. Default: 'auto'."""
    workers_per_gpu: int
    """Processes that share each GPU's memory budget. Default: 1."""
    gpu_memory: str | int | None
    """The budget on each GPU, such as 4GB. Default: 90% of what is free."""
    cpu_workers: int | None
    """CPU processes. Default: one for each usable core."""
    scheduler: str | None
    """The address of an existing Dask scheduler to use."""
    dashboard: str | int
    """Where the Dask dashboard listens, or 'none'. Default: a free port on loopback."""


class ClusterKeywords(PlacementKeywords, total=False):
    model: str | Iterable[str]
    """Of start_cluster: start the workers that this model would get. Default: 'mlp'."""
    host: str | None
    """With scheduler=: where the workers listen. Default: the address that reaches it."""


class TrainKeywords(_OneFit, PlacementKeywords, total=False):
    encoding: str | None
    """The text encoding of the table, if it is not UTF-8."""
    separator: str | None
    """The field separator, if the detected one is wrong; or 'whitespace'."""
    header: bool
    """The first row names the columns. Without it they are column1, column2, ... Default: True."""
    skip_rows: int | None
    """Lines above the header, if the detected number is wrong."""
    sheet: str | int | None
    """The sheet of an Excel workbook."""
    target: str | int | Iterable[str | int] | None
    """The column to predict. A list for several."""
    task: Literal["regression", "classification"] | None
    """Default: classification for a text or boolean target."""
    fit_timeout: float | None
    """Fail any fit that takes longer than this many seconds."""
    tune: str | Mapping[str, Any] | Iterable[str] | None
    """Search inside the training rows: 'auto', or spaces such as {'ridge.alpha': '0.01..100:log'}."""
    trials: int
    """Sets of parameters in each search. Default: 40."""
    inner_folds: int
    """Folds of the training rows, for tune= and interval=. Default: 5."""
    ensemble: int
    """Average this many fits: of as many seeds or, with tune=, of chosen trials. Default: 1."""
    interval: float | None
    """Give prediction intervals at this level, such as 0.9."""
    quiet: bool
    """Show nothing but warnings and errors. Default: False."""


class RetrainKeywords(TrainKeywords, total=False):
    strict: bool
    """Raise RunError on an alarm or a failed fit. Default: False."""
    dry_run: bool
    """Decide, and write nothing. Default: False."""
    trust_code: bool
    """Run the code that the current version keeps, even if it is not your model's. Default: False."""


class CvKeywords(TrainKeywords, total=False):
    splits: int | None
    """The number of random splits. Default: 100, unless folds are the default."""
    test_size: float
    """The share of rows that a random split tests on. Default: 0.2. With time=, a count of periods for each fold."""
    folds: int | None
    """Use k-fold splits instead. With auto, time= or tune= the default is 5."""
    repeats: int
    """Repeat the k-fold splits with new shuffles. Default: 1."""
    splits_file: str | PathLike[str] | None
    """A CSV 'split,row' of test rows; with a 'role' column, of both sides."""
    gap: int
    """With time=: distinct times to leave out between training and test rows. Default: 0."""
    grid: str | Mapping[str, Any] | Iterable[str]
    """Try each value as a model of its own, such as {'ridge.alpha': [0.1, 1]}."""
    importance: bool
    """Measure how much the headline metric worsens when each column is shuffled. Default: False."""
    segment: str | int | Iterable[str | int] | None
    """Also score each slice of this column. A number is cut at its quartiles."""
    pooled: bool
    """With by=: also fit each model once on all groups, with the group as a feature. Default: False."""
    out: str | PathLike[str] | None
    """Write a run folder here. Finished fits in it are reused."""
    fresh: bool
    """Refit everything, even if the run folder has saved fits. Default: False."""
