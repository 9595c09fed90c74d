"""Checking the indices in a loaded estimator. scikit-learn's compiled code follows them wherever they lead."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np


def check_range(indices: np.ndarray, size: float, what: str) -> None:
    if indices.size and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= size):
        raise ValueError(f"it names {what} that it does not have")


def check_tree(left: np.ndarray, right: np.ndarray, feature: np.ndarray, is_inner: np.ndarray, width: float) -> None:
    """Children come after their parent, so every walk ends."""
    check_range(np.zeros(1, int), len(left), "a root")
    parents = np.flatnonzero(is_inner)
    for children in (left[parents], right[parents]):
        check_range(children, len(left), "a node")
        if (children <= parents).any():
            raise ValueError("a tree leads back to its own nodes")
    check_range(feature[parents], width, "a column")


def check_estimator(estimator: Any) -> None:
    """Raises ValueError if a tree, or the like, anywhere inside it would be read out of bounds."""
    pending: list[tuple[Any, float]] = [(estimator, math.inf)]
    seen = set()
    while pending:
        thing, width = pending.pop()
        if (id(thing), width) in seen:
            continue
        seen.add((id(thing), width))
        kinds = {kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith(("sklearn.", "scipy."))}
        for kind in kinds & _CHECKS.keys():
            _CHECKS[kind](thing, width)
        if kinds & _TREE_HOLDERS:  # they check the rows' width once, for all their trees
            width = min(width, getattr(thing, "n_features_in_", 0))
        elif hasattr(thing, "__dict__"):
            width = math.inf
        pending += [(part, width) for part in _parts(thing)]


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, dict):
        yield from thing.values()
    elif isinstance(thing, list | tuple | set):
        yield from thing
    elif isinstance(thing, np.ndarray):
        yield from thing.flat if thing.dtype == object else ()
    if hasattr(thing, "__dict__") and not isinstance(thing, type):
        yield from vars(thing).values()


def _check_tree(tree: Any, width: float) -> None:
    check_range(np.array([tree.node_count - 1]), tree.capacity, "a node")
    left = tree.children_left
    check_tree(left, tree.children_right, tree.feature, left != -1, min(width, tree.n_features))


def _check_predictor(predictor: Any, width: float) -> None:
    nodes = predictor.nodes
    is_inner = nodes["is_leaf"] == 0
    check_tree(nodes["left"], nodes["right"], nodes["feature_idx"], is_inner, width)
    categorical = nodes[is_inner & (nodes["is_categorical"] != 0)]
    for bitsets in (predictor.raw_left_cat_bitsets, predictor.binned_left_cat_bitsets):
        check_range(categorical["bitset_idx"], len(bitsets) if bitsets.shape[1:] == (8,) else 0, "a set of categories")


def _check_boosting(boosting: Any, width: float) -> None:
    """A split on categories also looks up those that are known, by its column."""
    is_categorical = getattr(getattr(boosting, "_bin_mapper", None), "is_categorical_", np.zeros(0))
    for predictor in (each for one_round in getattr(boosting, "_predictors", ()) for each in one_round):
        nodes = predictor.nodes
        columns = nodes["feature_idx"][(nodes["is_leaf"] == 0) & (nodes["is_categorical"] != 0)]
        if not np.isin(columns, np.flatnonzero(is_categorical)).all():
            raise ValueError("it names a column of categories that it does not have")


def _check_neighbours(tree: Any, width: float) -> None:
    rows, order, nodes, _ = tree.get_arrays()
    check_range(order, len(rows), "a row")
    check_range(np.concatenate([nodes["idx_start"], nodes["idx_end"]]), len(order) + 1, "a row")
    check_range(2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2, len(nodes), "a node")


def _check_svm(svm: Any, width: float) -> None:
    """scikit-learn itself checks only that the counts add up."""
    if hasattr(svm, "_dual_coef_"):
        check_range(svm._n_support, svm._dual_coef_.shape[1] + 1, "a support vector")
        check_range(np.arange(len(svm.support_)), svm._dual_coef_.shape[1], "a support vector")


def _check_sparse(matrix: Any, width: float) -> None:
    matrix.check_format(full_check=True)


_TREE_HOLDERS = {"BaseDecisionTree", "BaseEnsemble", "BaseHistGradientBoosting"}
_CHECKS = {
    "Tree": _check_tree,
    "TreePredictor": _check_predictor,
    "BaseHistGradientBoosting": _check_boosting,
    "KDTree": _check_neighbours,
    "BallTree": _check_neighbours,
    "BaseLibSVM": _check_svm,
    "_cs_matrix": _check_sparse,
}
