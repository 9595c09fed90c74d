"""Forests and boosted trees: the nodes of all trees end to end, each tree's numbered from its root."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.models.indices import check_tree
from pipeline.models.portable.base import Portable, Unsupported, likeliest, softmax, squeezed

_WALKS = 32_768  # of one row down one tree, at once: few enough to stay in the processor's cache
_STEPS = 4  # between two looks for the walks that have ended
_WALKED = ("feature", "threshold", "left", "right", "gaps_go_left", "value")

# Our name for each field of a node, with its type and scikit-learn's name. The last few only describe it, for exports.
Fields = Mapping[str, tuple[str, str]]
_FOREST: Fields = {
    "feature": ("i4", "feature"),
    "threshold": ("f8", "threshold"),
    "left": ("i4", "left_child"),
    "right": ("i4", "right_child"),
    "gaps_go_left": ("?", "missing_go_to_left"),
    "rows": ("i4", "n_node_samples"),
    "weight": ("f4", "weighted_n_node_samples"),
    "impurity": ("f4", "impurity"),
}
_BOOSTING: Fields = {
    "feature": ("i4", "feature_idx"),
    "threshold": ("f8", "num_threshold"),
    "left": ("i4", "left"),
    "right": ("i4", "right"),
    "gaps_go_left": ("?", "missing_go_to_left"),
    "rows": ("i4", "count"),
    "gain": ("f4", "gain"),
    "depth": ("i4", "depth"),
}


class _Trees(Portable):
    """A row goes left if its value is at most the threshold. A node whose `left` is not above zero is a leaf."""

    def __init__(self, about: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(about, arrays)
        sizes, left, right = arrays["sizes"], arrays["left"], arrays["right"]
        if not len(sizes) or sizes.min() < 1 or {len(arrays[name]) for name in _WALKED} != {sizes.sum()}:
            raise ValueError("its trees do not have the nodes that it counts")
        roots = np.repeat(self._roots, sizes)
        check_tree(left + roots, right + roots, arrays["feature"], left > 0, about["features"])
        if (np.maximum(left, right) >= np.repeat(sizes, sizes)).any() or left.min() < -1:
            raise ValueError("it names a node that it does not have")

    def _leaves(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """For a piece of the rows at a time: (rows, trees), the node in which each ends."""
        if x.shape[1] != self.about["features"]:
            raise ValueError(f"it takes {self.about['features']} columns, not {x.shape[1]}")
        step = max(1, _WALKS // len(self._roots))
        for start in range(0, len(x), step):
            yield self._walk(np.ascontiguousarray(x[start : start + step], float))

    def _walk(self, x: np.ndarray) -> np.ndarray:
        features, children, is_inner = self._routes
        nodes = np.tile(self._roots, len(x))
        offsets = np.repeat(np.arange(len(x)) * x.shape[1], len(self._roots))
        walks, ends, has_gaps = np.arange(len(nodes)), nodes.copy(), np.isnan(x).any()
        while len(walks):
            for _ in range(_STEPS):
                values = x.take(offsets + features.take(nodes))
                goes_right = values > self.arrays["threshold"].take(nodes)
                if has_gaps:
                    goes_right |= np.isnan(values) & ~self.arrays["gaps_go_left"].take(nodes)
                nodes = children.take(2 * nodes + goes_right)
            ends[walks] = nodes
            going = np.flatnonzero(is_inner.take(nodes))
            walks, nodes, offsets = walks.take(going), nodes.take(going), offsets.take(going)
        return ends.reshape(len(x), -1)

    @cached_property
    def _roots(self) -> np.ndarray:
        return np.cumsum(self.arrays["sizes"]) - self.arrays["sizes"]

    @cached_property
    def _routes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node's feature, its two children side by side, and whether it has any. A leaf leads to itself."""
        is_inner, own = self.arrays["left"] > 0, np.arange(len(self.arrays["left"]))
        within = np.column_stack([self.arrays["left"], self.arrays["right"]])
        children = np.where(
            is_inner[:, None], within + np.repeat(self._roots, self.arrays["sizes"])[:, None], own[:, None]
        )
        return np.where(is_inner, self.arrays["feature"], 0).astype(np.intp), children.ravel(), is_inner

    def _nodes(self, fields: Fields, dtype: np.dtype) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each tree's, as scikit-learn's records, and their values."""
        nodes = np.zeros(len(self.arrays["left"]), dtype)
        for name, (_, theirs) in fields.items():
            nodes[theirs] = self.arrays[name]
        return zip(np.split(nodes, self._roots[1:]), np.split(self.arrays["value"], self._roots[1:]), strict=True)


def _columns(trees: Sequence[np.ndarray], fields: Fields) -> dict[str, np.ndarray]:
    nodes = np.concatenate(trees)
    with np.errstate(over="ignore"):
        columns = {name: nodes[theirs].astype(dtype) for name, (dtype, theirs) in fields.items()}
    return columns | {"sizes": np.array(list(map(len, trees)), np.int64)}


class ForestRegressor(_Trees):
    name = "forest"

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        states = [each.tree_.__getstate__() for each in estimator.estimators_]
        values = np.concatenate([state["values"] for state in states])
        arrays = _columns([state["nodes"] for state in states], _FOREST) | {"value": values.reshape(len(values), -1)}
        return {"depths": [int(state["max_depth"]) for state in states]}, arrays

    def predict(self, x: np.ndarray) -> np.ndarray:
        return squeezed(self._mean(x, self.arrays["value"]))

    def restore(self, blank: Any) -> Any:
        outputs = self.arrays["value"].shape[1]
        fitted = self._fitted_on_anything(blank, outputs, n_estimators=1)
        [example], fitted.estimators_ = fitted.estimators_, []
        tree_class, arguments, state = example.tree_.__reduce__()
        for (nodes, values), depth in zip(
            self._nodes(_FOREST, state["nodes"].dtype), self.about["depths"], strict=True
        ):
            own = {"nodes": nodes, "values": values.reshape(-1, *state["values"].shape[1:])}
            tree = copy.copy(example)
            tree.tree_ = tree_class(*arguments)  # one that has nodes already would not make room for more
            tree.tree_.__setstate__(state | own | {"node_count": len(nodes), "max_depth": depth})
            fitted.estimators_.append(tree)
        return fitted

    def _mean(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Its thresholds lie between numbers of single precision."""
        with np.errstate(over="ignore"):
            pieces = self._leaves(np.asarray(x, np.float32))
        return np.vstack([values.take(leaves.T, axis=0).sum(axis=0) for leaves in pieces]) / len(self._roots)


