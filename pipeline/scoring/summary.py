"""Collecting the scores of a run's fits, and summing them up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.errors import InputError
from pipeline.results import FitResult, Prediction
from pipeline.scoring.comparisons import compare
from pipeline.scoring.groups import describe_groups, flattery_warnings
from pipeline.scoring.intervals import corrected_t, number
from pipeline.scoring.metrics import BASELINE, metric_names, score
from pipeline.scoring.verdict import best_model, verdict
from pipeline.scoring.wording import listing

SplitKind = Literal["random", "kfold", "file", "grouped", "time", "custom"]
Metric = Callable[[np.ndarray, np.ndarray], float]
KEY_COLUMNS = ("model", "split", "by", "error")


class _Fit(NamedTuple):
    scores: np.ndarray  # one for each metric
    error: str
    engine: str | None
    reused: bool


class _Split(NamedTuple):
    scores: np.ndarray  # with groups: of all their test rows together
    n_train: int
    n_test: int


class Scoreboard:
    """Scores fits as they arrive, in any order, and keeps nothing of them but their scores.

    With groups, a split's predictions wait until those of all `groups` have come, to be scored together.
    """

    def __init__(
        self,
        dataset: Dataset,
        models: Sequence[str],
        *,
        split_kind: SplitKind,
        metric: str,
        grids: Mapping[str, Sequence[str]] = {},
        custom: Mapping[str, Metric] = {},
        groups: int | None = None,
    ) -> None:
        built_in = metric_names(dataset.schema)
        if taken := [name for name in custom if name in (*built_in, *KEY_COLUMNS)]:
            raise InputError(f"The scores already have a column {taken[0]!r}. Give your metric another name.")
        if metric not in built_in:
            raise InputError(f"Models cannot be ranked by {metric!r}. Choose from {', '.join(built_in)}.")
        self._dataset, self._models, self._metric = dataset, list(models), metric
        self._split_kind, self._grids, self._custom, self._groups = split_kind, grids, custom, groups
        self._names = [*built_in, *custom]
        self._undefined = np.full(len(self._names), np.nan)
        self._fits: dict[str, dict[tuple[str, int], _Fit]] = {model: {} for model in models}
        self._splits: dict[str, dict[int, _Split]] = {model: {} for model in models}
        self._waiting: dict[tuple[str, int], list[FitResult]] = defaultdict(list)

    def add(self, result: FitResult) -> None:
        scores = self._undefined if result.prediction is None else self._score(result.test, result.prediction)
        fit = _Fit(scores, result.error, result.engine, result.reused)
        self._fits[result.model][result.by or "", result.split] = fit
        if self._dataset.schema.by is None:
            self._splits[result.model][result.split] = _Split(scores, result.n_train, len(result.test))
            return
        waiting = self._waiting[result.model, result.split]
        waiting.append(result)
        if len(waiting) == self._groups:
            self._pool(self._waiting.pop((result.model, result.split)))

    def scores(self) -> pd.DataFrame:
        """One row for each fit."""
        fits = [(model, key, fit) for model in self._models for key, fit in sorted(self._fits[model].items())]
        keys = pd.DataFrame([(model, split, by, fit.error) for model, (by, split), fit in fits], columns=KEY_COLUMNS)
        values = np.array([fit.scores for _, _, fit in fits]).reshape(-1, len(self._names))
        table = keys.join(pd.DataFrame(values, columns=self._names))
        return table.drop(columns="by") if self._dataset.schema.by is None else table

    def summarise(self) -> dict[str, Any]:
        """The run's figures and what they amount to, as strict JSON."""
        for waiting in self._waiting.values():  # splits that some groups were too small to take part in
            self._pool(waiting)
        values, n_train, n_test = self._by_split()
        models = {name: self._describe(name, values[i], n_train[i], n_test[i]) for i, name in enumerate(self._models)}
        headline = values[:, self._names.index(self._metric)]
        best = best_model(models, self._metric)
        validated = self._split_kind in ("random", "kfold", "file")
        summary: dict[str, Any] = {
            "task": self._dataset.schema.task,
            "rows": len(self._dataset.y),
            "splits": values.shape[-1],
            "interval": "corrected-t" if validated else "corrected-t-unvalidated",
            "metric": self._metric,
            "best": best,
            "models": models,
            "comparisons": compare(
                self._models, self._metric, headline, n_train, n_test, of_interest={best or BASELINE, BASELINE}
            ),
            "warnings": self._gaps(headline),
        }
        if self._dataset.schema.positive is not None:
            summary["positive"] = self._dataset.schema.classes[self._dataset.schema.positive]
        if self._dataset.schema.by is not None:
            summary["groups"] = describe_groups(self.scores(), summary)
            summary["warnings"] += flattery_warnings(summary)
        return summary | {"verdict": verdict(summary, self._dataset, self._grids)}

    def _score(self, test: np.ndarray, prediction: Prediction) -> np.ndarray:
        actual = self._dataset.y[test]
        scores = list(score(self._dataset.schema, actual, prediction).values())
        for name, metric in self._custom.items():
            try:
                scores.append(float(metric(self._as_given(actual), self._as_given(prediction.values))))
            except Exception as error:
                raise InputError(
                    f"The metric {name!r} failed ({type(error).__name__}: {error}). "
                    "It must take (y_true, y_pred) and return one number."
                ) from error
        return np.array(scores)

    def _as_given(self, values: np.ndarray) -> np.ndarray:
        """A copy of targets or predictions in the form that scikit-learn hands to a metric."""
        if self._dataset.schema.task == "classification":
            labels = self._dataset.labels
            return np.asarray(self._dataset.schema.classes if labels is None else labels)[values]
        return values.flatten() if len(self._dataset.schema.targets) == 1 else values.copy()

    def _pool(self, results: list[FitResult]) -> None:
        """Score one split's groups together. If any failed there is no figure: it may be the hard one."""
        results = sorted(results, key=lambda result: result.by or "")
        test = np.concatenate([result.test for result in results])
        predictions = [result.prediction for result in results if result.prediction is not None]
        scores = self._score(test, _joined(predictions)) if len(predictions) == len(results) else self._undefined
        n_train = sum(result.n_train for result in results)
        self._splits[results[0].model][results[0].split] = _Split(scores, n_train, len(test))

    def _by_split(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores, (models, metrics, splits), and the training and test sizes, (models, splits)."""
        numbers = sorted({split for splits in self._splits.values() for split in splits})
        values = np.full((len(self._models), len(self._names), len(numbers)), np.nan)
        n_train, n_test = np.zeros((2, len(self._models), len(numbers)))
        for row, model in enumerate(self._models):
            for column, split in enumerate(numbers):
                if split in self._splits[model]:
                    values[row, :, column], n_train[row, column], n_test[row, column] = self._splits[model][split]
        return values, n_train, n_test

    def _describe(self, model: str, values: np.ndarray, n_train: np.ndarray, n_test: np.ndarray) -> dict[str, Any]:
        fits = self._fits[model].values()
        estimate = corrected_t(values, n_train, n_test)._asdict()
        engines = _commonest_first(Counter(fit.engine for fit in fits if fit.engine))
        errors = _commonest_first(Counter(fit.error for fit in fits if fit.error))
        return {
            "engine": engines[0][0] if engines else None,
            "engines": dict(engines),
            "fits": len(fits),
            "reused": sum(fit.reused for fit in fits),
            "failed": sum(count for _, count in errors),
            "metrics": {
                name: {figure: number(estimate[figure][index]) for figure in ("mean", "std", "low", "high")}
                for index, name in enumerate(self._names)
            },
            "errors": [{"message": message, "count": count} for message, count in errors],
        }

    def _gaps(self, headline: np.ndarray) -> list[str]:
        """Warnings about headline figures that rest on fewer splits than were run."""
        gaps: dict[str, list[str]] = defaultdict(list)
        total = headline.shape[1]
        for model, missing in zip(self._models, np.isnan(headline).sum(axis=1), strict=True):
            failed = len({split for (_, split), fit in self._fits[model].items() if fit.error})
            if failed and self._dataset.schema.by is not None:
                gaps[
                    f"a group's fit failed in {failed} of {total} splits, which the pooled figures leave out whole: "
                    "without that group they could flatter"
                ].append(model)
            elif 0 < failed < total:
                gaps[f"{failed} of {total} splits failed, so the figures cover the rest and may flatter"].append(model)
            if missing > failed:
                gaps[
                    f"{self._metric} is undefined in {missing - failed} of {total} splits, which its figures leave "
                    "out: the test rows do not vary, or the model gives no probabilities. Try another --metric"
                ].append(model)
        return [f"{listing(models)}: {gap}." for gap, models in gaps.items()]


def _joined(predictions: Sequence[Prediction]) -> Prediction:
    values = np.concatenate([prediction.values for prediction in predictions])
    given = [prediction.probabilities for prediction in predictions if prediction.probabilities is not None]
    return Prediction(values, np.concatenate(given) if len(given) == len(predictions) else None)


def _commonest_first(counts: Counter[str]) -> list[tuple[str, int]]:
    """Unlike `most_common`, breaks ties without regard to the order of arrival."""
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))
