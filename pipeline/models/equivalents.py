"""A user's unfitted cuML estimator as scikit-learn's, for the CPU. cuML's own conversion needs a GPU driver."""

from importlib import import_module
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.models import rapids
from pipeline.models.estimators import ESTIMATORS, construct, params_of

_WITHOUT_EFFECT = ("verbose", "output_type", "random_state", "copy", "copy_X", "algorithm", "solver")


class _Counterpart(NamedTuple):
    module: str  # of scikit-learn's class of the same name
    shared: tuple[str, ...]  # the parameters that mean the same there


_COUNTERPARTS = {
    "StandardScaler": _Counterpart("preprocessing", ("with_mean", "with_std")),
    "MinMaxScaler": _Counterpart("preprocessing", ("feature_range",)),
    "MaxAbsScaler": _Counterpart("preprocessing", ()),
    "RobustScaler": _Counterpart("preprocessing", ("with_centering", "with_scaling", "quantile_range")),
    "PolynomialFeatures": _Counterpart("preprocessing", ("degree", "interaction_only", "include_bias")),
    "OneHotEncoder": _Counterpart("preprocessing", ("drop", "sparse_output", "handle_unknown")),
    "SimpleImputer": _Counterpart("impute", ("strategy", "fill_value")),
    "PCA": _Counterpart("decomposition", ("n_components", "whiten")),
    "TruncatedSVD": _Counterpart("decomposition", ("n_components",)),
} | {
    path.partition(".")[2]: _Counterpart(path.partition(".")[0], (*entry.shared, "class_weight"))
    for entry in ESTIMATORS.values()
    for path in (entry.regression, entry.classification)
    if path and entry.shared
}


def cpu_obstacle(estimator: Any) -> str:
    """Why it needs a GPU; empty if it does not."""
    try:
        cpu_equivalent(estimator)
    except InputError as error:
        return str(error)
    return ""


def cpu_equivalent(estimator: Any) -> Any:
    """Also of a Pipeline or a search that has cuML's parts."""
    if rapids.is_cuml(estimator):
        return _counterpart(estimator)
    if not rapids.uses_cuml(estimator):
        return estimator
    from sklearn.base import clone

    parts = {name: _counterpart(part) for name, part in params_of(estimator).items() if rapids.is_cuml(part)}
    return clone(estimator).set_params(**parts)


def _counterpart(estimator: Any) -> Any:
    name, params = type(estimator).__name__, estimator.get_params()
    if (known := _COUNTERPARTS.get(name)) and type(estimator).__module__.startswith("cuml."):
        kind = getattr(import_module(f"sklearn.{known.module}"), name)
        defaults = type(estimator)().get_params()
        others = params.keys() - {*known.shared, *_WITHOUT_EFFECT}
        if all(repr(params[key]) == repr(defaults[key]) for key in others):
            carried = {*known.shared, "random_state"} & params.keys() & {*kind().get_params(), *{"C"} & params.keys()}
            return construct(kind, {key: params[key] for key in carried})
    raise InputError(
        f"cuML's {name} needs a GPU, and with these parameters it has no known equivalent on the CPU. "
        "Use scikit-learn's, or run `manyfit doctor` to see why there is no usable GPU."
    )
