"""Whether a fast engine's few steps differ from the plain ones by rounding alone.

Rounding can move a variable far: Adam magnifies the noise that is all the gradient of a bias before BatchNorm. So the
engine also runs from two starts nudged by about a rounding error, and each variable is allowed a multiple of the
spread that this causes.
"""

import numpy as np

CHECKED_EPOCHS = 2
_NUDGE = 1e-6  # some ten roundings of a float32
_SHARE_OF_CHANGE = 3e-3


def nudge(value: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.asarray(value * (1 + _NUDGE * generator.standard_normal(value.shape)), value.dtype)


def ends_alike(before: np.ndarray, wanted: np.ndarray, found: np.ndarray, *nudged: np.ndarray) -> bool:
    if not np.isfinite(wanted).all():  # a sample that diverges must do so on both; its fit will say so
        return not np.isfinite(found).all()
    if any(value.shape != wanted.shape for value in (found, *nudged)):
        return False
    if wanted.dtype.kind in "iub":
        return np.array_equal(wanted, found)
    spread = max(_length(other - found) for other in nudged)
    allowed = _SHARE_OF_CHANGE * _length(wanted - before) + 10 * spread + _NUDGE * _length(wanted)
    return _length(found - wanted) <= allowed


def _length(array: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(array, np.float64).ravel()))
