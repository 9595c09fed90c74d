"""The built-in estimators: one table that poses the same problem to scikit-learn and to cuML.

Parameters are named as scikit-learn names them. The driver reads this table, so it imports neither library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pipeline.base.messages import nearest
from pipeline.errors import InputError
from pipeline.spec.settings import Task


@dataclass(frozen=True)
class Entry:
    """One built-in. Class paths are the same under `sklearn` and `cuml`."""

    regression: str | None
    classification: str | None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # given to both, where their own defaults differ
    shared: tuple[str, ...] | None = None  # parameters that mean the same in cuML; None if it has no such model
    several_targets: bool = True  # in scikit-learn; otherwise one copy is fitted for each target
    several_targets_on_gpu: bool = False
    scales_target: bool = False
    library: str = "sklearn"  # one of another library has its own kind of stage, and a class's name for its path
    keywords: tuple[str, ...] = ()  # parameters that it takes, and does not list
    in_cuml: str = ""  # the class that solves the same problem there, if it has another name
    on_gpu: Mapping[str, Any] = field(default_factory=dict)  # parameters that cuML needs to solve the same problem
    for_quantiles: Mapping[str, Any] = field(default_factory=dict)  # those with which it predicts quantiles, if it can


_DESCENT = ("alpha", "fit_intercept", "max_iter", "tol", "selection")
_OF_OBJECTIVES = ("tweedie_variance_power", "quantile_alpha", "huber_slope")
_TREES = ("n_estimators", "max_depth", "max_features", "min_samples_leaf", "min_samples_split", "bootstrap")

ESTIMATORS = {
    "linear": Entry(
        "linear_model.LinearRegression",
        None,
        shared=("fit_intercept",),
        several_targets_on_gpu=True,
        in_cuml="linear_model.Ridge",  # its LinearRegression goes astray on collinear columns, such as one-hot ones
        on_gpu={"alpha": 0.0, "solver": "svd"},
    ),
    "ridge": Entry("linear_model.Ridge", None, shared=("alpha", "fit_intercept"), several_targets_on_gpu=True),
    "lasso": Entry("linear_model.Lasso", None, {"tol": 1e-4}, _DESCENT),
    "elasticnet": Entry("linear_model.ElasticNet", None, {"tol": 1e-4}, (*_DESCENT, "l1_ratio")),
    "logistic": Entry(
        None,
        "linear_model.LogisticRegression",
        {"max_iter": 1000},
        ("C", "fit_intercept", "max_iter", "tol"),
        keywords=("C",),
    ),
    "forest": Entry(
        "ensemble.RandomForestRegressor",
        "ensemble.RandomForestClassifier",
        {"max_depth": None},
        _TREES,
    ),
    "boosting": Entry(
        "ensemble.HistGradientBoostingRegressor",
        "ensemble.HistGradientBoostingClassifier",
        several_targets=False,
        for_quantiles={"loss": "quantile", "quantile": 0.5},
    ),
    "xgboost": Entry(
        "XGBRegressor",
        "XGBClassifier",
        library="xgboost",
        keywords=_OF_OBJECTIVES,
        for_quantiles={"objective": "reg:quantileerror"},
    ),
    "svm": Entry(
        "svm.SVR",
        "svm.SVC",
        {"cache_size": 200},  # cuML's own default, 1 GiB, could take a worker's whole budget
        ("C", "kernel", "degree", "gamma", "coef0", "tol", "epsilon", "cache_size"),
        several_targets=False,
        scales_target=True,  # its epsilon and C assume a target near unit scale
    ),
    "knn": Entry(
        "neighbors.KNeighborsRegressor",
        "neighbors.KNeighborsClassifier",
        shared=("n_neighbors", "weights"),  # cuML takes `p`, but its default metric ignores it
        several_targets_on_gpu=True,
    ),
    "baseline": Entry("dummy.DummyRegressor", "dummy.DummyClassifier"),
}


def package_of(name: str) -> str:
    """That fits a built-in other than a network."""
    library = ESTIMATORS[name].library if name in ESTIMATORS else "sklearn"
    return "scikit-learn" if library == "sklearn" else library


def params_of(estimator: Any) -> dict[str, Any]:
    """An estimator's parameters and those of its parts. An object of the user's own may have none."""
    return {} if isinstance(estimator, type) or not hasattr(estimator, "get_params") else estimator.get_params()


def steps_of(estimator: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The steps of any nest of pipelines, in order, each with the prefix of its parameters."""
    if not hasattr(estimator, "steps"):
        return [(prefix, estimator)]
    return [each for name, step in estimator.steps for each in steps_of(step, f"{prefix}{name}__")]


