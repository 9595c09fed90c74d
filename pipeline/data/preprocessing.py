"""Imputing, standardising and one-hot encoding, with statistics from a fit's training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.dataset import Features, Schema


@dataclass(frozen=True, eq=False)
class Statistics:
    """What one fit learned. Every fit with the same schema has arrays of the same shapes."""

    median: np.ndarray  # (numbers,)
    mean: np.ndarray  # (numbers + indicators,)
    scale: np.ndarray  # (numbers + indicators,)
    seen: np.ndarray  # (schema.width,) bool: a column that the training rows never filled stays zero


def learn_statistics(
    features: Features, schema: Schema, rows: np.ndarray, *, scale: bool, unscaled: Sequence[int] = ()
) -> Statistics:
    """What `SimpleImputer(strategy="median", add_indicator=True)`, `StandardScaler` and `OneHotEncoder` learn.

    The encoded columns `unscaled` stay as they are, like those that the schema marks as raw.
    """
    training = features.take(rows)
    gaps = np.isnan(training.numbers)
    median = _medians(training.numbers, gaps)
    filled = _filled(training.numbers, median, schema)
    mean, deviation = np.zeros(filled.shape[1]), np.ones(filled.shape[1])
    if scale:
        mean, deviation = filled.mean(axis=0), filled.std(axis=0)
        # Rounding leaves a constant column a tiny deviation, which would blow up any other value.
        deviation[deviation <= len(filled) * np.finfo(float).eps * np.abs(mean)] = 1.0
        kept = [*schema.unscaled, *unscaled]
        mean[kept], deviation[kept] = 0.0, 1.0
    seen = [~gaps.all(axis=0), gaps[:, schema.indicated].any(axis=0)]
    for codes, size in zip(training.codes.T, schema.category_sizes, strict=True):
        seen.append(np.bincount(codes + 1, minlength=size + 1)[1:] > 0)
    return Statistics(median, mean, deviation, np.concatenate(seen))


def preprocess(
    features: Features, schema: Schema, statistics: Statistics, rows: np.ndarray | None = None
) -> np.ndarray:
    """The model's input, of shape (rows, schema.width)."""
    chosen = features if rows is None else features.take(rows)
    encoded = np.zeros((len(chosen), schema.width))
    start = len(statistics.mean)
    encoded[:, :start] = (_filled(chosen.numbers, statistics.median, schema) - statistics.mean) / statistics.scale
    for codes, size in zip(chosen.codes.T, schema.category_sizes, strict=True):
        known = np.flatnonzero(codes >= 0)
        encoded[known, start + codes[known]] = 1
        start += size
    encoded[:, ~statistics.seen] = 0
    return encoded


def _medians(numbers: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Column medians without the gaps, and 0 for a column of nothing else. `np.nanmedian` is slower, and warns."""
    ordered = np.array(numbers.T, order="C")
    ordered.sort()  # NaN sorts last
    present, each = len(numbers) - gaps.sum(axis=0), np.arange(len(ordered))
    return np.nan_to_num((ordered[each, (present - 1) // 2] + ordered[each, present // 2]) / 2)


def _filled(numbers: np.ndarray, median: np.ndarray, schema: Schema) -> np.ndarray:
    gaps = np.isnan(numbers)
    filled = np.where(gaps, median, numbers) if gaps.any() else numbers
    return np.hstack([filled, gaps[:, schema.indicated]]) if schema.indicated else filled
