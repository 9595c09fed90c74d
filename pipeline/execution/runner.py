"""The one way to fit. A flow assigns its `Work`, and the runner decides where each of the two functions runs.

An item's fits usually stay *together*: a worker plans, fits and reduces them, and the driver sees only the record.
That costs the driver the least. They are *spread* if the items are too few to fill the workers, if one is too large
for a batch, or if each single fit is to be saved: the driver then plans, and sends those as items in their own right.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.data.table import Table
from pipeline.execution.cache import FitCache
from pipeline.execution.calibrating import Interval, Uncalibrated
from pipeline.execution.ensemble import Ensembles, Fits, Results
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.planner import Planner
from pipeline.execution.queues import Queues
from pipeline.execution.session import Observer, Session
from pipeline.execution.small_jobs import is_small
from pipeline.execution.work import Calibrating, Lost, SingleFits, Work, identity_to_reduce
from pipeline.results import FitResult

_FEW_ITEMS = 32
_MOST_ITEMS, _MOST_ROWS = 2_000, 500_000  # that the driver plans at once

Records = list[tuple[Any, Any]]  # items, each with its record or with `Lost`


class Assignment(NamedTuple):
    work: Work
    chains: Sequence[int]  # of its fits. The first is the model; any other is slight beside it
    items: Callable[[], Iterable[Any]]  # read as workers come free. Those of one shard should come together
    size: int  # the number of items
    label: str  # of its progress
    fits_each: int = 1  # about how many fits of the model `plan` gives an item


class Tally:
    """The progress of some work, in single fits."""

    def __init__(self, observer: Observer, label: str, total: int) -> None:
        self.total = total
        self.done = 0
        self._show = partial(observer.progress, label)

    def add(self, fits: int) -> None:
        if self.done < self.total:  # which may be an estimate
            self.done = min(self.total, self.done + fits)
            self._show(self.done, self.total)

    def finish(self) -> None:
        if 0 < self.done < self.total:
            self.total = self.done
            self._show(self.done, self.total)


class Runner:
    """The workers are sent the experiment's rows once, and fetch those of any other group from the table.

    `sample` is a fit of the largest size, on which the chains are tried. Each group gets about so many fits.
    """

    def __init__(self, session: Session, experiment: Experiment, table: Table, sample: Fit, fits_each: int) -> None:
        self.session = session
        self.experiment = experiment  # with the rows on which the driver can plan
        self._table = table
        self._largest = sample.by
        counts = _counts(table, sample, fits_each)
        if session.is_small and not is_small(experiment.settings, experiment.chains, counts, _widest(experiment)):
            session.outgrow()
        self._queues = Queues(session, experiment, table, sample)
        self.planner = Planner(session, experiment, self._queues.shared, sample, counts)
        self.timings = self._queues.timings

    def turn_to(self, experiment: Experiment, *, sends_rows: bool) -> None:
        """Plan on these rows from now on. Unless they are sent, they may lack their features."""
        self.experiment = experiment
        if sends_rows:
            self._queues.send(experiment)

    def run(self, assignments: Iterable[Assignment], cache: FitCache | None = None) -> Iterator[Records]:
        """Every item with its record, a batch at a time. No batch has items of two assignments."""
        together = []
        for assignment in assignments:
            singles = assignment.fits_each * self.experiment.single_fits(assignment.chains[0])
            tally = Tally(self.session.observer, assignment.label, assignment.size * singles)
            if self._spreads(assignment, singles, cache):
                yield from self._spread(assignment, tally, cache)
                continue
            plans = {each: self.planner.plans[each] for each in assignment.chains}
            saved: set[int] = set()
            if cache:
                [model] = plans
                plans[model] = self._keyed(model, self._largest_first(assignment), cache)
                saved = yield from self._reuse(assignment, tally, cache)
            together.append((assignment, plans, saved, singles, tally))
        tallies = {}
        for assignment, plans, saved, singles, tally in together:
            items = _without(assignment.items(), saved)
            queue = self._queues.add(assignment.work, plans, items, assignment.size - len(saved), singles)
            tallies[queue] = tally, singles
        for tally, _ in islice(tallies.values(), 1):
            tally.add(0)
        for queue, records in self._queues.run():
            yield records
            tally, singles = tallies[queue]
            tally.add(len(records) * singles)

    def fit(
        self, fits: Sequence[Fit], tally: Tally | None = None, cache: FitCache | None = None, *, warns: bool = True
    ) -> list[FitResult]:
        """The results of single fits, which are spread over the workers. The runner must have no other work."""
        sent = [fit.moved(self.experiment.shard.in_table) for fit in fits]
        plans = {fit.chain: self.planner.plans[fit.chain] for fit in sent}
        found: dict[Fit, FitResult] = {}
        if cache:
            plans = {each: self._keyed(each, (fit for fit in sent if fit.chain == each), cache) for each in plans}
            found = {fit: result for fit in sent if (result := cache.load(fit))}
        if tally and plans:
            tally.add(len(found))
            self._queues.foresee(next(iter(plans.values())), tally.total - tally.done)
        for results in self._send([fit for fit in sent if fit not in found], plans, warns=warns):
            found |= results
            if cache:
                cache.save(list(results.values()))
            if tally:
                tally.add(len(results))
        return [replace(found[moved], test=fit.test) for fit, moved in zip(fits, sent, strict=True)]

    def finish(self, tally: Tally, model: int) -> None:
        """No more fits will be added to it."""
        tally.finish()
        self._queues.foresee(self.planner.plans[model], 0)

    def _spreads(self, assignment: Assignment, singles: int, cache: FitCache | None) -> bool:
        if singles == 1 and not assignment.work.needs_identity:
            return False
        plan = self.planner.plans[assignment.chains[0]]
        is_few = assignment.size < max(_FEW_ITEMS + 1, self.session.executor.count(None, "CPU"))
        is_large = plan.width == 1 and singles > self._queues.most_fits(plan)
        groups = self.experiment.dataset.members
        return bool(cache or is_few or is_large) and all(item.by in groups for item in assignment.items())

    def _spread(self, assignment: Assignment, tally: Tally, cache: FitCache | None) -> Iterator[Records]:
        for items in self._windows(assignment.items()):
            planned = assignment.work.plan(self.experiment, items)
            ensembles = Ensembles(self.experiment, self.planner.plans, planned)
            singles = self.fit(ensembles.single_fits, tally, cache)
            results = ensembles.results(
                self.experiment, self.planner.plans, singles, self.session.warn, self._intervals
            )
            yield self._reduce(assignment.work, items, planned, results)
        self.finish(tally, assignment.chains[0])

    def _intervals(self, items: list[Uncalibrated]) -> list[Interval | str]:
        sent = [item.moved(self.experiment.shard.in_table) for item in items]
        no_stages = {0: ChainPlan(0)}
        self._queues.add(
            Calibrating(), no_stages, sorted(sent, key=lambda item: self._table.home(item.by)), len(sent), 1
        )
        found = dict(chain.from_iterable(records for _, records in self._queues.run()))
        return [own.error if isinstance(own := found[item], Lost) else own for item in sent]

    def _reuse(self, assignment: Assignment, tally: Tally, cache: FitCache) -> Generator[Records, None, set[int]]:
        """The records of the items whose fits are all saved. Returns their places."""
        if not cache.had_fits:
            return set()
        saved, places = set[int](), iter(range(assignment.size))
        for items in self._windows(assignment.items()):
            found = {}
            for item, fits in zip(items, assignment.work.plan(self.experiment, items), strict=True):
                place = next(places)
                results = {name: result for name, fit in fits.items() if (result := cache.load(fit))}
                if len(results) == len(fits):
                    found[place] = item, fits, results
            if found:
                saved.update(found)
                yield self._reduce(assignment.work, *map(list, zip(*found.values(), strict=True)))
                tally.add(len(found))
        if not saved and self.planner.chose_gpu_for(assignment.chains[0]):
            self.session.notify(
                f"{assignment.label} runs on the GPU, so fits saved on the CPU do not serve. --gpus none reuses them."
            )
        return saved

    def _reduce(self, work: Work, items: list[Any], planned: list[Fits], results: list[Results]) -> Records:
        if work.loads_models:
            identity = identity_to_reduce(self.experiment, work, items, planned)
            records = self._queues.reduce(identity, work, items, results)
        else:
            records = work.reduce(self.experiment, items, results, self.session.warn)
        return list(zip(items, records, strict=True))

    def _keyed(self, model: int, fits: Iterable[Fit], cache: FitCache) -> ChainPlan:
        plan = self.planner.plans[model]

        def refit(repeats: Sequence[Fit]) -> list[FitResult]:
            found = dict(chain.from_iterable(map(dict.items, self._send(repeats, {model: plan}, warns=False))))
            return [found[fit] for fit in repeats]

        return cache.keyed(plan, fits, refit)

    def _largest_first(self, assignment: Assignment) -> Iterator[Fit]:
        """A large group's fit tells most of whether a model has changed."""
        largest = (item for item in assignment.items() if item.by == self._largest)
        others = (item for item in assignment.items() if item.by != self._largest)
        for item in chain(largest, others):
            yield from assignment.work.plan(self.experiment, [item])[0].values()

    def _send(self, fits: Sequence[Fit], plans: dict[int, ChainPlan], *, warns: bool) -> Iterator[dict[Fit, FitResult]]:
        alike = defaultdict(list)  # only fits of the same parameters can share a stack
        for fit in sorted(fits, key=lambda fit: self._table.home(fit.by)):
            alike[fit.chain, repr(fit.params) if plans[fit.chain].width > 1 else ""].append(fit)
        for (model, _), own in alike.items():
            self._queues.add(SingleFits(), {model: plans[model]}, own, len(own), 1)
        for _, records in self._queues.run(warns=warns):
            yield {
                fit: self.experiment.result(fit, each.error) if isinstance(each, Lost) else each
                for fit, each in records
            }

    def _windows(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        """As many items at a time as the driver can hold the fits of: at least as many rows as the table has."""
        window, rows = [], 0
        most = max(_MOST_ROWS, len(self.experiment.dataset))
        for item in items:
            window.append(item)
            rows += self._table.sizes[item.by]
            if rows >= most or len(window) == _MOST_ITEMS:
                yield window
                window, rows = [], 0
        if window:
            yield window


def _widest(experiment: Experiment) -> int:
    """The most numbers that a row gives to any chain, or takes from one."""
    schema = experiment.dataset.schema
    given = (each.width for each in experiment.inputs if not each.is_encoded and each.x is not None)
    return max(schema.width, schema.n_outputs, *given)


def _without(items: Iterable[Any], places: set[int]) -> Iterable[Any]:
    return (item for place, item in enumerate(items) if place not in places) if places else items


def _counts(table: Table, sample: Fit, fits_each: int) -> Counter[int]:
    """How many fits a chain has with each number of training rows, if every group is split like the sample's."""
    share = len(sample.train) / table.sizes[sample.by]
    counts = Counter[int]()
    for rows, groups in Counter(table.sizes.values()).items():
        counts[max(1, round(share * rows))] += groups * fits_each
    return counts
