"""What an estimator does with the columns of its input, as far as its parts and their parameters tell."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.data.own_columns import TextForm
from pipeline.models.boosters import TEXT_FORMS, library_of
from pipeline.models.estimator_checks import parts_of
from pipeline.models.estimators import params_of, steps_of
from pipeline.models.fit_arguments import is_search, keys_in

_STOCK = {"sklearn", "imblearn", "cuml", "xgboost", "lightgbm", "catboost"}
# Parameters that name columns, or that have a value for each, with the aliases that LightGBM accepts.
_ABOUT_COLUMNS = {
    *("monotonic_cst", "interaction_cst", "categorical_features", "metric_params"),
    *("monotone_constraints", "interaction_constraints", "feature_types", "feature_weights", "enable_categorical"),
    *("mc", "monotone_constraint", "categorical_feature", "cat_feature", "categorical_column", "cat_column"),
    *("feature_contri", "feature_contrib", "fc", "fp", "feature_penalty", "max_bin_by_feature"),
    *("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled", "forcedsplits_filename", "forcedbins_filename"),
    *("cat_features", "text_features", "embedding_features", "ignored_features", "per_float_feature_quantization"),
    *("first_feature_use_penalties", "per_object_feature_penalties"),
}
_FOR_ALL_ALIKE = ("from_dtype", "pairwise", "no_interactions")
_IF_AN_ARRAY = ("length_scale", "knots", "n_bins")
# Our own estimators preprocess for themselves.
_READ_LABELS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "CategoricalNB", "SMOTEN", "MissingIndicator"}
_READ_LABELS |= {"Regressor", "Classifier"}
_READ_RAW = {"Binarizer", "BernoulliNB", "MultinomialNB", "ComplementNB", "TfidfTransformer", "NMF", "MiniBatchNMF"}
_READ_RAW |= {"LatentDirichletAllocation", "AdditiveChi2Sampler", "SkewedChi2Sampler", "VarianceThreshold"}
_FROM_ZERO = {"chi2", "box-cox", "canberra", "braycurtis", "cosine", "jaccard"}  # methods for which zero is special
_SCALERS = {"StandardScaler", "MinMaxScaler", "RobustScaler", "QuantileTransformer"}
_SCALERS_SWITCHES = ("with_mean", "with_std", "with_centering", "with_scaling")


def addresses_columns(estimator: Any, *, has_categories: bool) -> bool:
    """Whether it must get the table's own columns. The table `has_categories` if it declares some to be."""
    params = params_of(estimator)
    names = [name for name, value in params.items() if _is_set(value)] + list(keys_in(params.values()))
    if any(str(name).rpartition("__")[2] in _ABOUT_COLUMNS for name in names):
        return True
    if any("ColumnTransformer" in _kinds(part) for part in parts_of(estimator)):
        return True
    for name, value in params.items():
        if (name.endswith(_IF_AN_ARRAY) and np.ndim(value)) or (name.endswith("metric") and str(value) == "haversine"):
            return True
    if any(_kinds(part) & _READ_LABELS for part in _receivers(estimator) if not _is_own(part)):
        return True
    return has_categories and any(map(_knows_categories, _firsts(estimator)))


def needing_raw_values(estimator: Any) -> str:
    """The class of a part that goes by where zero is, by a column's spread or by a gap's code. Empty if none does."""
    parts = (part for part in _receivers(estimator) if not _is_own(part) and _reads_raw_values(part))
    return next((type(part).__name__ for part in parts), "")


def text_form(estimator: Any) -> TextForm:
    """That of a booster which gets the columns with no step before it."""
    forms = (TEXT_FORMS.get(library_of(part), "categories" * _knows_categories(part)) for part in _firsts(estimator))
    form: Any = next(filter(None, forms), "plain")
    return form


def own_code_in(estimator: Any, *, past_scalers: bool) -> list[Any]:
    """The parts whose use of their input is unknown. A scaler undoes our scaling, but not a change of order."""
    return [part for part in _receivers(estimator, _never if past_scalers else _standardises) if _is_own(part)]


def has_own_code(estimator: Any) -> bool:
    """In any part."""
    return any(map(_is_own, parts_of(estimator)))


def _is_own(part: Any) -> bool:
    package = type(part).__module__.partition(".")[0]
    if package not in _STOCK:
        return package != __name__.partition(".")[0]
    functions = (getattr(part, name, None) for name in ("kernel", "metric"))
    is_function = "FunctionTransformer" in _kinds(part) and part.func is not None
    return is_function or any(callable(each) and not hasattr(each, "get_params") for each in functions)


def _reads_raw_values(part: Any) -> bool:
    params = params_of(part)
    gap = params.get("missing_values", params.get("missing"))
    finds_gaps_by_value = isinstance(gap, int | float) and not np.isnan(gap)
    chosen = (params.get(name) for name in ("score_func", "method", "metric"))
    words = {str(getattr(each, "__name__", each)) for each in chosen}
    needs_zero = words & _FROM_ZERO or params.get("zero_as_missing") or params.get("fit_intercept") is False
    return bool(_kinds(part) & _READ_RAW or needs_zero or finds_gaps_by_value)


def _knows_categories(part: Any) -> bool:
    """By their dtype."""
    return library_of(part) == "lightgbm" or "BaseHistGradientBoosting" in _kinds(part)


def _standardises(step: Any) -> bool:
    """What follows such a step gets the same, whether or not we have."""
    return bool(_kinds(step) & _SCALERS) and all(getattr(step, name, True) for name in _SCALERS_SWITCHES)


def _never(step: Any) -> bool:
    return False


def _receivers(estimator: Any, is_last: Callable[[Any], bool] = _standardises) -> Iterator[Any]:
    """The parts that see the columns, as far as the step of each pipeline that `is_last`."""
    for _, step in steps_of(estimator):
        if step is None or isinstance(step, str):
            continue
        yield step
        for inner in _inside(step):
            yield from _receivers(inner, is_last)
        if is_last(step):
            return


def _firsts(estimator: Any) -> Iterator[Any]:
    return _receivers(estimator, lambda step: True)


def _inside(estimator: Any) -> Iterator[Any]:
    """Those to which it hands X, and any in a search's grid. A TransformedTargetRegressor's transformer gets y."""
    params = params_of(estimator).items()
    waiting = [value for name, value in params if "__" not in name and name != "transformer"]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "fit") and not isinstance(value, type):
            yield value


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, str) and value in _FOR_ALL_ALIKE)


def _kinds(part: Any) -> set[str]:
    return {kind.__name__ for kind in type(part).__mro__}


def pass_through(estimator: Any, places: list[int]) -> None:
    """Have a leading `ColumnTransformer` hand on these columns, if it would drop them."""
    first = steps_of(estimator.estimator if is_search(estimator) else estimator)[0][1]
    if hasattr(first, "transformers") and getattr(first, "remainder", None) == "drop":
        first.transformers = [*first.transformers, ("pooled groups", "passthrough", places)]
