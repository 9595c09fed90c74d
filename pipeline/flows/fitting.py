"""Many fits through the workers: in batches sized by how long they take, and again if their worker dies."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from pipeline.cluster.work import Job, Lost, Step
from pipeline.flows.planning import plan_chains
from pipeline.flows.session import Session
from pipeline.stages.records import Fit, Observation, Outcome, Plan, Report, Study
from pipeline.stages.tasks import prepare, run_stage

_BATCH_SECONDS = 3.0  # long beside a round trip, short enough for checkpoints and the progress bar
_SHORTEST_SECONDS = 0.25
_MOST_FITS = 256
_MOST_CELLS = 50_000_000  # of one batch's inputs
_MOST_STACKED_CELLS = 400_000_000
_CRASHES = 3  # of a fit running alone, before the fit itself is blamed
_HOPELESS = 8  # workers lost to a model that has never finished a fit

Finished = list[tuple[Fit, Outcome]]


@dataclass(eq=False)
class Order:
    """The fits wanted of one chain. `fits` is read only as workers come free, so it may be lazy."""

    plan: Plan
    fits: Iterator[Fit]
    left: int  # at most this many are still to come from `fits`
    seconds_per_fit: float | None = None
    again: deque[Fit] = field(default_factory=deque)
    strikes: Counter[Fit] = field(default_factory=Counter)
    losses: int = 0
    verdict: str = ""  # why the remaining fits are not attempted


class Fitter:
    """Plans a study's chains once, then runs any number of their fits."""

    def __init__(self, session: Session, study: Study, sample: Fit) -> None:
        self.session, self.study = session, study
        self.workers = session.start_for(study.chains)
        self._shared = self.workers.share(study)
        self.plans = plan_chains(session, study, self._shared, sample)
        self._seconds: dict[Observation, float] = {}
        columns = study.dataset.schema.width if study.raw is None else math.prod(study.raw.shape[1:])
        self._cells = max(1, (len(sample.train) + len(sample.test)) * columns)

    def run(self, orders: Sequence[Order]) -> Iterator[tuple[Plan, Finished]]:
        """Yield every fit's outcome, a batch at a time, in the order that they end."""
        for order in orders:
            order.verdict = order.plan.error
        for job, result in self.workers.run(lambda: self._next_job(orders)):
            order, fits = job.label
            finished = self._lost(order, fits, result) if isinstance(result, Lost) else self._done(order, fits, result)
            if finished:
                yield order.plan, finished
        for order in orders:
            unattempted = (fit for source in (order.again, order.fits) for fit in source)
            while fits := list(islice(unattempted, _MOST_FITS)):
                yield order.plan, [(fit, Outcome(error=order.verdict)) for fit in fits]

    def observed(self) -> dict[str, Any]:
        """The summary's account of where the time went."""
        stages = [{**asdict(seen), "seconds": round(seconds, 4)} for seen, seconds in self._seconds.items()]
        gpus = [{"gpu": gpu, **usage} for gpu, usage in sorted(self.workers.gpu_usage().items())]
        return {"stages": sorted(stages, key=lambda each: (each["stage"], each["worker"])), "gpus": gpus}

    def _next_job(self, orders: Iterable[Order]) -> Job | None:
        for order in (order for order in orders if not order.verdict):
            if fits := list(islice(order.fits, self._batch_size(order))):
                order.left -= len(fits)
                return self._job(order, fits, retry=False)
            if order.again:
                return self._job(order, [order.again.popleft()], retry=True)
        return None

    def _job(self, order: Order, fits: list[Fit], *, retry: bool) -> Job:
        plan, stages = order.plan, self.study.chains[order.plan.chain].stages
        steps = [Step("preprocess", "PREP", "CPU", prepare, (self._shared, plan, fits))]
        for index, (stage, planned) in enumerate(zip(stages, plan.stages, strict=True)):
            steps.append(Step(stage.name, planned.tag, planned.device, run_stage, (self._shared, plan, index, retry)))
        return Job(steps, (order, fits))

    def _batch_size(self, order: Order) -> int:
        slowest = next((stage for stage in order.plan.stages if stage.choice), order.plan.stages[-1])
        workers = max(1, self.workers.count(slowest.tag, slowest.device))
        if (width := max((choice.width for choice in order.plan.choices), default=1)) > 1:
            return max(1, min(width, math.ceil(order.left / workers), _MOST_STACKED_CELLS // self._cells))
        if order.seconds_per_fit is None:
            return 1
        # Batches shrink towards the end, so that the workers finish together.
        seconds = min(_BATCH_SECONDS, max(_SHORTEST_SECONDS, order.left * order.seconds_per_fit / (2 * workers)))
        return max(1, min(round(seconds / order.seconds_per_fit), _MOST_FITS, _MOST_CELLS // self._cells))

    def _done(self, order: Order, fits: list[Fit], report: Report) -> Finished:
        for seen, seconds in report.seconds.items():
            self._seconds[seen] = self._seconds.get(seen, 0.0) + seconds
        for warning in report.warnings:
            self.session.warn(warning)
        order.seconds_per_fit = max(sum(report.seconds.values()) / len(fits), 1e-4)
        finished = []
        for fit, outcome in zip(fits, report.outcomes, strict=True):
            if outcome.out_of_gpu_memory and not order.strikes[fit]:
                self.session.notify("A GPU ran out of memory, so those fits are being retried one at a time.")
                order.strikes[fit] += 1
                order.again.append(fit)
            else:
                finished.append((fit, outcome))
        return finished

    def _lost(self, order: Order, fits: list[Fit], lost: Lost) -> Finished:
        if lost.timed_out:
            error = f"{lost.step} took longer than --fit-timeout ({self.study.settings.fit_timeout:g} s)"
        else:
            error = f"{lost.step} ended its worker's process ({lost.detail})"
        order.losses += 1
        if order.seconds_per_fit is None and order.losses >= max(_HOPELESS, 2 * self.workers.count(None, "CPU")):
            order.verdict = f"given up, because no fit has finished and {error}"
        if len(fits) == 1:
            order.strikes[fits[0]] += 1
            if lost.timed_out or order.strikes[fits[0]] >= _CRASHES:
                return [(fits[0], Outcome(error=error))]
        self.session.notify(f"A worker was lost during {lost.step} ({lost.detail}). Its fits are being run again.")
        order.again.extend(fits)
        return []
