"""Cross-validation: read, split, search, fit every model on every split, score, report."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from pipeline.base.limits import MAX_FITS
from pipeline.data.dataset import Dataset
from pipeline.data.segments import read_segments
from pipeline.data.splits import Splits, plan_splits
from pipeline.data.splitter import callers_splits
from pipeline.data.table import HeldTable, Table
from pipeline.data.usable_groups import skipped_groups
from pipeline.errors import InputError, RunError
from pipeline.execution import preflight, search
from pipeline.execution.cache import FitCache
from pipeline.execution.experiment import Experiment
from pipeline.execution.loading.opening import open_table
from pipeline.execution.loading.splitting import stated_split
from pipeline.execution.metrics import metrics_for, packed_if_possible, suited_to, with_headline
from pipeline.execution.run_setup import setup_of
from pipeline.execution.runner import Runner
from pipeline.execution.session import Session
from pipeline.flows.cv.fold_models import FoldModels
from pipeline.flows.cv.plan import Fold, Folds, Validation
from pipeline.flows.cv.pooling import pooled_experiment
from pipeline.flows.cv.results import Entrants, Results
from pipeline.models.chain import Chain, with_baseline
from pipeline.report.page import report_html
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.model_summary import coverage_warnings
from pipeline.scoring.segments import worst_slices
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import FOLDS, Cv
from pipeline.spec.summaries import CvSummary, Timings
from pipeline.store.model_version import Version
from pipeline.store.run_fits import RunFits
from pipeline.store.run_folder import FORMAT, SCORES, SEGMENTS, TRIALS, RunFolder, check_inputs, open_run


@dataclass(frozen=True, eq=False)
class CvResult:
    summary: CvSummary
    tables: dict[str, pd.DataFrame]  # by the names of their files
    dataset: Dataset
    fits: RunFits
    models: dict[str, dict[int, Version]]  # by name and split, if they were asked for


def run(settings: Cv, chains: Sequence[Chain], session: Session, arguments: Arguments) -> CvResult:
    experiment, table = open_table(settings, with_baseline(chains), arguments, session)
    if arguments.returns_models and not table.whole:
        raise InputError("return_models needs a table that fits in memory. Use train, which stores its models.")
    rows, fingerprints = table.outline(fingerprinted=bool(settings.out))
    given = table.given if isinstance(table, HeldTable) else None
    if rows.dataset.split_by.time:
        settings = settings.model_copy(update={"folds": settings.fold_count or FOLDS})
    splits = _split(settings, given, rows.dataset, arguments, len(experiment.chains), session)
    segments = read_segments(given, rows.dataset, settings)
    metrics = metrics_for(settings, rows.dataset, arguments.metrics, session)
    experiment = replace(experiment, shard=rows, is_in_row_order=splits.kind == "time")
    experiment = with_headline(metrics, experiment, session)
    is_stated = stated_split(settings, arguments) is not None
    pooled = pooled_experiment(experiment, given, session.warn, is_split_stated=is_stated) if settings.pooled else None
    del given
    table.release()

    with _run_folder(settings, rows.dataset, session) as folder:
        session.observer.columns(len(rows.dataset), rows.dataset.schema.task, rows.dataset.roles)
        kept = range(len(chains) * arguments.returns_models)
        entrants = [_start(session, experiment, table, splits, fingerprints, kept)]
        if pooled and pooled.chains:
            whole = HeldTable(pooled.shard, None, settings)
            own = whole.outline(fingerprinted=bool(settings.out)).fingerprints
            entrants.append(_start(session, pooled, whole, splits.pooled(pooled.dataset), own))
        runner = entrants[0].runner
        metrics = suited_to(metrics, runner.planner.plans.values())
        fits = RunFits(folder, in_memory=arguments.x is not None)
        results = Results(settings, entrants, metrics, fits)
        preflight.mind_idle_settings(session, experiment, runner.planner.plans.values())
        for each in entrants:
            _check(each)
        models, *_ = [_fit(each, metrics, results, folder) for each in entrants]

        scores, tables = results.summarise(segments)
        for warning in coverage_warnings(scores["models"], settings.interval) if settings.interval else ():
            session.warn(warning)
        asked = [scores["models"][chain.name] for chain in chains]
        if folder and folder.has_results and all(model["failed"] == model["fits"] for model in asked):
            session.notify(f"Every fit failed, so {folder.path} keeps the results of the run before.")
            folder = None
        summary: CvSummary = {
            "format": FORMAT,
            "run": str(folder.path) if folder else None,
            "data": settings.data.name if settings.data else None,
            **scores,
            "columns": rows.dataset.roles,
            "skipped_groups": splits.skipped,
            **setup_of(settings, experiment.chains[: len(chains)], runner.planner.plans.values(), arguments),
            **_timings(entrants),
            **session.closing_keys(),
        }
        if segments:
            summary["segments"] = worst_slices(tables[SEGMENTS], scores)
        if settings.interval:
            summary["interval_level"] = settings.interval
        if folder:
            folder.finish(summary, tables, partial(report_html, summary, tables[SCORES], tables.get(TRIALS)))
    return CvResult(summary, tables, rows.dataset, fits, models.versions())


def _timings(entrants: Sequence[Entrants]) -> Timings:
    timings = [each.runner.timings() for each in entrants]
    return {"stages": [stage for each in timings for stage in each["stages"]], "gpus": timings[-1]["gpus"]}


def _split(settings: Cv, given: Any, dataset: Dataset, arguments: Arguments, models: int, session: Session) -> Splits:
    try:
        if arguments.cv is None:
            splits = plan_splits(dataset, settings, session.warn)
        else:
            splits = callers_splits(arguments.cv, arguments.groups, dataset, given)
    except InputError as error:
        if not dataset.split_by.is_found:
            raise
        raise InputError(f"{dataset.split_by.reason} {error} If the rows are independent, give --shuffle.") from None
    if (fits := splits.count * len(splits.groups) * models) > MAX_FITS:
        raise InputError(f"That is {fits:,} fits, over the limit of {MAX_FITS:,}. Use fewer splits.")
    if splits.skipped:
        session.warn(skipped_groups(splits.skipped))
    return splits


@contextmanager
def _run_folder(settings: Cv, dataset: Dataset, session: Session) -> Iterator[RunFolder | None]:
    if settings.out is None:
        yield None
        return
    check_inputs(settings.out, [settings.data, settings.splits_file])
    with open_run(settings.out, dataset, fresh=settings.fresh, warn=session.warn) as folder:
        try:
            yield folder
        except (KeyboardInterrupt, RunError):
            if saved := len(folder.checkpoints.keys):
                session.notify(f"{saved:,} fits are saved. To resume, run this again with --out {folder.path}")
            raise


def _start(
    session: Session,
    experiment: Experiment,
    table: Table,
    splits: Splits,
    fingerprints: list[str],
    kept: Collection[int] = (),
) -> Entrants:
    """Try the models on the largest group."""
    folds = Folds(splits, sorted(splits.groups, key=table.home), experiment.settings.seed, kept)
    largest = max(splits.groups, key=table.sizes.__getitem__)
    first = next(index for index in splits.indices if splits.has(largest, index))
    sent = table.whole or table.take([largest])
    sample = folds.fit(Fold(0, first, largest)).moved(partial(sent.from_table, largest))
    runner = Runner(session, experiment.on(sent), table, sample, splits.count)
    runner.turn_to(experiment, sends_rows=False)
    return Entrants(runner, folds, fingerprints)


def _fit(entrants: Entrants, metrics: MetricSet, results: Results, folder: RunFolder | None) -> FoldModels:
    runner, folds, session = entrants.runner, entrants.folds, entrants.runner.session
    cache = FitCache(folder.checkpoints, entrants.experiment, entrants.fingerprints, session.notify) if folder else None
    validation = Validation(packed_if_possible(metrics, session), folds.splits.cutoffs)
    models = FoldModels(runner, folds)
    for wave in runner.planner.waves():
        for plan in (plan for plan in wave if plan.trials):
            fits_of = partial(folds.fits, plan.chain)
            for split, found in search.run_searches(runner, plan, metrics, folds.splits.indices, fits_of, cache):
                results.enter_search(entrants, plan.chain, split, found)
        assignments = [results.assignment(entrants, validation, plan) for plan in wave]
        for assignment in (each for each in assignments if each.chains[0] in folds.kept):
            models.make_room(assignment)
        for records in runner.run(assignments, cache):
            results.enter(entrants, records)
            models.enter(records)
    return models


def _check(entrants: Entrants) -> None:
    session, experiment, folds = entrants.runner.session, entrants.experiment, entrants.folds
    splits, plans = folds.splits, entrants.runner.planner.plans.values()
    if columns := entrants.shuffled_columns:
        preflight.check_importance(columns.values(), folds.fits(0, splits.indices[0]))
    if experiment.settings.method:
        groups = len(splits.groups)
        most = sum(
            search.most_fits(experiment, plan, groups) + groups * experiment.single_fits(plan.chain) for plan in plans
        )
        strictest = max(plans, key=lambda plan: bool(plan.trials))
        preflight.announce(session, splits.count * most, groups, searches=bool(strictest.trials))
        for split in splits.indices:
            preflight.check_inner_folds(experiment, strictest, folds.fits(strictest.chain, split), session.warn)
