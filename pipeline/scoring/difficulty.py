"""How large each row's error tends to be, learned so that no row has a say in its own difficulty."""

from typing import NamedTuple

import numpy as np

from pipeline.scoring.intervals import difficulty_model
from pipeline.training.boosting.grower import TreeSettings
from pipeline.training.boosting.losses import Spread
from pipeline.training.boosting.rounds import boost
from pipeline.training.core.library import why_no_core
from pipeline.training.spec import Replica, Rows

PARTS = 5
_TREES = TreeSettings(learning_rate=0.15, max_leaf_nodes=4, max_features=0.7, min_child_weight=15, l2_regularization=10)
_ROUNDS = 200
_FEWEST_ROWS, _MOST_ROWS = 100, 50_000  # to learn from
_STANDARD_ERRORS = 1.5  # by which it must beat one difficulty for all
_LEAST_ERROR = 0.02  # of their mean, so that no interval shrinks to nothing


class Difficulty(NamedTuple):
    trees: dict[str, np.ndarray]  # none, if all rows are alike
    of_rows: np.ndarray  # (rows, targets): by trees that neither learned from the row nor stopped on it


def learn_difficulty(clues: np.ndarray, errors: np.ndarray, parts: np.ndarray) -> Difficulty:
    """Each of the `parts` is judged by trees that stop on the next and learn from the rest. New rows get their mean."""
    even = Difficulty({}, np.ones_like(errors))
    if len(errors) < _FEWEST_ROWS or len(np.unique(parts)) < PARTS or not errors.any(axis=0).all() or why_no_core():
        return even
    errors = errors / errors.mean(axis=0)
    errors = errors.clip(_LEAST_ERROR, np.quantile(errors, 0.995, axis=0).clip(1))
    rows, models, logs = Rows(clues, errors), [], np.empty_like(errors)
    for part in range(PARTS):
        is_own, is_next = parts == part, parts == (part + 1) % PARTS
        replica = Replica(part, _thinned(rows, ~is_own & ~is_next), _thinned(rows, is_next))
        trees = boost(Spread, _TREES, _ROUNDS, replica, lambda: None).arrays | {"columns": np.array(clues.shape[1])}
        logs[is_own] = difficulty_model(trees).predict(clues[is_own]).reshape(-1, errors.shape[1])
        models.append(trees)
    gains = (errors / errors.mean(axis=0) + np.log(errors.mean(axis=0)) - errors * np.exp(-logs) - logs).mean(axis=1)
    is_real = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
    return Difficulty(_mean_of(models), np.exp(logs)) if is_real else even


def _thinned(rows: Rows, chosen: np.ndarray) -> Rows:
    places = np.flatnonzero(chosen)
    return rows.take(places[:: -(-len(places) // _MOST_ROWS)])


def _mean_of(models: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    whole = {"start": np.mean([each["start"] for each in models], axis=0), "columns": models[0]["columns"]}
    nodes = {name: np.concatenate([each[name] for each in models]) for name in models[0] if name not in whole}
    return nodes | whole | {"value": nodes["value"] / len(models)}
