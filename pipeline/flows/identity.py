"""Digests of what determines a fit, so that finished work is reused exactly when it would come out the same."""

from pipeline.models.chain import Chain
from pipeline.seeds import digest
from pipeline.spec.settings import Fitting
from pipeline.stages.records import Fit, Plan, Study

_FOR_ALL = {"seed", "scale", "scale_target", "log_target", "class_weight"}
_FOR_NETWORKS = {"epochs", "batch_size", "patience", "validation_size", "backend"}


def recipe_digest(chain: Chain, settings: Fitting, *, network: bool = True) -> str:
    """A model's code and parameters, and the settings that shape its training."""
    return digest(chain.fingerprint, settings.model_dump(include=_FOR_ALL | _FOR_NETWORKS if network else _FOR_ALL))


def plan_digest(study: Study, plan: Plan, data: str) -> str:
    """The recipe, and also the data, what was really built, the engine, the devices and the libraries' versions."""
    recipe = recipe_digest(study.chains[plan.chain], study.settings, network="keras" in plan.libraries)
    return digest(recipe, data, [(stage.build, stage.device) for stage in plan.stages], plan.engine, plan.libraries)


def fit_key(plan: str, fit: Fit) -> str:
    return digest(plan, fit.split, fit.by, fit.seed, fit.train, fit.test)
