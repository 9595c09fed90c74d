"""A finished fit, whichever engine made it."""

from dataclasses import dataclass, field

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.errors import RunError
from pipeline.results import Curve
from pipeline.training.applying import Applier

_appliers: LRUCache[tuple[str, str], Applier] = LRUCache(16)


@dataclass(frozen=True)
class Trained:
    weights: list[np.ndarray] = field(repr=False)  # as `model.get_weights()` orders them
    curve: Curve
    signature: str
    form: str
    _model: keras.Model = field(repr=False)  # this fit's own build, which may still hold its starting weights

    def apply(self, x: np.ndarray) -> np.ndarray:
        key = self.signature, self.form
        if key not in _appliers:
            _appliers[key] = Applier(self._model, self.form)
        return _appliers[key].apply(self.weights, x)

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
