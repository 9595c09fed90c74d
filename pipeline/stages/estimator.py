"""Stages that follow scikit-learn's protocol: estimators, and transformers ahead of them."""

import copy
import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base.messages import Caution, plain_list
from pipeline.base.threads import undisturbed
from pipeline.data.dataset import take
from pipeline.data.own_columns import TextForm
from pipeline.errors import InputError, describe, is_out_of_memory
from pipeline.models import estimator_checks, rapids
from pipeline.models.boosters import Validation, keep_from_writing
from pipeline.models.chain import Stage
from pipeline.models.columns import has_own_code, needing_raw_values, pass_through
from pipeline.models.early_stopping import fit_with_validation, stops_early
from pipeline.models.equivalents import cpu_equivalent, cpu_obstacle
from pipeline.models.estimators import gpu_obstacle, make_estimator
from pipeline.models.fit_arguments import label_forms, passing_groups, row_order, weigh, with_coded_class_weight
from pipeline.results import SavedStage
from pipeline.spec.settings import Fitting
from pipeline.stages import probes
from pipeline.stages.base import (
    EstimatorCost,
    FitContext,
    FitData,
    Head,
    LoadContext,
    StageContext,
    StageKind,
    StagePlan,
)
from pipeline.stages.column_trial import wanted_columns
from pipeline.stages.device_check import difference_on_gpu
from pipeline.stages.estimator_files import read_estimator
from pipeline.stages.factory import given_object
from pipeline.stages.fitted_estimator import FittedEstimator, as_taken, dense, taken_polars_types
from pipeline.stages.sample import Sample

_ALIKE_ROWS, _QUANTILE_TOLERANCE = 201, 0.04


