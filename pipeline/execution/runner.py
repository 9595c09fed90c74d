"""The one way to fit: plan an experiment's chains, submit fits, and take the results as they complete."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial

from pipeline.cluster.batches import Batches, Queue
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.execution.planner import Planner
from pipeline.execution.session import Session
from pipeline.execution.tasks import FitBatch, FitOutcome, Observation, prepare, run_stage
from pipeline.memory import shared_room
from pipeline.records import Timings
from pipeline.results import FitResult

_MOST_FITS = 256  # in one batch
_MOST_CELLS = 50_000_000  # of one batch's inputs
_MOST_STACKED_CELLS = 400_000_000


class FitRunner:
    """`sample` is a fit of the largest size, on whose rows the chains are tried."""

    def __init__(self, session: Session, experiment: Experiment, sample: Fit) -> None:
        self._session, self._experiment = session, experiment
        self._shared = session.workers.share(experiment)
        columns = experiment.dataset.schema.width if experiment.raw is None else math.prod(experiment.raw.shape[1:])
        self._cells = max(1, (len(sample.train) + len(sample.test)) * columns)
        if session.has_own_workers:
            table = sys.getsizeof(self._shared.pickled)
            # A fit's rows are encoded, and most estimators copy them. X as it is given may be sparse.
            fit = 2 * (8 * self._cells if experiment.raw is None else table)
            session.workers.fit_into_memory(table + fit, shared_room())
        self.planner = Planner(session, experiment, self._shared, sample)
        self._batches: Batches[Fit] = Batches(session.workers, session.notify)
        self._plans: dict[Queue[Fit], ChainPlan] = {}
        self._observed: Counter[Observation] = Counter()

    def submit(self, plan: ChainPlan, fits: Iterable[Fit], count: int) -> None:
        """Queue `count` fits of a chain. `fits` is read as workers come free. Allowed during `as_completed` too."""
        width = max((choice.width for choice in plan.choices), default=1)
        most = (
            min(width, _MOST_STACKED_CELLS // self._cells) if width > 1 else min(_MOST_FITS, _MOST_CELLS // self._cells)
        )
        slowest = next((stage for stage in plan.stages if stage.choice), next(reversed(plan.stages), None))
        workers = self._session.workers.count(slowest.tag, slowest.device) if slowest else 1
        queue = Queue(iter(fits), partial(self._steps, plan), count, most, workers, is_stacked=width > 1)
        if plan.error:
            queue.abort_reason = WorkerLost("", False, "")
        self._plans[queue] = plan
        self._batches.add(queue)

    def as_completed(self) -> Iterator[list[tuple[Fit, FitResult]]]:
        """Every submitted fit with its result, a batch at a time. A fit that failed has an `error`."""
        for queue, finished, batch in self._batches.run():
            if isinstance(batch, FitBatch):
                self._observed.update(batch.observed)
                for warning in batch.warnings:
                    self._session.warn(warning)
            if finished:
                yield [(fit, self._result(self._plans[queue], fit, outcome)) for fit, outcome in finished]

    def timings(self) -> Timings:
        """The summary's account of where the time went."""
        stages = [{**asdict(seen), "seconds": round(seconds, 4)} for seen, seconds in self._observed.items()]
        gpus = [{"gpu": gpu, **usage} for gpu, usage in sorted(self._session.workers.gpu_usage().items())]
        return {"stages": sorted(stages, key=lambda each: (each["stage"], each["worker"])), "gpus": gpus}

    def _steps(self, plan: ChainPlan, fits: list[Fit], after_oom: bool) -> list[Step]:
        steps = [Step("preprocess", "PREP", "CPU", prepare, (self._shared, plan, fits))]
        for index, stage in enumerate(self._experiment.chains[plan.chain].stages):
            planned = plan.stages[index]
            steps.append(
                Step(stage.name, planned.tag, planned.device, run_stage, (self._shared, plan, index, after_oom))
            )
        return steps

    def _result(self, plan: ChainPlan, fit: Fit, outcome: FitOutcome | WorkerLost) -> FitResult:
        if isinstance(outcome, WorkerLost):
            outcome = FitOutcome(error=plan.error or self._explain(outcome))
        return FitResult(
            self._experiment.chains[plan.chain].name,
            fit.split,
            fit.by,
            key="",
            n_train=len(fit.train),
            test=fit.test,
            prediction=outcome.prediction,
            engine="+".join(dict.fromkeys(outcome.engines)) or plan.engine,
            error=outcome.error,
            curves=outcome.curves,
            artifact=outcome.artifact,
            gap=outcome.gap,
        )

    def _explain(self, lost: WorkerLost) -> str:
        error = f"{lost.step} ended its worker's process ({lost.detail})"
        if lost.timed_out:
            error = f"{lost.step} took longer than --fit-timeout ({self._experiment.settings.fit_timeout:g} s)"
        return f"given up, because no fit has finished and {error}" if lost.given_up else error
