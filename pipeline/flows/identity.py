"""Digests of what determines a fit, so that finished work is reused exactly when it would come out the same."""

from collections.abc import Mapping, Sequence

from pipeline.models.chain import Chain
from pipeline.seeds import digest
from pipeline.spec.settings import Fitting
from pipeline.stages.records import Fit, Plan, Study

_FOR_ALL = {"seed", "scale", "scale_target", "log_target", "class_weight"}
_NEWER = ("raw", "missing")
_FOR_NETWORKS = {"epochs", "batch_size", "patience", "validation_size", "backend"}


def recipe_digest(chain: Chain, settings: Fitting, *, network: bool = True) -> str:
    """A model's code and parameters, and the settings that shape its training."""
    names = _FOR_ALL | _FOR_NETWORKS if network else _FOR_ALL
    # Settings that are newer than format 1 count only when used, which keeps its digests valid.
    return digest(
        chain.fingerprint, settings.model_dump(include=names | {name for name in _NEWER if getattr(settings, name)})
    )


def own_builds(chain: Chain, plan: Plan) -> list[str]:
    """What each stage of the user's own was built as. Parameters and libraries say all about a built-in."""
    stages = zip(chain.stages, plan.stages, strict=False)
    return [planned.build for stage, planned in stages if stage.source != "builtin"]


def build_digest(builds: Sequence[str], libraries: Mapping[str, str]) -> str:
    """All that makes a model the same model, beyond its recipe. Our own version is no part of it."""
    return digest(builds, {name: version for name, version in libraries.items() if name != "manyfit"})


def plan_digest(study: Study, plan: Plan, data: str) -> str:
    """What `retrain` compares too (recipe, builds, libraries), and the data, the engine and the devices."""
    recipe = recipe_digest(study.chains[plan.chain], study.settings, network="keras" in plan.libraries)
    return digest(recipe, data, [(stage.build, stage.device) for stage in plan.stages], plan.engine, plan.libraries)


def fit_key(plan: str, fit: Fit) -> str:
    return digest(plan, fit.split, fit.by, fit.seed, fit.train, fit.test)