class EstimatorKind(StageKind):
    """The plan's `details` say whether the user's function returns shared objects, of which a fit takes a copy."""

    takes_weights = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return True  # so that `inspect` can say why anything else is refused

    def own_columns(self, context: StageContext, built: Any, head: Head, settings: Fitting) -> TextForm | None:
        return wanted_columns(context, built, head, settings) if hasattr(built, "fit") else None

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        stage, schema = context.stage, context.schema
        _refuse_unfit(context, built)
        if not (context.index or stage.source == "builtin" or context.settings.given("scale")):
            part = needing_raw_values(built)
            sample.stop_scaling(sample.scaled_columns() if part else [], part)
        packages = {type(each).__module__.partition(".")[0] for each in estimator_checks.parts_of(built)}
        sample.libraries |= {"scikit-learn", *packages} - {"sklearn"}
        if context.settings.given("epochs") and estimator_checks.counts_its_own_epochs(built):
            sample.warnings.append(
                Caution("own-epochs", "is an estimator with its own number of epochs; --epochs is not for it.")
            )
        is_function = stage.source in ("file", "function")
        shares = is_function and estimator_checks.shares_state(built, context.builder(sample.x.shape[1:])())
        premises = {"whether each call returns a new estimator": not shares}
        uses_cuml = rapids.uses_cuml(built)
        premises["whether they use cuML"] = uses_cuml
        plan = StagePlan("ESTIMATE", uses_cuml, cpu_obstacle=cpu_obstacle(built), is_checked_on_gpu=True)
        plan = replace(plan, details=shares, premises=premises)
        if is_function:
            plan = replace(plan, build=estimator_checks.fingerprint(built))
        if not context.last and plan.cpu_obstacle:  # so the next stage is inspected on an input of the likely width
            width = getattr(built, "n_components", None) or sample.x.shape[1]
            sample.x = np.random.default_rng(0).normal(size=(len(sample.rows), width))
            return plan
        if not context.last:
            data, _ = self.training_data(context, sample.x, sample.rows, 0)
            sample.x = self.fit(replace(context, plan=plan), data).transform_training_rows(sample.x)
            return plan if uses_cuml else replace(plan, tag="PREP")
        _weight_arguments(
            context, copy.deepcopy(built) if shares else built, self.training_data(context, sample.x, sample.rows, 0)[0]
        )
        if stage.source != "builtin":
            if schema.quantiles and not (has_own_code(built) or uses_cuml):
                self._check_quantiles(replace(context, plan=plan), sample)
            ranks = hasattr(built, "predict_proba") or hasattr(built, "decision_function")
            return replace(plan, ranks=ranks, stops_early=stops_early(stage.name, built, context.settings.patience))
        built = context.with_encoded_columns().builder(sample.x.shape[1:])()
        with_coded_class_weight(stage, schema.classes, context.dataset.y[sample.rows])
        estimator_checks.check_parameters(stage.name, built)
        obstacle = gpu_obstacle(stage.name, stage.params, schema.task, schema.n_outputs)
        cost = EstimatorCost(stage.name, math.prod(sample.x.shape[1:]))
        return replace(plan, wants_gpu=not obstacle, gpu_obstacle=obstacle, cost=cost)

    def _check_quantiles(self, context: FitContext, sample: Sample) -> None:
        """On rows that are all alike, with targets from 0 to 1, each quantile is its own level."""
        first, levels = np.zeros(_ALIKE_ROWS, int), context.schema.quantiles
        data = FitData(take(sample.x, first), np.linspace(0, 1, _ALIKE_ROWS)[:, None], sample.rows[first], 0)
        try:
            with warnings.catch_warnings(action="ignore"):
                found = np.sort(np.ravel(self.fit(context, data).predict(take(sample.x, first[:1])).values))
        except Exception:  # some refuse such rows, and then only its scores can tell
            return
        if len(found) == len(levels) and np.abs(found - levels).max() > _QUANTILE_TOLERANCE:
            raise InputError(
                f"{context.stage.name} aims at about {plain_list([f'{each:.2f}' for each in found])}, and not at "
                "--quantiles. Give it a quantile loss with those levels."
            )

    def check_on_gpu(self, context: FitContext, data: FitData) -> str:
        parts = estimator_checks.parts_of(_new_estimator(context, data))
        has_trees = any("Forest" in type(part).__name__ for part in parts)
        return difference_on_gpu(self, context, data, has_trees=has_trees)

    def fit(self, context: FitContext, data: FitData) -> FittedEstimator:
        """A classifier is given the classes in the first form that it accepts."""
        context = context.for_rows(len(data.rows))
        estimator = _new_estimator(context, data)
        if not context.schema.classes:
            return _fit(context, estimator, data, data.y[:, 0] if data.y.shape[1] == 1 else data.y)
        from_file = context.settings.data is not None
        forms = label_forms(context.dataset, context.stage, estimator, data.y, from_file=from_file)
        refusals: list[Exception] = []
        for labels in forms:
            if refusals:
                np.random.seed(data.seed)
                estimator = _new_estimator(context, data)
            try:
                return _fit(context, estimator, data, labels[data.y], labels)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                refusals.append(error)
        first, last = describe(refusals[0]), describe(refusals[-1])
        if first == last:
            raise refusals[0]
        raise InputError(f"{first}; and with its classes in another form, {last}") from refusals[0]

    def load(self, context: LoadContext, saved: SavedStage) -> FittedEstimator:
        estimator = read_estimator(saved, require_trust=context.users_names)
        fitted = FittedEstimator(context, estimator, saved.arrays.get("classes"))
        probes.check_probe(saved, fitted.answer)
        return fitted

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        fitted = self.load(context, saved)  # which checks it
        suffix = "skops" if "skops" in saved.files else "pickle"
        entry, file = exported(context, saved, saved.files[suffix], suffix)
        return entry | {"polars": taken_polars_types(context, fitted.estimator)}, file


def exported(
    context: LoadContext, saved: SavedStage, file: bytes, suffix: str = "skops"
) -> tuple[dict[str, Any], bytes]:
    classes = {"classes": saved.arrays["classes"].tolist()} if "classes" in saved.arrays else {}
    return {"file": f"{context.index}.{suffix}", **classes}, file


def _refuse_unfit(context: FitContext, built: Any) -> None:
    stage = context.stage
    estimator_checks.check_protocol(stage.name, built, context.schema.task, last=context.last)
    if stage.source == "object":
        estimator_checks.check_clone(stage.name, given_object(stage))


