"""Fitting and using the stages that are Keras networks. Import this only after `load_keras`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.data.splits import hold_out
from pipeline.errors import InputError
from pipeline.seeds import derive_seed
from pipeline.stages.keeping import keep_network
from pipeline.stages.making import maker
from pipeline.stages.records import Plan, Study
from pipeline.stages.targets import TargetScale, balanced_weights, network_prediction
from pipeline.stages.work import Work
from pipeline.training import saving
from pipeline.training.contract import Network, Replica, Rows, Schedule
from pipeline.training.engines import fit_networks

_VALIDATION_SHARE = 0.1


def network_input(x: Any) -> np.ndarray:
    """An array of numbers, of any type: each model converts it to its own."""
    array = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    try:
        return array if array.dtype.kind in "iuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"A network takes numbers ({error}). Give X as a data frame, whose text is encoded.") from None


def request(study: Study, plan: Plan, index: int, input_shape: tuple[int, ...]) -> Network:
    stages, settings, facts = study.chains[plan.chain].stages, study.settings, plan.stages[index].facts
    assert facts
    return Network(
        stages[index].name,
        maker(stages[index], input_shape, study.dataset.schema.task, study.n_outputs),
        input_shape,
        facts.goal,
        study.n_outputs,
        encodes=index < len(stages) - 1,
        schedule=Schedule(settings.epochs, settings.batch_size, settings.patience),
        owner="" if stages[index].source == "builtin" else f"{plan.token}/{index}",
    )


def replica(work: Work, study: Study, plan: Plan, index: int, x: np.ndarray) -> tuple[Replica, TargetScale | None]:
    """The fit as an engine takes it, with validation rows cut from the training rows if anything watches them."""
    chain, settings, facts = study.chains[plan.chain], study.settings, plan.stages[index].facts
    assert facts
    y, scale = work.targets(study, chain, chain.stages[index])
    weights = balanced_weights(y) if settings.class_weight and facts.goal == "classification" else None
    seed = derive_seed(work.fit.seed, index)
    if not (settings.patience or settings.validation_size or facts.wants_validation):
        return Replica(seed, Rows(x, y, weights)), scale
    share = settings.validation_size or _VALIDATION_SHARE
    held = np.isin(work.fit.train, hold_out(study.dataset, work.fit.train, share, derive_seed(seed, "validation"))[1])
    train, validation = (Rows(x[side], y[side], None if weights is None else weights[side]) for side in (~held, held))
    return Replica(seed, train, validation), scale


def fit_together(works: Sequence[Work], study: Study, plan: Plan, index: int) -> None:
    """Train stage `index` of each fit, in one call of the engine for each input shape, and hand on the outputs."""
    stage, stage_plan = study.chains[plan.chain].stages[index], plan.stages[index]
    assert stage_plan.choice
    on_gpu = stage_plan.device == "GPU"
    ready: dict[tuple[int, ...], list[tuple[Work, Replica, TargetScale | None, np.ndarray, np.ndarray]]] = {}
    for work in works:
        try:
            x_train, x_test = map(network_input, work.inputs(study))
            prepared = replica(work, study, plan, index, x_train)
            ready.setdefault(x_train.shape[1:], []).append((work, *prepared, x_train, x_test))
        except Exception as error:
            work.fail(stage.name, error)
    for shape, alike in ready.items():
        network = request(study, plan, index, shape)
        results = fit_networks(network, stage_plan.choice, [each[1] for each in alike])
        for (work, fitted, scale, x_train, x_test), trained in zip(alike, results, strict=True):
            try:
                if isinstance(trained, Exception):
                    raise trained
                work.outcome.curves[stage.name] = trained.curve
                _hand_on(work, trained.apply, trained.form, network.encodes, scale, x_train, x_test)
                if kept := work.outcome.kept:
                    keep_network(kept, stage, trained, fitted.seed, x_train)
                    work.keep_scale(None if network.encodes else scale)
            except Exception as error:
                work.fail(stage.name, error, on_gpu=on_gpu)


def apply_frozen(work: Work, study: Study, plan: Plan, index: int) -> None:
    chain, schema = study.chains[plan.chain], study.dataset.schema
    stage, encodes = chain.stages[index], index < len(chain.stages) - 1
    frozen = saving.frozen(stage.payload, schema.task, encodes)
    # It learned nothing from these rows, so its output is taken to be in the target's own units.
    scale = None if schema.classes else TargetScale.learn(study.dataset.y[:1], log=False, standardise=False)
    x_train, x_test = map(network_input, work.inputs(study))
    _hand_on(work, frozen.apply, frozen.form, encodes, scale, x_train, x_test)
    if kept := work.outcome.kept:
        kept.networks[stage.fingerprint] = stage.payload
        kept.stages.append({"kind": "frozen", "network": stage.fingerprint, "needs_code": False, "form": frozen.form})
        work.keep_scale(None if encodes else scale)


def flat(encoding: np.ndarray) -> np.ndarray:
    return encoding.reshape(len(encoding), -1).astype(np.float64)


def _hand_on(
    work: Work, apply: Any, form: str, encodes: bool, scale: TargetScale | None, x_train: np.ndarray, x_test: np.ndarray
) -> None:
    if encodes:
        encoded = flat(apply(x_train))
        work.handed = encoded, flat(apply(x_test)) if len(x_test) else encoded[:0]
    elif len(x_test):
        work.outcome.prediction = network_prediction(apply(x_test), form, scale)
