"""Permutation importance: how much the headline metric worsens on held-out rows when one column is shuffled."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pipeline.data.shuffling import Shuffling
from pipeline.results import FitResult, combined
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.statistics import corrected_t


class Importance:
    def __init__(self, metrics: MetricSet) -> None:
        self._metrics = metrics
        self._columns: dict[str, Sequence[str]] = {}
        self._splits: dict[str, list[tuple[np.ndarray, int, int]]] = defaultdict(list)  # worsening, and the sizes

    def add(self, columns: Sequence[str], fits: Sequence[tuple[Shuffling, FitResult]]) -> None:
        """One split of one model. Its groups are scored together, and only if none has failed."""
        model = fits[0][1].model
        self._columns[model] = columns
        parts = [(how, result, result.prediction, result.shuffled) for how, result in fits]
        if not (parts := [part for part in parts if part[2] and part[3]]) or len(parts) < len(fits):
            return
        rows = np.concatenate([result.test[how.places] for how, result, _, _ in parts])
        intact = combined([plain.take(how.places) for how, _, plain, _ in parts if plain], np.concatenate)
        scores = np.empty((len(columns), fits[0][0].repeats))
        for column, repeat in np.ndindex(scores.shape):
            copies = [shuffled.take(how.copy(column, repeat)) for how, _, _, shuffled in parts if shuffled]
            scores[column, repeat] = self._metrics.headline_score(rows, combined(copies, np.concatenate))
        with np.errstate(invalid="ignore"):
            change = scores.mean(axis=1) - self._metrics.headline_score(rows, intact)
        n_train = sum(result.n_train for _, result in fits)
        n_test = sum(len(result.test) for _, result in fits)
        self._splits[model].append((-change if self._metrics.higher_is_better else change, n_train, n_test))

    def table(self, models: Sequence[str]) -> pd.DataFrame:
        """Each model's columns, the most important first, with corrected 95% intervals."""
        rows = []
        for model in filter(self._splits.__contains__, models):
            worsening, n_train, n_test = map(np.array, zip(*self._splits[model], strict=True))
            found = corrected_t(worsening.T + 0.0, n_train, n_test)
            for place in np.argsort(-found.mean, kind="stable"):
                rows.append(
                    (model, self._columns[model][place], found.mean[place], found.low[place], found.high[place])
                )
        return pd.DataFrame(rows, columns=["model", "column", "mean", "low", "high"])
