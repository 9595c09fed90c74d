"""The trials of one chain's search: what `--tune` names, and for `auto` each built-in's own space."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.models.blends import LEARNER, is_for_learner
from pipeline.models.chain import BLEND, Chain
from pipeline.spec.settings import Fitting
from pipeline.spec.spaces import AUTO, TRAINING_SETTINGS, Dimension, Range, dimension_of, size_of

_STEPS_FOR_A_ROW, _STEPS = 10, (1_200, 10_000)  # of a built-in network's longest training, and their bounds
Point = dict[str, Any]  # for each name, a range's value or a place in a list. Unlike the values, it is always JSON


@dataclass(frozen=True)
class Space:
    dimensions: Mapping[str, Dimension]

    def __bool__(self) -> bool:
        return bool(self.dimensions)

    @property
    def size(self) -> float:
        return math.prod(map(size_of, self.dimensions.values()))

    def params(self, point: Point) -> dict[str, Any]:
        """A trial of `auto` is one learner, and has only that one's."""
        params = {name: self.value(name, point) for name in self.dimensions}
        return {name: each for name, each in params.items() if is_for_learner(name, params.get(LEARNER))}

    def value(self, name: str, point: Point) -> Any:
        return each[point[name]] if isinstance(each := self.dimensions[name], list) else point[name]

    def points(self) -> Iterator[Point]:
        """All of a finite space."""
        axes = [
            range(len(each)) if isinstance(each, list) else range(each.low, each.high + 1)
            for each in self.dimensions.values()
        ]
        return (dict(zip(self.dimensions, values, strict=True)) for values in itertools.product(*axes))

    def survey(self, most: int) -> Iterator[Point]:
        """A few points, among which are each list's values and each range's ends."""
        lengths = [len(each) for each in self.dimensions.values() if isinstance(each, list)]
        for place in range(min(max([2, *lengths]), most)):
            yield {
                name: place % len(each) if isinstance(each, list) else (each.low, each.high)[place % 2]
                for name, each in self.dimensions.items()
            }

    def draw(self, random: np.random.Generator) -> Point:
        return {name: _drawn(each, random.random()) for name, each in self.dimensions.items()}


def _drawn(dimension: Dimension, share: float) -> Any:
    if isinstance(dimension, list):
        return int(share * len(dimension))
    low, high = dimension.low, dimension.high + dimension.is_whole
    value = low ** (1 - share) * high**share if dimension.log else low + share * (high - low)
    return min(max(math.floor(value) if dimension.is_whole else value, dimension.low), dimension.high)


@dataclass(frozen=True)
class Extent:
    """What `auto` suits its ranges to. Where only the user's own ranges matter, the defaults serve."""

    rows: int = 1
    columns: int = 1
    unit: float = 1.0  # the power of ten nearest to the spread of the target, as a model sees it

    @classmethod
    def of(cls, dataset: Dataset, settings: Fitting, training_rows: Sequence[np.ndarray]) -> Self:
        """From each group's training rows."""
        spread = 0.0
        if AUTO in settings.tune and not dataset.schema.classes and not settings.scale_target:
            scaled = np.log1p if settings.log_target else np.asarray
            spread = float(np.median([scaled(dataset.y[rows]).std(axis=0).mean() for rows in training_rows]))
        unit = 10.0 ** round(math.log10(spread)) if 0 < spread < math.inf else 1.0
        return cls(int(np.median(list(map(len, training_rows)))), max(1, len(dataset.schema.features)), unit)


def space_of(chain: Chain, settings: Fitting, extent: Extent, *, has_epochs: bool) -> Space:
    """What the user has set or searches is left out of `auto`."""
    dimensions: dict[str, Dimension] = {}
    for index, stage in enumerate(chain.stages):
        if AUTO in settings.tune and stage.source == "builtin":
            own = _auto(stage.name, extent, is_standardised=settings.scale and not index)
            dimensions |= {
                name if name in TRAINING_SETTINGS else f"{stage.name}.{name}": each
                for name, each in own.items()
                if name not in stage.params and not (name in TRAINING_SETTINGS and settings.given(name))
            }
    stages = {stage.name for stage in chain.stages if stage.takes_params}
    for name, space in settings.tune.items():
        if has_epochs if name in TRAINING_SETTINGS else name != AUTO and name.partition(".")[0] in stages:
            dimensions[name] = dimension_of(space)
    return Space(dict(sorted(dimensions.items())))


