"""Whether a job is over sooner in this process than a cluster could start. Light, since it decides before any import.

Only code that is known to be safe and quick stays: never the user's own, and nothing that needs Keras. The seconds are
rough, and wrong ones cost time but change no result.
"""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.base.threads import own_threads
from pipeline.models.blends import bagging_for
from pipeline.models.chain import BAGGED, BLEND, NETWORKS, Chain, Stage
from pipeline.models.lengths import training_for
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import FOLDS, Cv, Fitting
from pipeline.spec.summaries import Manifest
from pipeline.training.core.library import why_no_core
from pipeline.training.dense.model import KERAS_ACTIVATIONS, MOST_PRODUCTS_IN_A_BATCH

CLUSTER_START_SECONDS = 2.0
CPU_FLOPS = 50e9  # of one core
CPU_STEP_SECONDS = 5e-6  # beyond a step's arithmetic
_SHARE_THAT_WORKERS_SAVE = 0.3  # at most, of a built-in network's time, whose fits have a thread each here too
_SHARE_FOR_TREES = 0.7  # in a blend, beside its network
_OUR_SECONDS = 1e-3  # for each fit, around the model's
_BYTES_IN_A_CELL, _PACKED_BYTES_IN_A_CELL, _USUAL_COLUMNS = 6, 1, 10  # of a file that has yet to be read
_LARGEST_FILE, _LARGEST_FILE_FOR_ANY_MODEL = 8 * 2**20, 2**18
_LINEAR = ("linear", "ridge", "lasso", "elasticnet", "logistic")
_ARRAYS_ALONE = {"baseline", "column", "dense", "portable"}  # kinds of stored stage


class Effort(NamedTuple):
    """scikit-learn's seconds on one core, with the default parameters."""

    per_cell: float  # of the training rows
    per_cell_and_row: float = 0.0
    per_fit: float = 1e-3
    rounds: str = ""  # the parameter that multiplies it all, whose default is 100

    def seconds(self, rows: float, columns: float) -> float:
        return self.per_fit + rows * columns * (self.per_cell + rows * self.per_cell_and_row)


EFFORTS = {
    "baseline": Effort(0, per_fit=0),
    "linear": Effort(7e-8),
    "ridge": Effort(1e-8),
    "lasso": Effort(1e-8),
    "elasticnet": Effort(1e-8),
    "logistic": Effort(3e-8, per_fit=1e-2),
    "forest": Effort(5e-5, per_fit=0.1, rounds="n_estimators"),
    "boosting": Effort(6e-7, per_fit=0.15, rounds="max_iter"),
    "xgboost": Effort(6e-7),
    "svm": Effort(0, 3e-9),
    "knn": Effort(0, 4e-11),
}
_STOCK = {
    name: effort
    for names, effort in {
        "Pipeline ColumnTransformer FeatureUnion TransformedTargetRegressor DummyRegressor DummyClassifier": Effort(0),
        """LinearRegression Ridge RidgeClassifier RidgeCV RidgeClassifierCV Lasso ElasticNet BayesianRidge GaussianNB
        BernoulliNB MultinomialNB LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis PLSRegression PCA
        StandardScaler MinMaxScaler MaxAbsScaler RobustScaler Normalizer SimpleImputer SelectKBest VarianceThreshold
        OneHotEncoder OrdinalEncoder""": Effort(1e-7, per_fit=2e-3),
        """LogisticRegression HuberRegressor PoissonRegressor GammaRegressor TweedieRegressor SGDRegressor
        SGDClassifier LinearSVC LinearSVR DecisionTreeRegressor DecisionTreeClassifier""": Effort(1e-6, per_fit=1e-2),
        """RandomForestRegressor RandomForestClassifier ExtraTreesRegressor ExtraTreesClassifier
        GradientBoostingRegressor GradientBoostingClassifier""": EFFORTS["forest"],
        "HistGradientBoostingRegressor HistGradientBoostingClassifier": EFFORTS["boosting"],
        "SVR SVC": EFFORTS["svm"],
        "KNeighborsRegressor KNeighborsClassifier": EFFORTS["knn"],
    }.items()
    for name in names.split()
}


def seems_small(settings: Fitting, chains: Sequence[Chain], arguments: Arguments) -> bool:
    """Before the table is read. `is_small` has the last word."""
    has_own_metric = arguments.metrics or ".py:" in (settings.metric or "")
    has_more_work = any(getattr(settings, name, None) for name in ("importance", "pooled"))
    if settings.fit_timeout or arguments.demonstration or has_own_metric or has_more_work:
        return False
    if not (shape := _shape_of(settings, arguments)):
        return False
    fits = 2
    if isinstance(settings, Cv):
        fits = settings.split_count if arguments.cv is None and not settings.splits_file else FOLDS
    return is_small(settings, chains, {shape[0]: fits}, shape[1])


def is_small(settings: Fitting, chains: Sequence[Chain], fits: Mapping[int, int], columns: int) -> bool:
    """`fits` counts one chain's by their number of training rows."""
    singles = settings.ensemble * (1 + settings.inner_folds * bool(settings.interval))
    searched = singles + settings.trials * settings.inner_folds * bool(settings.tune)
    seconds = sum(
        count * (searched if chain.learns else 1) * (_OUR_SECONDS + _seconds(stage, settings, rows, columns))
        for chain in chains
        for stage in chain.stages
        for rows, count in fits.items()
    )
    return seconds < CLUSTER_START_SECONDS


