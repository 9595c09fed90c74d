"""Cross-validation: read, split, fit every model on every split, score, report."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.data.splits import Splits, plan_splits, skipped_groups
from pipeline.errors import InputError, RunError
from pipeline.execution.cache import FitCache
from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.execution.runner import FitRunner
from pipeline.execution.session import Session
from pipeline.flows.commands import Inputs
from pipeline.flows.cv.methods import Methods
from pipeline.flows.cv.splitter import callers_splits
from pipeline.flows.inputs import load_experiment
from pipeline.flows.metrics import metrics_for
from pipeline.hashing import derive_seed
from pipeline.limits import MAX_FITS
from pipeline.memory import give_back_freed_memory
from pipeline.models.chain import Chain
from pipeline.records import CvSummary, Timings
from pipeline.report.page import write_report
from pipeline.results import FitResult
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.scoreboard import Scoreboard
from pipeline.spec.settings import Cv
from pipeline.store.run_folder import FORMAT, TRIALS, RunFolder, open_run


@dataclass(frozen=True, eq=False)
class CvResult:
    summary: CvSummary
    scores: pd.DataFrame
    tables: dict[str, pd.DataFrame]  # the others, by the names of their files
    dataset: Dataset
    fits: Sequence[FitResult]  # kept only for a caller in Python


def run(settings: Cv, chains: Sequence[Chain], session: Session, inputs: Inputs) -> CvResult:
    shuffled = inputs.cv is None and not (settings.time or settings.splits_file)
    experiment, rows = load_experiment(settings, chains, inputs, session.warn, session, shuffled=shuffled)
    dataset = experiment.dataset
    splits = (
        plan_splits(dataset, settings, session.warn) if inputs.cv is None else callers_splits(inputs, dataset, rows)
    )
    del rows  # as text, it is many times the size of the dataset
    give_back_freed_memory()
    _check_size(experiment, splits, session)
    metrics = metrics_for(settings, dataset, inputs.metrics, session)

    with _run_folder(settings, dataset, session) as folder:
        cache = FitCache(experiment, folder, in_memory=inputs.x is not None or not folder)
        board = _scoreboard(experiment, splits, metrics, cache)
        session.observer.columns(len(dataset), dataset.schema.task, dataset.roles)
        methods = Methods(session, experiment, splits, metrics, partial(_fits, experiment, splits))
        timings = _fit_all(session, experiment, splits, methods, cache, board)

        figures, tables = board.summarise(), methods.tables()
        methods.describe(figures["models"], tables)
        for warning in figures["warnings"]:
            session.warn(warning)
        summary: CvSummary = {
            "format": FORMAT,
            "run": str(folder.path) if folder else None,
            "data": settings.data.name if settings.data else None,
            **figures,
            "columns": dataset.roles,
            "skipped_groups": splits.skipped,
            **timings,
            **session.closing_keys(),
        }
        if settings.interval:
            summary["interval_level"] = settings.interval
        scores = board.scores()
        if folder:
            folder.finish(summary, scores, tables)
            write_report(folder.path, summary, scores, tables.get(TRIALS))
    return CvResult(summary, scores, tables, dataset, cache.results)


def _fit_all(
    session: Session, experiment: Experiment, splits: Splits, methods: Methods, cache: FitCache, board: Scoreboard
) -> Timings:
    """Put every fit of every chain on the board: those that are saved, and then the others as they complete."""
    total = splits.count * len(splits.groups)
    done: Counter[str] = Counter()

    def enter(result: FitResult) -> None:
        cache.record(result)
        board.add(result)
        done[result.model] += 1

    def show(model: str) -> None:
        session.observer.progress(model, done[model], total)

    def fits(skipped: Collection[tuple[int, str | None]] = ()) -> Iterator[Fit]:
        """Split by split, so that a split's groups finish together and can be pooled."""
        pairs = itertools.product(splits.indices, splits.groups)
        return (_fit(experiment, splits, index, by) for index, by in pairs if (index, by) not in skipped)

    largest = max(splits.groups, key=lambda by: len(experiment.dataset.members[by]))
    runner = FitRunner(session, experiment, _fit(experiment, splits, splits.indices[0], largest), splits.count)
    methods.check(runner.planner.inspected)
    for wave in runner.planner.waves():
        for plan in filter(methods.apply_to, wave):
            for result in methods.results(runner, plan, cache):
                enter(result)
        plans = list(itertools.filterfalse(methods.apply_to, wave))
        if plans:
            show(experiment.chains[plans[0].chain].name)
        for plan in plans:
            reused = set()
            for _, result in cache.saved(plan, fits()):
                reused.add((result.split, result.by))
                enter(result)
                show(result.model)
            if cache.had_fits and not reused and _was_weighed_for_a_gpu(experiment, plan):
                name = experiment.chains[plan.chain].name
                session.notify(
                    f"{name} runs on the GPU, so fits saved on the CPU do not serve. --gpus none reuses them."
                )
            runner.submit(plan, fits(reused), total - len(reused))
        for finished in runner.as_completed():
            for result in cache.save(finished):
                enter(result)
            show(finished[0][1].model)
    return runner.timings()


def _was_weighed_for_a_gpu(experiment: Experiment, plan: ChainPlan) -> bool:
    return experiment.settings.gpus == "auto" and any(stage.device == "GPU" and stage.cost for stage in plan.stages)


def _fits(experiment: Experiment, splits: Splits, index: int) -> list[Fit]:
    return [_fit(experiment, splits, index, by) for by in splits.groups]


def _fit(experiment: Experiment, splits: Splits, index: int, by: str | None) -> Fit:
    split = splits.get(by, index)
    return Fit(split.index, by, derive_seed(experiment.settings.seed, "fit", split.index, by), split.train, split.test)


def _check_size(experiment: Experiment, splits: Splits, session: Session) -> None:
    fits = splits.count * len(splits.groups) * len(experiment.chains)
    if fits > MAX_FITS:
        raise InputError(f"That is {fits:,} fits, over the limit of {MAX_FITS:,}. Use fewer splits.")
    if splits.skipped:
        session.warn(skipped_groups(splits.skipped))


@contextmanager
def _run_folder(settings: Cv, dataset: Dataset, session: Session) -> Iterator[RunFolder | None]:
    if settings.out is None:
        yield None
        return
    with open_run(settings.out, dataset, fresh=settings.fresh, warn=session.warn) as folder:
        try:
            yield folder
        except (KeyboardInterrupt, RunError):
            if saved := len(folder.saved_keys()):
                session.notify(f"{saved:,} fits are saved. To resume, run this again with --out {folder.path}")
            raise


def _scoreboard(experiment: Experiment, splits: Splits, metrics: MetricSet, cache: FitCache) -> Scoreboard:
    families = {chain.family for chain in experiment.chains if chain.family}
    return Scoreboard(
        experiment.dataset,
        [chain.name for chain in experiment.chains],
        split_kind=splits.kind,
        metrics=metrics,
        grids={family: [chain.name for chain in experiment.chains if chain.family == family] for family in families},
        groups=len(splits.groups),
        reread=cache.successes,
    )
