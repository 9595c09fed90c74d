"""A Keras learning-rate schedule as a table of rates for the core."""

from contextlib import suppress
from typing import Any

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.training.dense.graph import require
from pipeline.training.keras.signature import signature

_BLOCK = 1 << 13  # steps whose rates are worked out together
_COMPARED = [0, 1, 1000, _BLOCK - 1]

_blocks: LRUCache[tuple[str, int], np.ndarray] = LRUCache(256)


def schedule_of(optimizer: keras.Optimizer) -> Any:
    """None for a constant rate."""
    if isinstance(optimizer.learning_rate, keras.Variable):
        return None
    found = [
        each for each in vars(optimizer).values() if isinstance(each, keras.optimizers.schedules.LearningRateSchedule)
    ]
    require(len(found) == 1, "a function for its learning rate")
    return found[0]


class Rates:
    """A `Steps.schedule`. Fits whose schedules have the same signature share the work."""

    def __init__(self, schedule: Any, momentum: float) -> None:
        self._schedule, self._signature, self._momentum = schedule, signature(schedule), momentum

    def __call__(self, first: int, count: int) -> np.ndarray:
        blocks = map(self._block, range(first // _BLOCK, (first + count - 1) // _BLOCK + 1))
        rates = np.concatenate(list(blocks))[first % _BLOCK :][:count]
        return np.column_stack([rates, np.full(count, self._momentum)])

    def _block(self, number: int) -> np.ndarray:
        if (key := (self._signature, number)) not in _blocks:
            _blocks[key] = _rates_at(self._schedule, np.arange(number * _BLOCK, (number + 1) * _BLOCK))
        return _blocks[key]


def _rates_at(schedule: Any, steps: np.ndarray) -> np.ndarray:
    """Most schedules take all the steps at once. Any other is mapped over them, which takes a trace."""

    def at(steps: Any) -> np.ndarray:
        return keras.ops.convert_to_numpy(schedule(keras.ops.convert_to_tensor(steps)))

    expected = [at(step) for step in steps[_COMPARED]]
    for way in (at, lambda steps: keras.ops.vectorized_map(schedule, keras.ops.convert_to_tensor(steps))):
        with suppress(Exception):  # a branch on the step raises, in each backend's own way
            rates = keras.ops.convert_to_numpy(way(steps))
            if rates.shape == steps.shape and np.allclose(rates[_COMPARED], expected, 1e-5, 1e-9):
                return rates
    return np.array([at(step) for step in steps])
