"""Paired tests between models that were scored on the same splits."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pipeline.scoring.intervals import corrected_t, holm, number, widening

ALL_PAIRS_UP_TO = 10  # models


def compare(
    models: Sequence[str],
    metric: str,
    values: np.ndarray,
    n_train: np.ndarray,
    n_test: np.ndarray,
    *,
    of_interest: Collection[str],
) -> list[dict[str, Any]]:
    """Test each pair of rows of `values`, (models, splits), on the splits that both have. Differences are a − b.

    Among many models only the pairs with one `of_interest` are listed. The adjustment still counts every
    pair, because which model is of interest was decided by looking at them all.
    """
    if len(models) < 2:
        return []
    with np.errstate(invalid="ignore"):
        rows = [corrected_t(values[a] - values[a + 1 :], n_train[a], n_test[a]) for a in range(len(models) - 1)]
    count, difference, _, low, high, p = map(np.concatenate, zip(*rows, strict=True))
    figures = {"difference": difference, "low": low, "high": high, "p": p, "p_adjusted": holm(p)}
    margin = (high - difference) * widening(count, p, figures["p_adjusted"])
    figures |= {"low_adjusted": difference - margin, "high_adjusted": difference + margin}
    first, second = np.triu_indices(len(models), k=1)
    listed = np.array([len(models) <= ALL_PAIRS_UP_TO or model in of_interest for model in models])
    return [
        {"a": models[first[pair]], "b": models[second[pair]], "metric": metric}
        | {name: number(figure[pair]) for name, figure in figures.items()}
        | {"splits": int(count[pair])}
        for pair in np.flatnonzero((listed[first] | listed[second]) & (count > 0))
    ]
