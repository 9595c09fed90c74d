"""The tasks that a batch of fits passes through: `prepare`, then `run_stage` once for each stage of its chain."""

import gc
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pipeline.cluster.worker import deadline, whereabouts
from pipeline.data.preprocessing import learn_statistics
from pipeline.models import rapids
from pipeline.results import Kept
from pipeline.runtime import Tag
from pipeline.stages.estimating import fit_estimator
from pipeline.stages.isolation import isolated
from pipeline.stages.records import Fit, Observation, Outcome, Plan, Report, Study
from pipeline.stages.work import Work
from pipeline.training import loading


@dataclass
class Batch:
    works: list[Work]
    report: Report

    def observe(self, stage: str, tag: Tag, library: str, on_gpu: bool, started: float) -> None:
        worker, gpu = whereabouts()
        seen = Observation(stage, tag, worker, f"gpu:{gpu or 0}" if on_gpu else "cpu", library)
        self.report.seconds[seen] = self.report.seconds.get(seen, 0.0) + time.perf_counter() - started


def begin(study: Study, plan: Plan, fit: Fit) -> Work:
    """A fit with its preprocessing learned."""
    work = Work(fit, outcome=Outcome(kept=Kept() if fit.keep else None))
    if not study.chains[plan.chain].raw:
        dataset = study.dataset
        work.statistics = learn_statistics(
            dataset.features, dataset.schema, fit.train, scale=study.settings.scale, unscaled=plan.unscaled
        )
        if work.outcome.kept:
            work.outcome.kept.arrays |= {f"statistics/{key}": each for key, each in work.statistics.to_arrays().items()}
    return work


def prepare(study: Study, plan: Plan, fits: Sequence[Fit]) -> Batch:
    started = time.perf_counter()
    batch = Batch([begin(study, plan, fit) for fit in fits], Report([]))
    batch.observe("preprocess", "PREP", "numpy", False, started)
    return batch


def run_stage(before: Batch, study: Study, plan: Plan, index: int, retry: bool) -> Batch | Report:
    """Fit stage `index` for every fit that has not failed. The last stage returns the report."""
    batch = _copy(before)
    stages = study.chains[plan.chain].stages
    alive = [work for work in batch.works if not work.outcome.error]
    if retry:
        gc.collect()
    is_network = plan.stages[index].kind in ("network", "frozen")
    if is_network or stages[index].uses_keras:  # an estimator's file must not start Keras on its default backend
        loading.load_keras(study.settings.backend)
    if is_network:
        if retry:
            loading.release_programs()
        _run_networks(batch, alive, study, plan, index)
    else:
        _run_estimators(batch, alive, study, plan, index)
    if index < len(stages) - 1:
        return batch
    batch.report.outcomes = [work.outcome for work in batch.works]
    return batch.report


def _run_networks(batch: Batch, works: list[Work], study: Study, plan: Plan, index: int) -> None:
    from pipeline.stages import networks

    given, stage, started = study.chains[plan.chain].stages[index], plan.stages[index], time.perf_counter()
    name = given.name
    width = stage.choice.width if stage.choice else 1
    for first in range(0, len(works), width):
        together = works[first : first + width]
        with _guarded(batch, together, name, study, stage.device == "GPU"), isolated(given):
            if stage.kind == "frozen":
                networks.apply_frozen(together[0], study, plan, index)
            else:
                networks.fit_together(together, study, plan, index)
    if works:
        batch.observe(name, stage.tag, study.settings.backend, loading.observed_device() == "GPU", started)


def _run_estimators(batch: Batch, works: list[Work], study: Study, plan: Plan, index: int) -> None:
    name, stage = study.chains[plan.chain].stages[index].name, plan.stages[index]
    if stage.device == "GPU":
        rapids.load()
    for work in works:
        started = time.perf_counter()
        with _guarded(batch, [work], name, study, stage.device == "GPU"):
            by_cuml = fit_estimator(work, study, plan, index)
            batch.observe(name, stage.tag, "cuml" if by_cuml else "scikit-learn", by_cuml, started)


@contextmanager
def _guarded(batch: Batch, works: list[Work], stage: str, study: Study, on_gpu: bool) -> Iterator[None]:
    """Hold the block to --fit-timeout, pass on its warnings, and let its error fail only these fits."""
    timeout = study.settings.fit_timeout
    with warnings.catch_warnings(record=True) as caught, deadline(timeout and timeout * len(works)):
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except (Exception, SystemExit) as error:
            for work in works:
                work.fail(stage, error, on_gpu=on_gpu)
    for warning in caught:
        text = f"{stage}: {str(warning.message).strip().splitlines()[0]}" if str(warning.message).strip() else ""
        if text and issubclass(warning.category, UserWarning) and text not in batch.report.warnings:
            batch.report.warnings.append(text)


def _copy(batch: Batch) -> Batch:
    """Dask may run a task again on the same input, so a stage must leave its input as it was."""

    def fresh(work: Work) -> Work:
        old, kept = work.outcome, work.outcome.kept
        kept = kept and Kept(list(kept.stages), dict(kept.arrays), dict(kept.estimators), dict(kept.networks))
        outcome = Outcome(None, dict(old.curves), kept, old.error, old.out_of_gpu_memory)
        return Work(work.fit, work.statistics, work.handed, outcome)

    return Batch(list(map(fresh, batch.works)), Report([], dict(batch.report.seconds), list(batch.report.warnings)))
