"""The order in which every engine shows a network its rows."""

from collections.abc import Iterator

import numpy as np


def row_orders(seed: int, rows: int) -> Iterator[np.ndarray]:
    """One permutation of the training rows for each epoch, without end."""
    generator = np.random.default_rng(seed)
    while True:
        yield generator.permutation(rows)
