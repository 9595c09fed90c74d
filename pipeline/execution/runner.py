"""The one way to fit: plan an experiment's chains, submit fits, and take the results as they complete."""

import itertools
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
from pipeline.execution.stacks import finish_fits, start_fits, train_fits
from pipeline.execution.tasks import FitBatch, FitOutcome, Observation, prepare, run_stage
from pipeline.memory import shared_room
from pipeline.records import Timings
from pipeline.results import FitResult
from pipeline.stages.base import StagePlan

_MOST_FITS = 256  # in one batch
_MOST_CELLS = 50_000_000  # of one batch's inputs
_SORTED_STACKS = 16  # whose fits are held at once, to be put in order of size
_FEWEST_IN_A_PART = 4  # fits, which take much longer to build than a part takes to send


class FitRunner:
    """`sample` is a fit of the largest size, on whose rows the chains are tried. Each group gets so many fits."""

    def __init__(self, session: Session, experiment: Experiment, sample: Fit, fits_per_group: int = 1) -> None:
        self._session, self._experiment = session, experiment
        self._shared = session.workers.share(experiment)
        columns = experiment.dataset.schema.width if experiment.raw is None else math.prod(experiment.raw.shape[1:])
        self._cells = max(1, (len(sample.train) + len(sample.test)) * columns)
        self._quiet: set[Queue[Fit]] = set()
        if session.has_own_workers:
            table = sys.getsizeof(self._shared.pickled)
            # A fit's rows are encoded, and most estimators copy them. X as it is given may be sparse.
            fit = 2 * (8 * self._cells if experiment.raw is None else table)
            session.workers.fit_into_memory(table + fit, shared_room())
        self.planner = Planner(session, experiment, self._shared, sample, _sizes(experiment, sample, fits_per_group))
        self._batches: Batches[Fit] = Batches(session.workers, session.notify)
        self._plans: dict[Queue[Fit], ChainPlan] = {}
        self._observed: Counter[Observation] = Counter()

    def submit(self, plan: ChainPlan, fits: Iterable[Fit], count: int, *, warns: bool = True) -> None:
        """Queue `count` fits of a chain. `fits` is read as workers come free. Allowed during `as_completed` too."""
        width = max((choice.width for choice in plan.choices), default=1)
        most = width if width > 1 else min(_MOST_FITS, _MOST_CELLS // self._cells)
        if getattr(self._experiment.settings, "importance", False) and width == 1:
            most //= len(self._experiment.columns_of(plan.chain)) or 1
        if width > 1:
            fits = _by_size(iter(fits), _SORTED_STACKS * width)
        slowest = max(reversed(plan.stages), key=lambda stage: stage.choice.width if stage.choice else 0, default=None)
        workers = self._session.workers.count(slowest.tag, slowest.device) if slowest else 1
        if any(choice.is_fixed_width for choice in plan.choices):
            workers = 1
        queue = Queue(iter(fits), partial(self._steps, plan), count, most, workers, is_stacked=width > 1)
        queue.parts = partial(self._parts, plan)
        if plan.error:
            queue.abort_reason = WorkerLost("", False, "")
        self._plans[queue] = plan
        if not warns:
            self._quiet.add(queue)
        self._batches.add(queue)

    def as_completed(self) -> Iterator[list[tuple[Fit, FitResult]]]:
        """Every submitted fit with its result, a batch at a time. A fit that failed has an `error`."""
        for queue, finished, batch in self._batches.run():
            if isinstance(batch, FitBatch):
                self._observed.update(batch.observed)
                for warning in () if queue in self._quiet else batch.warnings:
                    self._session.warn(warning)
            if finished:
                yield [(fit, self._result(self._plans[queue], fit, outcome)) for fit, outcome in finished]
        self._plans.clear()
        self._quiet.clear()

    def timings(self) -> Timings:
        """The summary's account of where the time went."""
        stages = [{**asdict(seen), "seconds": round(seconds, 4)} for seen, seconds in self._observed.items()]
        gpus = [{"gpu": gpu, **usage} for gpu, usage in sorted(self._session.workers.gpu_usage().items())]
        return {"stages": sorted(stages, key=lambda each: (each["stage"], each["worker"])), "gpus": gpus}

    def _parts(self, plan: ChainPlan, fits: list[Fit]) -> int:
        if not any(_trains_from_arrays(stage, fits) for stage in plan.stages):
            return 1
        return min(self._session.workers.count("PREP", "CPU"), math.ceil(len(fits) / _FEWEST_IN_A_PART))

    def _steps(self, plan: ChainPlan, fits: list[Fit], after_oom: bool) -> list[Step]:
        steps = [Step("preprocess", "PREP", "CPU", prepare, (self._shared, plan, fits))]
        for index, stage in enumerate(self._experiment.chains[plan.chain].stages):
            planned, where = plan.stages[index], (self._shared, plan, index)
            own = partial(Step, stage.name, planned.tag, planned.device)
            if _trains_from_arrays(planned, fits):
                steps.append(Step(f"build {stage.name}", "PREP", "CPU", start_fits, where))
                steps.append(own(train_fits, (*where, after_oom), is_joint=True))
                steps.append(Step(f"apply {stage.name}", "PREP", "CPU", finish_fits, where))
            else:
                steps.append(own(run_stage, (*where, after_oom)))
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
            shuffled=outcome.shuffled,
        )

    def _explain(self, lost: WorkerLost) -> str:
        error = f"{lost.step} ended its worker's process ({lost.detail})"
        if lost.timed_out:
            error = f"{lost.step} took longer than --fit-timeout ({self._experiment.settings.fit_timeout:g} s)"
        return f"given up, because no fit has finished and {error}" if lost.given_up else error


def _trains_from_arrays(stage: StagePlan, fits: list[Fit]) -> bool:
    """A fit with parameters of its own selects its own engine, where it trains."""
    return bool(stage.choice and stage.choice.from_arrays) and not any(fit.params for fit in fits)


def _by_size(fits: Iterator[Fit], window: int) -> Iterator[Fit]:
    """Fits of like sizes can share a stack, and end together."""
    while some := list(itertools.islice(fits, window)):
        yield from sorted(some, key=lambda fit: -len(fit.train))


def _sizes(experiment: Experiment, sample: Fit, fits_per_group: int) -> Counter[int]:
    """How many fits a chain has with each number of training rows, if every group is split like the sample's."""
    members = experiment.dataset.members
    share = len(sample.train) / len(members[sample.by])
    groups = Counter(max(1, round(share * len(rows))) for rows in members.values())
    return Counter({rows: count * fits_per_group for rows, count in groups.items()})
