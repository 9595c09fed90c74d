"""The order in which every engine shows a network its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


def row_orders(seed: int, rows: int) -> Iterator[np.ndarray]:
    """One permutation of the training rows for each epoch, without end."""
    generator = np.random.default_rng(seed)
    while True:
        yield generator.permutation(rows)


@dataclass(frozen=True)
class RowOrders:
    """`row_orders`, of which another process may have drawn the first. Reading them changes nothing."""

    drawn: np.ndarray  # (epochs, rows)
    state: Any  # of the generator, after those

    @classmethod
    def draw(cls, seed: int, rows: int, epochs: int = 0) -> Self:
        generator = np.random.default_rng(seed)
        drawn = np.empty((epochs, rows), np.min_scalar_type(rows))
        for order in drawn:
            order[:] = generator.permutation(rows)
        return cls(drawn, generator.bit_generator.state)

    def blocks(self, sizes: Iterable[int]) -> Iterator[np.ndarray]:
        """The orders from the first epoch on, this many epochs at a time."""
        generator, (_, rows), done = np.random.default_rng(0), self.drawn.shape, 0
        generator.bit_generator.state = self.state
        for size in sizes:
            ready = self.drawn[done : done + size]
            fresh = [generator.permutation(rows) for _ in range(size - len(ready))]
            yield np.vstack([ready, *fresh]) if fresh else ready
            done += size
