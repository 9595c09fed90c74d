"""A stored tree with a wrong index is refused as it is loaded. Followed, the index would lead out of bounds."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.multioutput import RegressorChain
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

from pipeline.models import portable
from pipeline.models.skops_files import from_skops, to_skops

X = np.c_[np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 4]
Y = X[:, 0] + 3 * (X[:, 2] == 1)
WIDENED = make_pipeline(PolynomialFeatures(), DecisionTreeRegressor())


def forest():
    return ensemble.RandomForestRegressor(2, random_state=0).fit(X, Y)


def boosting(**params):
    return ensemble.HistGradientBoostingRegressor(max_iter=2, **params).fit(X, Y)


def spoil(tree, field, value):
    state = tree.__getstate__()
    state["nodes"] = state["nodes"].copy()
    state["nodes"][field][0] = value
    tree.__setstate__(state)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ensemble.StackingRegressor([(name, WIDENED) for name in "abcd"], DecisionTreeRegressor()), Y),
        (ensemble.BaggingRegressor(WIDENED, 2, max_features=2), Y),
        (ensemble.GradientBoostingClassifier(n_estimators=2), X[:, 2]),
        (ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=[2]), Y),
        (RegressorChain(DecisionTreeRegressor()), np.c_[Y, Y]),
        (KNeighborsClassifier(algorithm="ball_tree"), X[:, 2]),
        (SVC(), X[:, 2]),
        (SVR(epsilon=100), Y),
    ],
    ids=lambda each: type(each).__name__,
)
def test_sound_estimators_load(model, y):
    model.fit(X, y)
    np.testing.assert_array_equal(from_skops(to_skops(model)).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**6), ("right_child", -5), ("left_child", 0), ("feature", 3), ("feature", -2)]
)
def test_a_trees_indices_are_checked_at_any_depth(field, value):
    model = forest()
    spoil(model.estimators_[1].tree_, field, value)
    with pytest.raises(ValueError, match=r"does not have|leads back"):
        from_skops(to_skops(make_pipeline("passthrough", model)))


def test_a_tree_may_not_be_wider_than_the_forest_that_checks_its_rows():
    model = forest()
    model.estimators_[0] = DecisionTreeRegressor().fit(np.c_[np.zeros((200, 50)), X], Y)
    with pytest.raises(ValueError, match="a column"):
        from_skops(to_skops(model))


@pytest.mark.parametrize(("field", "value"), [("left", 10**6), ("right", 0), ("feature_idx", 3), ("bitset_idx", 99)])
def test_a_boosted_trees_indices_are_checked(field, value):
    model = boosting(categorical_features=[2])
    model._predictors[1][0].nodes[field][0] = value
    with pytest.raises(ValueError, match=r"does not have|leads back"):
        from_skops(to_skops(model))


def test_a_tree_of_neighbours_is_checked():
    model = KNeighborsClassifier(algorithm="kd_tree").fit(X, X[:, 2])
    model._tree.get_arrays()[1][5] = 10**6
    with pytest.raises(ValueError, match="a row"):
        from_skops(to_skops(model))


@pytest.mark.parametrize("fitted", [forest, boosting])
@pytest.mark.parametrize("name", ["left", "right", "feature", "sizes"])
@pytest.mark.parametrize("wrong", [lambda sizes: -3, lambda sizes: sizes[0] + 1], ids=["negative", "just beyond"])
def test_our_own_arrays_are_checked(fitted, name, wrong):
    model = portable.from_estimator(fitted())
    model.arrays[name][0] = wrong(model.arrays["sizes"])
    with pytest.raises(ValueError, match=r"not have|leads back"):
        portable.from_arrays(model.about, model.arrays)