def _new_estimator(context: FitContext, data: FitData) -> Any:
    stage, classes, gpu = context.stage, context.schema.classes, context.plan.device == "GPU"
    if gpu:
        rapids.load()
    if stage.source != "builtin":
        with undisturbed():  # the function may choose its parameters at random
            random.seed(data.seed)
            estimator = context.builder(data.x.shape[1:])()
        estimator = estimator if gpu else cpu_equivalent(estimator)
        estimator = copy.deepcopy(estimator) if context.plan.details else estimator
        for part in estimator_checks.parts_of(estimator):
            keep_from_writing(part)
        if context.group_columns and not context.index and hasattr(data.x, "iloc"):
            estimator = copy.deepcopy(estimator)
            pass_through(estimator, list(range(data.x.shape[1]))[-context.group_columns :])
        return estimator
    name, params = stage.name, with_coded_class_weight(context.with_encoded_columns().stage, classes, data.y)
    if classes and name != "baseline" and data.y.min() == data.y.max():
        warnings.warn(
            Caution("one-class", "some fits had one class among their training rows, and predict that class"),
            stacklevel=1,
        )
        name, params, gpu = "baseline", {}, False
    schema = context.schema
    return make_estimator(
        name, params, schema.task, schema.n_outputs, seed=data.seed, gpu=gpu, quantiles=schema.quantiles
    )


def _fit(
    context: FitContext, estimator: Any, data: FitData, target: np.ndarray, labels: np.ndarray | None = None
) -> FittedEstimator:
    """`labels` has the label that `target` uses for each of our class codes."""
    stage, groups = context.stage, context.dataset.units
    order = row_order(estimator, None if context.dataset.times is None else context.dataset.times[data.rows])
    if order is not None:
        data, target = data.take(order), target[order]
    target = _target_as_given(context, estimator, target)
    validation = None
    if context.plan.stops_early:
        held = context.validation_rows(data)
        watched = data.take(held)
        validation = Validation(as_taken(context, estimator, watched.x), target[held], watched.weights)
        data, target = data.take(~held), target[~held]
    weights = _weight_arguments(context, estimator, data) if context.last else {}
    if stage.source == "builtin" and rapids.is_cuml(estimator):
        own = rapids.pose_to_cuml(stage.name, estimator, target, weights.get("sample_weight"), data.x.shape[1])
        weights = {} if own is None else {"sample_weight": own}
    x, y = as_taken(context, estimator, data.x), target
    with passing_groups(
        estimator, None if groups is None or stage.source == "builtin" else groups[data.rows]
    ) as routed:
        if not context.last:
            output = dense(estimator.fit_transform(x, y, **routed))
            output = output if order is None else output[np.argsort(order)]
            return FittedEstimator(context, estimator, None, output, data.x)
        # The first stage's rows are made for this fit alone, so a built-in need not copy them.
        may_overwrite = stage.is_builtin("linear", "ridge") and context.index == 0 and context.plan.device == "CPU"
        with _overwriting(estimator) if may_overwrite else nullcontext():
            if validation:
                fit_with_validation(estimator, x, y, weights | routed, context.settings.patience, validation)
            else:
                estimator.fit(x, y, **weights, **routed)
    codes = None if labels is None else _class_codes(estimator, labels)
    return FittedEstimator(context, estimator, codes, training_rows=data.x)


def _target_as_given(context: FitContext, estimator: Any, target: np.ndarray) -> np.ndarray:
    """To the libraries' own estimators its shape and type make no difference."""
    dataset = context.dataset
    if context.stage.source == "builtin" or not has_own_code(estimator):
        return target
    if dataset.target_type and not context.schema.classes:
        typed = target.astype(dataset.target_type)
        target = typed if typed.dtype.kind == "f" or np.array_equal(typed, target) else target
    return target[:, None] if dataset.target_is_column else target


def _weight_arguments(context: FitContext, estimator: Any, data: FitData) -> dict[str, np.ndarray]:
    balances = bool(context.settings.class_weight) and not context.stage.is_builtin("baseline")
    balanced = data.weights if balances else None
    return weigh(estimator, context.stage.name, context.dataset.weights_of(data.rows), balanced)


@contextmanager
def _overwriting(estimator: Any) -> Iterator[None]:
    copies, estimator.copy_X = estimator.copy_X, False
    yield
    estimator.copy_X = copies


def _class_codes(estimator: Any, labels: np.ndarray) -> np.ndarray:
    """Our code for each of the estimator's classes, which lack any that the training rows lacked."""
    codes = {label: code for code, label in enumerate(labels.tolist())}
    classes = rapids.to_host(estimator.classes_).tolist()
    if unknown := [each for each in classes if each not in codes]:
        raise ValueError(f"its classes_ has {unknown[0]!r}, which is not one of the labels that it was given")
    return np.array([codes[each] for each in classes], np.int64)


KIND = EstimatorKind()
