"""One fit, as a flow asks for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.hashing import digest
from pipeline.data.shuffling import Shuffling
from pipeline.data.splits import Sides

Params = Mapping[str, Any]  # STAGE.PARAM, epochs or batch_size, in place of the run's


@dataclass(frozen=True, eq=False)
class Fit:
    """Which chain to fit on which rows. With --ensemble, --interval or a bagged model, it takes several single fits."""

    chain: int  # its place in the experiment
    split: int
    by: str | None
    seed: int
    train: np.ndarray
    test: np.ndarray
    keep: bool = False  # send back the fitted chain, for a store
    members: Sequence[Params] = ()  # by default, as many as --ensemble says, which differ only in their seeds
    is_calibrated: bool = True  # it gets an interval, if the run has them
    shuffling: Shuffling | None = None  # also predict the test rows with each column shuffled
    is_bagged: bool = True  # it is fitted on inner folds, if its model is of that sort
    inner: Sides | None = None  # of such a single fit: those of `train` that it learns from, and stops on

    @property
    def params(self) -> Params:
        """Of a single fit."""
        return self.members[0] if self.members else {}

    def moved(self, to: Callable[[np.ndarray], np.ndarray]) -> "Fit":
        """With its rows numbered as in another shard."""
        train = to(self.train)
        if train is self.train:
            return self
        inner = self.inner and (to(self.inner[0]), to(self.inner[1]))
        return replace(self, train=train, test=to(self.test), inner=inner)

    def key(self, model: str) -> str:
        """Of a single fit in the table's positions. `model` is the digest of all that a model's fits share."""
        shuffling = self.shuffling and vars(self.shuffling)
        rows = self.train, self.test, *(self.inner or ())
        return digest(model, self.split, self.by, self.seed, *rows, self.params, shuffling)
