"""A user's unfitted cuML estimator as scikit-learn's, for the CPU. cuML's own conversion needs a GPU driver."""

from importlib import import_module
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.models import rapids
from pipeline.models.estimators import ESTIMATORS, construct, params_of
from pipeline.models.fit_arguments import keys_in

_WITHOUT_EFFECT: tuple[str, ...] = ("verbose", "output_type", "random_state", "copy", "copy_X", "algorithm", "solver")
_WITHOUT_EFFECT += ("svd_solver", "n_streams", "max_batch_size")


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
    "SimpleImputer": _Counterpart("impute", ("strategy", "fill_value", "missing_values")),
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

    params = params_of(estimator)
    parts = {name: _counterpart(part) for name, part in params.items() if rapids.is_cuml(part)}
    _require_shared_grid(params)
    equivalent = clone(estimator).set_params(**parts)
    if rapids.uses_cuml(equivalent):
        raise _needs_gpu("estimator among a search's choices", "")
    return equivalent


def _counterpart(estimator: Any) -> Any:
    name, params = type(estimator).__name__, _parameters(estimator)
    if name not in _COUNTERPARTS or not type(estimator).__module__.startswith("cuml."):
        raise _needs_gpu(name, "")
    module, shared = _COUNTERPARTS[name]
    defaults = _parameters(type(estimator)())
    for key in sorted(params.keys() - {*shared, *_WITHOUT_EFFECT}):
        if repr(params[key]) != repr(defaults.get(key)):
            raise _needs_gpu(name, key)
    kind = getattr(import_module(f"sklearn.{module}"), name)
    accepted = kind().get_params()
    wanted = [key for key in (*shared, "random_state") if key in accepted or key == "C"]  # see `construct`
    carried = {key: params[key] for key in wanted if key in params}
    return kind(**carried) if carried.keys() <= accepted.keys() else construct(kind, carried)


def _parameters(estimator: Any) -> dict[str, Any]:
    """Some of cuML's classes leave a few out of `get_params`."""
    public = {name: value for name, value in vars(estimator).items() if name == name.strip("_")}
    return public | estimator.get_params()


def _require_shared_grid(params: dict[str, Any]) -> None:
    """A search may vary only those parameters of cuML's parts that mean the same on the CPU."""
    for key in map(str, keys_in(params.values())):
        path, _, name = f"estimator__{key}".rpartition("__")
        if rapids.is_cuml(part := params.get(path)) and name not in _COUNTERPARTS[type(part).__name__].shared:
            raise _needs_gpu(type(part).__name__, name)


def _needs_gpu(name: str, parameter: str) -> InputError:
    because = f"its {parameter} has" if parameter else "it has"
    return InputError(
        f"cuML's {name} needs a GPU, because {because} no known equivalent on the CPU. "
        "Use scikit-learn's, or run `manyfit doctor` to see why there is no usable GPU."
    )