class ForestClassifier(ForestRegressor):
    name = "forest's classes"

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self._mean(x, self._shares)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(x).argmax(axis=1)]

    @cached_property
    def _shares(self) -> np.ndarray:
        """cuML's trees, and those of older scikit-learns, hold counts."""
        totals = self.arrays["value"].sum(axis=1, keepdims=True)
        return self.arrays["value"] / np.where(np.isclose(totals, 1) | (totals == 0), 1, totals)


class BoostingRegressor(_Trees):
    """Each round has a tree for each of `start`."""

    name = "boosting"

    @classmethod
    def parts_of(cls, estimator: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        trees = [tree.nodes for one_round in estimator._predictors for tree in one_round]
        if estimator._preprocessor is not None or not isinstance(estimator.loss, str):
            raise Unsupported("it has categorical features, or a loss of your own")
        arrays = _columns(trees, _BOOSTING) | {"value": np.concatenate([nodes["value"] for nodes in trees])}
        return {"loss": estimator.loss}, arrays | {"start": np.ravel(estimator._baseline_prediction)}

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.exp(self._sums(x)) if self.about["loss"] in ("poisson", "gamma") else self._sums(x)

    def restore(self, blank: Any) -> Any:
        loss = {name: value for name, value in blank.get_params().items() if name in ("loss", "quantile")}
        fitted, trees = self._fitted_on_anything(blank, max_iter=1, **loss), []
        example, count = fitted._predictors[0][0], len(self.arrays["start"])
        for nodes, values in self._nodes(_BOOSTING, example.nodes.dtype):
            nodes["value"], nodes["is_leaf"] = values, nodes["left"] == 0
            trees.append(copy.copy(example))
            trees[-1].nodes = nodes
        fitted._predictors = [trees[start : start + count] for start in range(0, len(trees), count)]
        fitted._baseline_prediction = self.arrays["start"][None]
        return fitted

    def _sums(self, x: np.ndarray) -> np.ndarray:
        start, values = self.arrays["start"], self.arrays["value"]
        sums = [values.take(leaves).reshape(len(leaves), -1, len(start)).sum(axis=1) for leaves in self._leaves(x)]
        return squeezed(np.vstack(sums) + start)


class BoostingClassifier(BoostingRegressor):
    name = "boosting's classes"

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        return self._sums(x)

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return softmax(self._sums(x))

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[likeliest(self._sums(x))]
