"""A finished fit, whichever engine made it."""

from collections import Counter
from dataclasses import dataclass, field

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.errors import RunError
from pipeline.results import Curve
from pipeline.training.applying import Applier

_CHECKS = 2  # of an owner's fits: one against other models' code, and one against its own other builds
_CHECKED_ROWS = 256  # JAX pads to this many, and a layer's random draws depend on the number

# Each compiled forward pass, and how many fits of each owner it has been checked on.
_appliers: LRUCache[tuple[str, str], tuple[Applier, Counter[str]]] = LRUCache(16)


@dataclass(frozen=True)
class Trained:
    weights: list[np.ndarray] = field(repr=False)  # as `model.get_weights()` orders them
    curve: Curve
    signature: str
    form: str
    _model: keras.Model = field(repr=False)  # this fit's own build, which may still hold its starting weights
    owner: str = ""  # as in `Network`

    def apply(self, x: np.ndarray) -> np.ndarray:
        return self._applier(x).apply(self.weights, x)

    def _applier(self, x: np.ndarray) -> Applier:
        """The forward pass that was compiled for this signature, once it is seen to give this model's own output."""
        key = self.signature, self.form
        shared, checks = _appliers.get(key, (None, Counter()))
        if shared and (not self.owner or checks[self.owner] >= _CHECKS or not len(x)):
            return shared
        own = Applier(self._model, self.form)
        if shared and self._agree(shared, own, np.resize(x[:_CHECKED_ROWS], (_CHECKED_ROWS, *x.shape[1:]))):
            checks[self.owner] += 1
            return shared
        _appliers[key] = own, Counter()
        return own

    def _agree(self, shared: Applier, own: Applier, x: np.ndarray) -> bool:
        expected = own.apply_eagerly(self.weights, x)
        tolerance = 1e-4 if self._model.compute_dtype in ("float32", "float64") else 3e-2
        size = np.nan_to_num(np.abs(expected), posinf=0).max()
        return np.allclose(shared.apply(self.weights, x), expected, tolerance, tolerance * size, equal_nan=True)

    def to_model(self) -> keras.Model:
        self._model.set_weights(self.weights)
        return self._model


def unless_diverged(trained: Trained) -> Trained | Exception:
    remedy = "Lower the learning rate, or scale the target with --scale-target."
    if not (finite := np.isfinite(trained.curve.loss)).all():
        return RunError(f"The loss stopped being finite (NaN or infinity) in epoch {finite.argmin() + 1}. {remedy}")
    if not all(np.isfinite(weight).all() for weight in trained.weights):
        return RunError(f"The weights stopped being finite (NaN or infinity). {remedy}")
    return trained


def forget_appliers() -> None:
    _appliers.clear()
