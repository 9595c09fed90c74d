"""The account of a cross-validation's fits: which are already saved, and where new ones go."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from pipeline.flows.fitting import Fitter, Order
from pipeline.flows.identity import fit_key, plan_digest
from pipeline.results import FitResult
from pipeline.scoring.summary import Scoreboard
from pipeline.stages.records import Fit, Outcome, Plan
from pipeline.store.run_folder import RunFolder


class Ledger:
    """Takes fits from the run folder where it can, and has the rest fitted. `results` collects them, if given."""

    def __init__(self, folder: RunFolder | None, results: list[FitResult] | None = None) -> None:
        self.folder, self._results = folder, results

    def successes(self, model: str) -> Iterator[FitResult]:
        """The successful fits of a model that have been entered."""
        if self.folder:
            return self.folder.recorded(model)
        return (result for result in self._results or () if result.model == model and result.prediction)

    def run(self, fitter: Fitter, fits: Callable[[], Iterator[Fit]], each: int, board: Scoreboard) -> None:
        """Put `each` fits of every chain on the board."""
        study, observer, folder = fitter.study, fitter.session.observer, self.folder
        data = study.fingerprint() if folder else ""
        digests = [plan_digest(study, plan, data) for plan in fitter.plans]
        saved = set(folder.saved_keys()) if folder else set()
        done: Counter[str] = Counter()

        def enter(result: FitResult) -> None:
            board.add(result)
            done[result.model] += 1
            if folder:
                folder.record(result)
            if self._results is not None:
                self._results.append(result)
            observer.progress(result.model, done[result.model], each)

        def unsaved(plan: Plan) -> Iterator[Fit]:
            for fit in fits():
                if folder and saved and (key := fit_key(digests[plan.chain], fit)) in saved:
                    enter(replace(next(folder.load([key])), model=study.chains[plan.chain].name))
                    orders[plan.chain].left -= 1
                else:
                    yield fit

        def result_of(plan: Plan, fit: Fit, outcome: Outcome) -> FitResult:
            name, key = study.chains[plan.chain].name, fit_key(digests[plan.chain], fit)
            found = outcome.prediction, plan.engine, outcome.error, outcome.curves
            return FitResult(name, fit.split, fit.by, key, len(fit.train), fit.test, *found)

        orders = [Order(plan, unsaved(plan), each) for plan in fitter.plans]
        observer.progress(study.chains[0].name, 0, each)
        for plan, finished in fitter.run(orders):
            results = [result_of(plan, fit, outcome) for fit, outcome in finished]
            if folder:
                folder.save(results)
            for result in results:
                enter(result)