def _auto(name: str, extent: Extent, *, is_standardised: bool) -> dict[str, Dimension]:
    """A network's length of training is counted in steps. An L1 penalty is in the target's unit; an L2 has none."""
    rows, unit = extent.rows, extent.unit
    gamma = Range(0.01 / extent.columns, 10 / extent.columns, log=True)  # on other input, its default adapts
    batch = int(np.clip(2 ** round(math.log2(math.sqrt(rows) * 1.5)), 16, 256))
    longest = max(40, int(np.clip(_STEPS_FOR_A_ROW * rows, *_STEPS)) // math.ceil(rows / batch))
    schedule: dict[str, Dimension] = {
        "epochs": Range(max(5, longest // 12), longest, log=True),
        "batch_size": [batch],
        "learning_rate": Range(5e-4, 1e-2, log=True),
        "activation": ["relu", "gelu", "tanh"],
    }
    tabular: dict[str, Dimension] = {
        "hidden": [[64, 64], [64, 64, 64], [128, 128], [128, 128, 128]],
        "activation": ["mish", "selu", "relu"],
        "learning_rate": Range(0.02, 0.3, log=True),
        "frequency": Range(0.2, 20.0, log=True),
        "sparsity": Range(0.01, 20.0, log=True),
    }
    trees: dict[str, Dimension] = {
        "max_leaf_nodes": Range(3, 64, log=True),
        "max_features": Range(0.1, 1.0, log=True),
        "min_child_weight": Range(0.1, 20.0, log=True),
        "l2_regularization": Range(0.3, 50.0, log=True),
    }
    spaces: dict[str, dict[str, Dimension]] = {
        BLEND: {
            "learner": ["tabular", "boosting"],
            **{f"tabular.{name}": each for name, each in tabular.items()},
            **{f"boosting.{name}": each for name, each in trees.items()},
        },
        "tabular": tabular,
        "mlp": {
            **schedule,
            "hidden": [[32], [128], [32, 32], [64, 64], [128, 64], [64, 64, 64]],
            "dropout": [0.0, 0.03, 0.1, 0.3],
        },
        "autoencoder": {**schedule, "hidden": [[32], [64], [64, 32]], "encoding": Range(2, 32, log=True)},
        "ridge": {"alpha": Range(1e-3, 1e4, log=True)},
        "lasso": {"alpha": Range(1e-5 * unit, unit, log=True)},
        "elasticnet": {"alpha": Range(1e-4 * min(unit, 1), 10 * min(unit, 10), log=True), "l1_ratio": Range(0.05, 1.0)},
        "logistic": {"C": Range(1e-3, 1e3, log=True)},
        "forest": {
            "n_estimators": [100, 200],
            "max_features": Range(0.15, 1.0),
            "min_samples_leaf": Range(1, 20, log=True),
        },
        "boosting": {
            "max_iter": Range(50, 800, log=True),
            "learning_rate": Range(0.02, 0.2, log=True),
            "max_leaf_nodes": Range(3, 64, log=True),
            "min_samples_leaf": Range(2, 50, log=True),
            "max_features": Range(0.3, 1.0),
        },
        "xgboost": {
            "n_estimators": Range(50, 1000, log=True),
            "learning_rate": Range(0.015, 0.2, log=True),
            "max_depth": Range(2, 8),
            "min_child_weight": Range(0.5, 20.0, log=True),
            "subsample": Range(0.5, 1.0),
            "colsample_bytree": Range(0.4, 1.0),
        },
        "svm": {"C": Range(0.1, 100.0, log=True), **({"gamma": gamma} if is_standardised else {})},
        "knn": {
            "n_neighbors": Range(1, int(np.clip(rows // 3, 2, 50)), log=True),
            "weights": ["uniform", "distance"],
        },
    }
    return spaces.get(name, {})
