"""An estimator that picks its columns by name, and so is given the table's own."""

from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import TargetEncoder


def by_name() -> Pipeline:
    """Shops become their mean sales, and the other numbers pass."""
    columns = make_column_transformer(
        (TargetEncoder(target_type="continuous"), ["shop"]),
        ("passthrough", make_column_selector(dtype_include="number")),
    )
    return make_pipeline(columns, HistGradientBoostingRegressor(max_iter=50))
