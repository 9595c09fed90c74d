"""Training without a store, for the scikit-learn estimators."""

from dataclasses import replace

from cachetools import LRUCache

from pipeline.base.hashing import digest
from pipeline.data.dataset import SHUFFLED
from pipeline.data.table import HeldTable
from pipeline.data.usable_groups import skipped_groups, trainable_groups
from pipeline.errors import InputError, RunError
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.loading.held import read_held
from pipeline.execution.loading.splitting import find_split, stated_split, with_split
from pipeline.execution.runner import Runner
from pipeline.execution.session import Session
from pipeline.models.chain import Chain
from pipeline.models.lengths import own_settings
from pipeline.registry.hold_out import final_fit
from pipeline.registry.recipes import held_recipe
from pipeline.results import Curve
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Fitting
from pipeline.store.group_records import PackedModel
from pipeline.store.model_version import Version

_checked: LRUCache[str, ChainPlan] = LRUCache(64)  # checking an engine takes many times as long as a fit


def train_unsaved(
    settings: Fitting, chain: Chain, session: Session, arguments: Arguments
) -> tuple[Version, Curve | None]:
    """What `train` would store and, without --by, the loss curve of the chain's last network. It runs inline."""
    chain = chain.in_process
    stated = stated_split(settings, arguments)
    experiment, table = read_held(settings, [chain], arguments, session, stated or SHUFFLED)
    if stated is None:
        experiment = _with_found_split(experiment, table, session)
    groups, skipped = trainable_groups(experiment.dataset) if settings.by else ([None], {})
    if skipped:
        session.warn(skipped_groups(skipped))
    fits = [final_fit(experiment, by) for by in groups]
    sample = max(fits, key=lambda fit: len(fit.train))

    runner = Runner(session, experiment, table, sample, 1)
    key = _shapes_key(experiment, runner.planner.plans[0], sample)
    if known := _checked.get(key):
        runner.planner.adopt(known)
    runner.planner.complete()
    _checked[key] = runner.planner.plans[0]
    results = runner.fit(fits)

    models = {}
    for by, result in zip(groups, results, strict=True):
        if not result.artifact:
            raise RunError(f"The fit failed{f' for {by!r}' if by else ''}. {result.error.rstrip('.')}.")
        models[by] = PackedModel.of(result.artifact)
    curves = [] if settings.by else list(results[0].curves.values())
    version = Version.unsaved(held_recipe(experiment), models, chain.name, settings.backend)
    return version, curves[-1] if curves else None


def _with_found_split(experiment: Experiment, table: HeldTable, session: Session) -> Experiment:
    """For early stopping's rows. No score is reported, so every column stays a feature."""
    settings, dataset = experiment.settings, experiment.dataset
    holds_out = settings.patience or settings.validation_size
    [chain] = experiment.chains
    may_hold_out = chain.is_bagged or any(own_settings(stage, settings) for stage in chain.stages)
    if not (holds_out or may_hold_out or chain.has_users_code):  # whose callbacks may ask for such rows
        return experiment
    try:
        split = find_split(table.given, dataset, experiment.settings)
    except InputError:
        if holds_out:
            raise
        return experiment
    dataset = with_split(table.given, dataset, split, settings, session.warn)
    table.whole = replace(experiment.shard, dataset=dataset)
    return experiment.on(table.whole)


def _shapes_key(experiment: Experiment, plan: ChainPlan, sample: Fit) -> str:
    """Of all that an engine's check depends on."""
    [chain], [own] = experiment.chains, experiment.inputs
    rows = own.width if own.is_encoded else (own.x.shape[1:], str(getattr(own.x, "dtype", "")))
    shapes = own.schema.inputs, rows, own.schema.n_outputs, experiment.dataset.weights is None
    sizes = own.schema.by and len(sample.train)
    builds = [stage.build for stage in plan.stages]
    given = experiment.settings.model_dump(exclude={"seed"}, exclude_unset=True)
    return digest(chain.fingerprint, builds, given, shapes, sizes)