def class_path(name: str, task: Task) -> str:
    if path := getattr(ESTIMATORS[name], task):
        return path
    fitting = [other for other, entry in ESTIMATORS.items() if getattr(entry, task)]
    raise InputError(f"The model {name!r} cannot do {task}. Use auto, {', '.join(fitting)}, or change --task.")


def gpu_obstacle(name: str, params: Mapping[str, Any], task: Task, n_outputs: int) -> str:
    """Why cuML cannot stand in for scikit-learn here, or nothing if it can."""
    entry = ESTIMATORS[name]
    if entry.shared is None:
        return "cuML has no such model"
    if unshared := [key for key in params if key not in (*entry.shared, "class_weight", "random_state")]:
        return f"cuML has no equivalent of its parameter {unshared[0]!r}; leave that out to use the GPU"
    if task == "regression" and n_outputs > 1 and not entry.several_targets_on_gpu:
        return "cuML's version takes one target"
    if params.get("class_weight") == "balanced_subsample":
        return "cuML has no class_weight 'balanced_subsample'; use 'balanced' for the GPU"
    if name == "svm" and task == "classification" and n_outputs > 2:
        return "cuML's version cannot be converted to scikit-learn's with more than two classes"
    return ""


def make_estimator(
    name: str,
    params: Mapping[str, Any],
    task: Task,
    n_outputs: int,
    *,
    seed: int,
    gpu: bool,
    quantiles: Sequence[float] = (),
) -> Any:
    entry = ESTIMATORS[name]
    if quantiles and entry.for_quantiles:
        if fixed := sorted(params.keys() & {*entry.for_quantiles, "quantile", "quantile_alpha"}):
            raise InputError(f"--quantiles sets {name}.{fixed[0]}. Remove one.")
        params = {**params, **entry.for_quantiles} | ({"quantile_alpha": list(quantiles)} if name == "xgboost" else {})
    path = class_path(name, task)
    module, _, class_name = (f"cuml.{entry.in_cuml or path}" if gpu else f"{entry.library}.{path}").rpartition(".")
    if not find_spec(entry.library):
        raise InputError(
            f"The model {name} needs its library. Run `pip install {entry.library}` wherever the workers run."
        )
    kind = getattr(import_module(module), class_name)
    accepted = kind().get_params() | dict.fromkeys(entry.keywords)
    chosen = {**entry.defaults, **(entry.on_gpu if gpu else {}), **params}
    if gpu and "random_state" not in accepted:
        chosen.pop("random_state", None)
    if unknown := [key for key in chosen if key not in accepted]:
        raise InputError(f"{name} has no parameter {unknown[0]!r}. {nearest(unknown[0], accepted)}")
    extra = {"random_state": seed, "output_type": "numpy"}
    estimator = construct(kind, {key: value for key, value in extra.items() if key in accepted} | chosen)
    if quantiles and name == "boosting":
        return import_module("pipeline.models.each_quantile").EachQuantile(estimator, quantiles)
    if task == "regression" and n_outputs > 1 and not entry.several_targets:
        return import_module("sklearn.multioutput").MultiOutputRegressor(estimator)
    return estimator


def construct(kind: Any, params: dict[str, Any]) -> Any:
    """scikit-learn 1.10 replaces LogisticRegression's C, which cuML keeps, by alpha = 1 / C. Ours is C with either."""
    renamed = kind.__name__ == "LogisticRegression" and "alpha" in kind().get_params()
    if renamed and "alpha" not in params and isinstance(params.get("C"), int | float) and params["C"] > 0:
        params["alpha"] = 1 / params.pop("C")
    return kind(**params)
