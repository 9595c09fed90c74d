"""Collecting the scores of a run's fits, and summing them up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pipeline.base.messages import Caution, Notice, Warn, ignore, plain_list
from pipeline.data.dataset import Dataset
from pipeline.data.splits import SplitKind
from pipeline.models.chain import POOLED
from pipeline.results import FitResult
from pipeline.scoring import small_splits
from pipeline.scoring.fit_scores import FitScores, scores_of
from pipeline.scoring.groups import describe_groups, pooling_warnings
from pipeline.scoring.metric_set import KEY_COLUMNS, MetricSet
from pipeline.scoring.metrics import BASELINE, higher_is_better
from pipeline.scoring.model_summary import mean_shares, model_summary
from pipeline.scoring.overfitting import typical_gap
from pipeline.scoring.periods import BLOCKS, Periods, block_deviations, latest_value_score
from pipeline.scoring.statistics import ALL_PAIRS_UP_TO, Estimate, compare, corrected_t, merged, number
from pipeline.scoring.verdict import best_model, far_splits, verdict
from pipeline.spec.summaries import Figures, ModelSummary, Scores


class _SplitScores(NamedTuple):
    scores: Sequence[float]  # with groups: of all their test rows together
    n_train: int
    n_test: int
    too_small: bool


class Scoreboard:
    """Scores fits as they arrive, in any order, and keeps nothing of them but their scores.

    With groups, a split's predictions wait until those of all its `groups` have come, to be scored together.
    `reread` gives a model's successful fits again: to score by period, or if test sets are too small to score alone.
    `originals` has, for each split that repeats another, that one. Such splits count once. Our own folds in time
    order have `cutoffs`.
    """

    def __init__(
        self,
        dataset: Dataset,
        models: Sequence[str],
        *,
        split_kind: SplitKind,
        metrics: MetricSet,
        grids: Mapping[str, Sequence[str]] = {},
        groups: Callable[[int], int] = lambda split: 0,
        originals: Mapping[int, int] = {},
        cutoffs: np.ndarray | None = None,
        reread: Callable[[str], Iterable[FitResult]] = lambda model: (),
    ) -> None:
        self._dataset, self._models, self._metrics = dataset, list(models), metrics
        self._split_kind, self._grids, self._groups, self._reread = split_kind, grids, groups, reread
        self._originals, self._cutoffs = originals, cutoffs
        self._names, self._metric = metrics.names, metrics.headline
        self._needing_rows = small_splits.needing_several_rows(dataset, metrics.names)
        self._fits: dict[str, dict[tuple[str, int], FitScores]] = {model: {} for model in models}
        self._splits: dict[str, dict[int, _SplitScores]] = {model: {} for model in models}
        self._waiting: dict[tuple[str, int], list[FitResult]] = defaultdict(list)

    def add(self, result: FitResult) -> None:
        scores = scores_of(self._dataset, self._metrics, result)
        self.enter(result.model, result.split, result.by, scores, lambda: result)

    def enter(self, model: str, split: int, by: str | None, fit: FitScores, result: Callable[[], FitResult]) -> None:
        """A fit that has been scored. Its `result` is asked for only if there are groups to pool."""
        self._fits[model][by or "", split] = fit
        if not self._dataset.schema.by:
            self._splits[model][split] = _SplitScores(*fit[:4])
            return
        waiting = self._waiting[model, split]
        waiting.append(result())
        if len(waiting) == self._groups(split):
            self._pool(self._waiting.pop((model, split)))

    def scores(self) -> pd.DataFrame:
        """One row for each fit."""
        fits = [(model, key, fit) for model in self._models for key, fit in sorted(self._fits[model].items())]
        keys = pd.DataFrame([(model, split, by, fit.error) for model, (by, split), fit in fits], columns=KEY_COLUMNS)
        values = np.array([fit.scores for _, _, fit in fits]).reshape(-1, len(self._names))
        table = keys.join(pd.DataFrame(values, columns=self._names))
        return table if self._dataset.schema.by else table.drop(columns="by")

    def summarise(self, warn: Warn = ignore, suspects: Mapping[str, Sequence[str]] = {}) -> Scores:
        """The run's figures and what they amount to, as strict JSON. Each model's `suspects` nearly copy the target."""
        for waiting in self._waiting.values():  # splits that some groups were too small to take part in
            self._pool(waiting)
        numbers = sorted({split for splits in self._splits.values() for split in splits})
        values, n_train, n_test = self._by_split(numbers)
        small = {number for splits in self._splits.values() for number, split in splits.items() if split.too_small}
        too_small = [number in small for number in numbers]
        pools = small_splits.needs_pooling(too_small)
        if len(numbers) > 1 and not pools:
            spoiled = [name in self._needing_rows and name not in self._metrics.columns for name in self._names]
            values[np.ix_(range(len(values)), spoiled, too_small)] = np.nan
        distinct, train, test = (merged(each, numbers, self._originals) for each in (values, n_train, n_test))
        ranges = [self._metrics.range_of(name) for name in self._names]
        models = {
            name: self._describe(name, distinct[i], train[i], test[i], ranges) for i, name in enumerate(self._models)
        }
        pooled: dict[str, Any] = self._pool_splits(models) if pools else {}
        headline = values[:, self._names.index(self._metric)]
        best = best_model(models, self._metric, self._metrics.higher_is_better)
        validated = self._split_kind in ("random", "kfold", "file")
        summary: Scores = {
            "task": self._dataset.schema.task,
            "rows": len(self._dataset.y),
            "splits": values.shape[-1],
            "split_by": self._dataset.split_by.to_json(),
            "interval": "corrected-t" if validated else "corrected-t-unvalidated",
            "metric": self._metric,
            "higher_is_better": self._metrics.higher_is_better,
            "weighted": self._dataset.weights is not None,
            "best": best,
            "models": models,
            "comparisons": self._compare(models, best, pooled, distinct, train, test),
            "warnings": [],
            "verdict": "",
        }
        warnings = self._gaps(headline, pooled=self._metric in pooled.get("metrics", ()))
        if pooled:
            summary["pooled"] = pooled
            warnings.append(small_splits.explanation(self._dataset.schema, too_small, pooled["metrics"]))
        elif self._split_kind != "time":  # in which folds may well differ
            for model, scores in zip(self._models, headline, strict=True):
                if model == best or (model != BASELINE and len(self._models) <= ALL_PAIRS_UP_TO):
                    warnings += far_splits(summary, model, scores, numbers)
        if self._cutoffs is not None and not (self._dataset.schema.classes or pooled):
            summary["latest_value"] = number(self._latest_value_score(self._cutoffs[:, 0]))
        if self._dataset.schema.positive is not None:
            summary["positive"] = self._dataset.schema.classes[self._dataset.schema.positive]
        if self._dataset.schema.by:
            summary["groups"] = describe_groups(self.scores(), summary, self._pool_groups(warnings))
            warnings += pooling_warnings(summary)
        summary["warnings"] += warnings
        for warning in warnings:
            warn(warning)
        summary["verdict"] = verdict(summary, self._dataset, self._grids, suspects.get(best or "", ()))
        return summary

    def _pooled_scores(self, model: str, results: Sequence[FitResult]) -> dict[str, float]:
        """The metrics that need several rows, on all these fits' predictions together."""
        if not results:
            return dict.fromkeys(self._needing_rows, np.nan)
        test, prediction = small_splits.together(results)
        scores = self._metrics.score(test, prediction)
        if model == BASELINE:
            scores |= small_splits.ranks_at_chance(self._dataset, self._metrics, test)
        return {name: scores[name] for name in self._needing_rows}

    def _pool_splits(self, models: dict[str, ModelSummary]) -> dict[str, Any]:
        """Put pooled figures in place of the means over splits, and return the summary's account of that."""
        pooled: dict[str, Any] = {"metrics": self._needing_rows}
        for model, described in models.items():
            failed = {split for (_, split), fit in self._fits[model].items() if fit.error}
            results = [result for result in self._reread(model) if result.split not in failed]
            for name, value in self._pooled_scores(model, results).items():
                described["metrics"][name] = {"mean": number(value), "std": None, "low": None, "high": None}
            if results and self._dataset.schema.classes:
                chance = small_splits.chance(self._dataset, self._metrics, small_splits.together(results)[0])
                pooled["chance"] = {name: number(value) for name, value in chance.items()}
        return pooled

    def _pool_groups(self, warnings: list[Caution]) -> dict[tuple[str, str], dict[str, float]]:
        """By group and model: the pooled figures of the groups whose own test sets are too small."""
        too_small = defaultdict(list)
        for (by, _), fit in self._fits[self._models[0]].items():
            too_small[by].append(fit.too_small)
        groups = {by for by, flags in too_small.items() if len(flags) > 1 and any(flags)}
        pooled: dict[tuple[str, str], dict[str, float]] = {}
        for model in self._models if groups else ():
            results: dict[str, list[FitResult]] = {by: [] for by in groups}
            for result in self._reread(model):
                if result.by in groups:
                    results[result.by].append(result)
            pooled |= {(by, model): self._pooled_scores(model, own) for by, own in results.items()}
        if groups:
            warnings.append(
                Notice(
                    "small-groups-pooled",
                    f"In {len(groups):,} of {len(too_small):,} groups, test sets have one row or one class. "
                    "The figures "
                    "of each such group come from the pooled held-out predictions of all its splits.",
                )
            )
        return pooled

    def _compare(
        self,
        models: dict[str, ModelSummary],
        best: str | None,
        pooled: dict[str, Any],
        values: np.ndarray,
        n_train: np.ndarray,
        n_test: np.ndarray,
    ) -> list[dict[str, Any]]:
        def on(metric: str) -> list[dict[str, Any]]:
            scores = values[:, self._names.index(metric)]

            def by_split(model: int) -> Estimate:
                return corrected_t(scores[model] - scores[model + 1 :], n_train[model], n_test[model])

            differences = self._periods(metric, scores).differences if self._split_kind == "time" else by_split
            tests = compare(self._models, metric, differences, of_interest={best or BASELINE, BASELINE})
            return [test | {"higher_is_better": self._metrics.higher_is_better} for test in tests]

        if not pooled:
            return on(self._metric)
        schema, is_pooled = self._dataset.schema, self._metric in pooled["metrics"]
        # On single rows, one model has the better rmse or r2 exactly when it has the better mse, which can be tested.
        like_mse = self._metric in ("rmse", "r2") and len(schema.targets) == 1 and n_test.max() == 1
        like_mse &= self._dataset.weights is None
        tests = on(("accuracy" if schema.classes else "mse") if is_pooled else self._metric)
        for test in tests:
            if is_pooled:
                a, b = (models[test[side]]["metrics"][self._metric]["mean"] for side in "ab")
                test |= {"metric": self._metric, "difference": None if a is None or b is None else a - b}
                test |= dict.fromkeys(("low", "high", "low_adjusted", "high_adjusted"))
            if (
                (is_pooled and not like_mse)
                or test["difference"] is None
                or (schema.classes and BASELINE in (test["a"], test["b"]))
            ):
                test |= dict.fromkeys(("low", "high", "low_adjusted", "high_adjusted", "p", "p_adjusted"))
        return tests

    def _periods(self, metric: str, scores: np.ndarray) -> Periods:
        """`scores` are (models, folds). Only the headline is scored within them."""
        dataset = self._dataset
        if metric != self._metric:
            return Periods(scores, [{}] * len(scores), float(higher_is_better(metric)))
        numbers = sorted({split for splits in self._splits.values() for split in splits} - self._originals.keys())
        times, blocks = dataset.rows if dataset.times is None else dataset.times, max(1, BLOCKS // max(1, len(numbers)))
        deviations = []
        for model in self._models:
            folds, own = defaultdict(list), {}
            for result in self._reread(model) if blocks > 1 else ():
                folds[result.split].append(result)
            for place, split in enumerate(numbers):
                if folds[split]:
                    rows, prediction = small_splits.together(folds[split])
                    own[place] = block_deviations(self._metrics, rows, prediction, times[rows], blocks)
            deviations.append(own)
        least, most = self._metrics.range_of(metric)
        return Periods(scores, deviations, most if self._metrics.higher_is_better else least)

    def _latest_value_score(self, cutoffs: np.ndarray) -> float:
        tests = defaultdict(list)
        for result in self._reread(BASELINE):
            tests[result.split].append(result.test)
        folds = ((cutoffs[split], np.sort(np.concatenate(own))) for split, own in sorted(tests.items()))
        return latest_value_score(self._dataset, self._metrics, folds)

    def _pool(self, results: list[FitResult]) -> None:
        """Score one split's groups together. If any failed there is no figure: it may be the hard one."""
        first, n_train = results[0], sum(result.n_train for result in results)
        test, prediction = np.concatenate([result.test for result in results]), None
        if all(result.prediction is not None for result in results):
            test, prediction = small_splits.together(results)
        pooled = FitResult(first.model, first.split, None, "", n_train, test, prediction)
        self._splits[first.model][first.split] = _SplitScores(*scores_of(self._dataset, self._metrics, pooled)[:4])

    def _by_split(self, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores, (models, metrics, splits), and the training and test sizes, (models, splits)."""
        values = np.full((len(self._models), len(self._names), len(numbers)), np.nan)
        n_train, n_test = np.zeros((2, len(self._models), len(numbers)))
        for row, splits in enumerate(self._splits.values()):
            if columns := [column for column, split in enumerate(numbers) if split in splits]:
                own = zip(*(splits[numbers[column]] for column in columns), strict=True)
                values[row, :, columns], n_train[row, columns], n_test[row, columns], _ = own
        return values, n_train, n_test

    def _describe(
        self,
        model: str,
        values: np.ndarray,
        n_train: np.ndarray,
        n_test: np.ndarray,
        ranges: Sequence[tuple[float, float]],
    ) -> ModelSummary:
        fits = self._fits[model].values()
        if model.startswith(POOLED):  # whose groups are parts of one fit
            fits = {("", split): fit for (_, split), fit in self._fits[model].items()}.values()
        estimate = corrected_t(values, n_train, n_test)
        least, most = np.array(ranges).T
        least, most = np.fmin(least, estimate.mean), np.fmax(most, estimate.mean)
        ends = estimate.low.clip(least, most), estimate.high.clip(least, most)
        figures = zip(self._names, estimate.mean, estimate.std, *ends, strict=True)
        metrics = {
            name: Figures(mean=number(mean), std=number(std), low=number(low), high=number(high))
            for name, mean, std, low, high in figures
        }
        engines = Counter(fit.engine for fit in fits if fit.engine)
        errors = Counter(fit.error for fit in fits if fit.error)
        described = model_summary(metrics, len(fits), errors, engines, sum(fit.reused for fit in fits))
        if shares := mean_shares(fit.shares for fit in fits):
            described["blend"] = shares
        is_shuffled = self._split_kind in ("random", "kfold")  # otherwise held-out rows may simply be different
        if is_shuffled and (gap := typical_gap([fit.gap for fit in fits])) is not None:
            described["generalisation_gap"] = gap
        return described

    def _gaps(self, headline: np.ndarray, *, pooled: bool) -> list[Caution]:
        """Warnings about headline figures that rest on fewer splits than were run."""
        models: dict[Caution, list[str]] = defaultdict(list)
        for model, scores in zip(self._models, headline, strict=True):
            for gap in self._gaps_of(model, scores, pooled=pooled):
                models[gap].append(model)
        return [gap.of(plain_list(names), ": ") for gap, names in models.items()]

    def _gaps_of(self, model: str, scores: np.ndarray, *, pooled: bool) -> Iterator[Caution]:
        metric, total = self._metric, len(scores)
        if infinite := np.isinf(scores).sum():
            cause = ", where it predicts zero or less" * (metric == "poisson_deviance")
            text = f"{metric} is infinite in {infinite} of {total} splits{cause}, so it has no mean."
            yield Caution("infinite-scores", text)
        failed = len({split for (_, split), fit in self._fits[model].items() if fit.error})
        if failed and self._dataset.schema.by:
            yield Caution(
                "splits-failed",
                f"a group's fit failed in {failed} of {total} splits, which the pooled figures leave out whole: "
                "without that group they could flatter.",
            )
        elif 0 < failed < total:
            text = f"{failed} of {total} splits failed, so the figures cover the rest and may flatter."
            yield Caution("splits-failed", text)
        if (undefined := np.isnan(scores).sum() - failed) > 0 and not pooled:
            yield Caution(
                "undefined-scores",
                f"{metric} is undefined in {undefined} of {total} splits, which its figures leave out: the test rows "
                "are one or do not vary, or the model gives no probabilities. Try another --metric.",
            )
