"""Digests of what determines a fit, so that finished work is reused exactly when it would come out the same."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.hashing import digest
from pipeline.models.chain import Chain
from pipeline.results import FitResult
from pipeline.spec.settings import Fitting
from pipeline.store.run_folder import RunFolder


def recipe_digest(chain: Chain, settings: Fitting, *, network: bool = True) -> str:
    """A model's code and parameters, and the settings that shape its training."""
    names = settings.affecting("fits") + (settings.affecting("networks") if network else [])
    values = settings.model_dump(include=set(names))
    # A repeatable setting counts only when it is used, which keeps format 1's digests valid.
    return digest(chain.fingerprint, {name: value for name, value in values.items() if value != ()})


def own_builds(chain: Chain, plan: ChainPlan) -> list[str]:
    """What each stage of the user's own was built as. Parameters and libraries say all about a built-in."""
    stages = zip(chain.stages, plan.stages, strict=False)
    return [planned.build for stage, planned in stages if stage.source != "builtin"]


def build_digest(builds: Sequence[str], libraries: Mapping[str, str]) -> str:
    """All that makes a model the same model, beyond its recipe. Our own version is no part of it."""
    return digest(builds, {name: version for name, version in libraries.items() if name != "manyfit"})


class FitCache:
    """The fits that a run folder has saved. Without a folder, nothing is ever found."""

    def __init__(self, experiment: Experiment, folder: RunFolder | None, *, in_memory: bool) -> None:
        self.results: list[FitResult] = []  # this run's, if they are kept `in_memory`
        self._in_memory = in_memory
        self._experiment, self._folder = experiment, folder
        self._data = experiment.fingerprint() if folder else ""
        self._digests: dict[str, str] = {}  # by model
        self.had_fits = bool(folder and folder.saved_keys())

    def saved(self, plan: ChainPlan, fits: Iterable[Fit]) -> Iterator[tuple[Fit, FitResult]]:
        """Those of `fits` that need not be fitted again, with their results."""
        if not self._folder:
            return
        name = self._experiment.chains[plan.chain].name
        if name not in self._digests:
            self._digests[name] = self._digest(plan)
        if saved := self._folder.saved_keys():
            for fit in fits:
                if (key := self._key(name, fit)) in saved:
                    yield from ((fit, replace(result, model=name)) for result in self._folder.load([key]))

    def save(self, finished: Sequence[tuple[Fit, FitResult]]) -> list[FitResult]:
        if not self._folder:
            return [result for _, result in finished]
        results = [replace(result, key=self._key(result.model, fit)) for fit, result in finished]
        self._folder.save(results)
        return results

    def record(self, result: FitResult) -> None:
        """Count a fit, new or reused, as part of this run."""
        if self._folder:
            self._folder.record(result)
        if self._in_memory:
            self.results.append(result)

    def successes(self, model: str) -> Iterator[FitResult]:
        if self._folder:
            return self._folder.recorded(model)
        return (result for result in self.results if result.model == model and result.prediction)

    def _digest(self, plan: ChainPlan) -> str:
        """What `retrain` compares too (recipe, builds and libraries), and the data, the devices and the engine."""
        chain = self._experiment.chains[plan.chain]
        recipe = recipe_digest(chain, self._experiment.settings, network=any(each.uses_epochs for each in plan.stages))
        builds = [(stage.build, stage.device) for stage in plan.stages]
        view = self._experiment.views.get(plan.chain)
        return digest(recipe, view.fingerprint() if view else self._data, builds, plan.engine, plan.libraries)

    def _key(self, model: str, fit: Fit) -> str:
        parts = self._digests[model], fit.split, fit.by, fit.seed, fit.train, fit.test
        return digest(*parts, *filter(None, [fit.params, fit.shuffling and vars(fit.shuffling)]))
