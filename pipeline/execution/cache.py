"""Digests of what determines a fit, so that finished work is reused exactly when it would come out the same."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.hashing import digest
from pipeline.models.chain import Chain
from pipeline.results import FitResult
from pipeline.spec.settings import Fitting
from pipeline.store.run_checkpoints import decode_fit

if TYPE_CHECKING:
    from pipeline.store.run_folder import RunFolder


_SAME_FITS_SINCE = "0.1.0"  # a release that changes what a saved fit would hold must put its own version here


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


def fit_key(model: str, fit: Fit) -> str:
    """`model` is the digest of all that a model's fits have in common."""
    parts = model, fit.split, fit.by, fit.seed, fit.train, fit.test
    return digest(*parts, *filter(None, [fit.params, fit.shuffling and vars(fit.shuffling)]))


def unpacked(results: Iterable[FitResult | bytes]) -> Iterator[FitResult]:
    return (decode_fit("", each) if isinstance(each, bytes) else each for each in results)


class FitCache:
    """The fits that a run folder has saved. Without a folder, nothing is ever found.

    `fingerprint` gives that of the data, as a chain sees it.
    """

    def __init__(
        self,
        experiment: Experiment,
        folder: "RunFolder | None" = None,
        fingerprint: Callable[[int], str] = str,
        *,
        in_memory: bool = False,
    ) -> None:
        self.results: list[FitResult | bytes] = []  # this run's, if they are kept `in_memory`
        self._in_memory = in_memory
        self._experiment, self._folder, self._fingerprint = experiment, folder, fingerprint
        self._digests: dict[str, str] = {}  # by model
        self.had_fits = bool(folder and folder.saved_keys())

    def digests(self, plans: Sequence[ChainPlan]) -> dict[int, str]:
        """By chain, for `fit_key`."""
        found = {}
        for plan in plans if self._folder else ():
            name = self._experiment.chains[plan.chain].name
            if name not in self._digests:
                self._digests[name] = self._digest(plan)
            found[plan.chain] = self._digests[name]
        return found

    def saved(self, plan: ChainPlan, fits: Iterable[Fit]) -> Iterator[tuple[Fit, FitResult]]:
        """Those of `fits` that need not be fitted again, with their results."""
        if not self._folder:
            return
        name, common = self._experiment.chains[plan.chain].name, self.digests([plan])[plan.chain]
        if saved := self._folder.saved_keys():
            for fit in fits:
                if (key := fit_key(common, fit)) in saved:
                    yield from ((fit, replace(result, model=name)) for result in self._folder.load([key]))

    def save(self, finished: Sequence[tuple[Fit, FitResult]]) -> list[FitResult]:
        if not self._folder:
            return [result for _, result in finished]
        results = [replace(result, key=fit_key(self._digests[result.model], fit)) for fit, result in finished]
        self._folder.save(results)
        return results

    def record(self, result: FitResult) -> None:
        """Count a fit, new or reused, as part of this run."""
        if self._folder:
            self._folder.record(result)
        if self._in_memory:
            self.results.append(result)

    def keep(self, model: str, fits: Sequence[tuple[str | None, int, str, bytes]]) -> None:
        """Save and record fits that a worker has packed: each one's group, split, key and checkpoint."""
        if self._folder:
            self._folder.keep(model, fits)
        if self._in_memory:
            self.results += [checkpoint for *_, checkpoint in fits]

    def successes(self, model: str) -> Iterator[FitResult]:
        if self._folder:
            return self._folder.recorded(model)
        return (result for result in unpacked(self.results) if result.model == model and result.prediction)

    def _digest(self, plan: ChainPlan) -> str:
        """What `retrain` compares too (recipe, builds and libraries), and the data, the devices and the engine."""
        chain = self._experiment.chains[plan.chain]
        recipe = recipe_digest(chain, self._experiment.settings, network=any(each.uses_epochs for each in plan.stages))
        builds = [(stage.build, stage.device) for stage in plan.stages]
        libraries = plan.libraries | {"manyfit": _SAME_FITS_SINCE}
        return digest(recipe, self._fingerprint(plan.chain), builds, plan.engine, libraries)