def needs_no_worker(manifest: Manifest) -> bool:
    """Whether a version's models may be loaded in this process."""
    return not manifest["needs_code"] and set(manifest["kinds"]) <= {*_ARRAYS_ALONE, "estimator"}


def is_small_prediction(manifest: Manifest, table: Any) -> bool:
    is_quick = manifest["kinds"] == ["dense"] or manifest["model"] in _LINEAR
    largest = _LARGEST_FILE if is_quick else _LARGEST_FILE_FOR_ANY_MODEL
    return set(manifest["kinds"]) <= _ARRAYS_ALONE and _cells_in(table) * _BYTES_IN_A_CELL <= largest


def _shape_of(settings: Fitting, arguments: Arguments) -> tuple[int, int] | None:
    if settings.data:
        is_short = (cells := _cells_in(settings.data)) * _BYTES_IN_A_CELL <= _LARGEST_FILE
        return (int(cells) // _USUAL_COLUMNS, _USUAL_COLUMNS) if is_short else None
    if hasattr(arguments.x, "dask") or not (shape := getattr(arguments.x, "shape", None)):
        return None
    return shape[0], math.prod(shape[1:])


def _cells_in(table: Any) -> float:
    """About. Infinite unless it is a file on this machine."""
    if not (isinstance(table, Path) and table.is_file()):
        return math.inf
    is_text = table.suffix.lower() in (".csv", ".tsv", ".txt")
    return table.stat().st_size / (_BYTES_IN_A_CELL if is_text else _PACKED_BYTES_IN_A_CELL)


def _seconds(stage: Stage, settings: Fitting, rows: int, columns: int) -> float:
    """That workers could save on one fit. Infinite for whatever must not run here."""
    if stage.source == "column":
        return 0
    if stage.is_builtin(*BAGGED):
        return _bag_seconds(stage, settings, rows, columns)
    if stage.is_builtin(*NETWORKS):
        return _network_seconds(stage, settings, rows, columns)
    return sum(
        _estimator_seconds(effort, params, rows, columns) if effort else math.inf for effort, params in _parts(stage)
    )


def _parts(stage: Stage) -> Iterator[tuple[Effort | None, Mapping[str, Any]]]:
    """The estimators in it, with their parameters."""
    if stage.source == "builtin" and stage.name != "xgboost":
        yield EFFORTS.get(stage.name), stage.params
    elif stage.source == "object" and b"cloudpickle" not in stage.payload and not stage.params:
        whole = pickle.loads(stage.payload)  # which this process has just pickled
        is_stock = type(whole).__module__.startswith("sklearn.")
        values = whole.get_params().values() if is_stock else ()
        for part in (whole, *(each for each in values if hasattr(each, "fit"))):
            is_stock = type(part).__module__.startswith("sklearn.")
            yield (_STOCK.get(type(part).__name__), part.get_params(deep=False)) if is_stock else (None, {})
    else:
        yield None, {}


def _estimator_seconds(effort: Effort, params: Mapping[str, Any], rows: int, columns: int) -> float:
    rounds = params.get(effort.rounds, 100)
    homes = (getattr(each, "__module__", "") or "" for each in params.values() if callable(each))
    has_other_code = not all(home.startswith(("sklearn.", "numpy", "builtins")) for home in homes)
    is_unusual = params.get("verbose") or params.get("n_jobs") not in (None, 1) or params.get("kernel", "rbf") != "rbf"
    if has_other_code or is_unusual or not isinstance(rounds, int):
        return math.inf
    return effort.seconds(rows, columns) * rounds / 100


def _bag_seconds(stage: Stage, settings: Fitting, rows: int, columns: int) -> float:
    if stage.params or not _is_native(settings):
        return math.inf
    products = (4 * columns + 2 * 64) * 64 + 230 * columns  # the embedding of a number takes as long as so many
    seconds = _training_seconds(stage, settings, rows, products) * (1 + _SHARE_FOR_TREES * stage.is_builtin(BLEND))
    return bagging_for(rows).used * (seconds + 3 * _OUR_SECONDS)


def _network_seconds(stage: Stage, settings: Fitting, rows: int, columns: int) -> float:
    hidden = stage.params.get("hidden", (64, 64))
    widths = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    is_dense = stage.params.get("activation", "relu") in tuple(KERAS_ACTIVATIONS)
    widths = [columns, *widths, stage.params.get("encoding", 8)]
    if not (is_dense and _is_native(settings)) or not all(isinstance(each, int) for each in widths):
        return math.inf
    products = sum(one * other for one, other in pairwise(widths)) * (1 + (stage.name == "autoencoder"))
    if 2 * products * settings.batch_size > MOST_PRODUCTS_IN_A_BATCH:  # with room for many outputs
        return math.inf
    return _training_seconds(stage, settings, rows, products)


def _is_native(settings: Fitting) -> bool:
    return settings.engine in ("auto", "native") and not settings.tune and not why_no_core()


def _training_seconds(stage: Stage, settings: Fitting, rows: int, products: int) -> float:
    training = training_for(stage, settings, rows)
    seconds = training.likely_epochs * rows * (6 * products / CPU_FLOPS + CPU_STEP_SECONDS / training.batch_size)
    return seconds / own_threads() * _SHARE_THAT_WORKERS_SAVE
