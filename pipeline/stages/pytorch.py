"""Stages that are PyTorch modules. `pipeline.training.pytorch` does the work, and is imported when one is met."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.messages import Caution
from pipeline.base.role import current_role
from pipeline.errors import InputError
from pipeline.models.chain import Stage
from pipeline.results import SavedStage
from pipeline.spec.settings import Cv
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageContext, StagePlan, exported_with
from pipeline.stages.neural import (
    AppliedNetwork,
    NeuralKind,
    check_probe,
    check_quantile_loss,
    check_scaled_target,
    explaining_the_width,
    input_scale_warnings,
    network_input,
    rebuilding,
    require_code,
    suit_scaling,
    target_scale_warnings,
)
from pipeline.stages.probes import warn_of_no_probe
from pipeline.stages.sample import Sample
from pipeline.store.arrays import as_npz
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.engine import Engine
from pipeline.training.forms import agree, probe_rows
from pipeline.training.pytorch.inference import TrainedModule, give_inputs, load_module
from pipeline.training.spec import Footprint, Network, NetworkFacts, Replica

_STACK_STEP_SECONDS = 50e-6, 2e-3  # for one replica on a CPU; for a whole stack on a GPU, which is an estimate
_DENSE_STEP_SECONDS = 5e-6, 2e-3
_LOOP_STEP_SECONDS = 0.5e-3, 1e-3
_STATE = "state/"
_EXACT = 2**24  # all inputs travel in one tensor of floats


class PyTorchKind(NeuralKind):
    takes_named_inputs = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        if stage.source not in ("file", "function"):
            return False
        parts = built() if isinstance(built(), tuple | list) else [built()]  # which may be what imports PyTorch
        torch = sys.modules.get("torch")
        return bool(torch and any(isinstance(each, torch.nn.Module) and not hasattr(each, "fit") for each in parts))

    def builder(self, context: StageContext, input_shape: tuple[int, ...]) -> Callable[[], Any]:
        build, inputs = context.builder(input_shape), context.inputs

        def with_inputs() -> Any:
            built = build()
            give_inputs(built[0] if isinstance(built, tuple | list) else built, inputs)
            return built

        return with_inputs if inputs else build

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        import torch

        from pipeline.training.pytorch import listening, validation
        from pipeline.training.pytorch.build import build_module, state_of
        from pipeline.training.pytorch.engines import objective_of, suits_a_cpu_stack

        settings, network = context.settings, self.network(context, sample.x.shape[1:], context.schema.task)
        first = build_module(network.build, 0)
        validation.refuse_shared_state(first, build_module(network.build, 0))
        counts_batches = context.steps.get("total_steps", 0) > settings.epochs and len(context.steps) == 1
        if counts_batches and first.schedule and first.schedule.is_assumed:
            raise InputError(
                "The function counts batches with `total_steps`, and its scheduler would be stepped once an epoch. "
                "Return {'scheduler': scheduler, 'interval': 'step'} in its place, or 'epoch' if you mean that."
            )
        if any(each.codes > _EXACT for each in context.inputs):
            raise InputError(f"An array of X has integers past {_EXACT:,}. Number its codes from 0, or make it floats.")
        if getattr(first.loss, "pos_weight", None) is not None and context.schema.positive == 0:
            positive, other = context.schema.classes
            sample.warnings.append(
                Caution(
                    "inverted-pos-weight",
                    f"has a pos_weight, which weighs the class that sorts second, {other!r}, and not {positive!r}. "
                    "Give its inverse, or use --class-weight balanced.",
                )
            )
        spare = build_module(network.build, 0).module
        with explaining_the_width(context, sample):
            suit_scaling(context, sample, partial(listening.needs_of, spare))
            x = network_input(sample.x)
            objective = objective_of(network, x)
        first_layer = next(each for each in spare.modules() if not list(each.children()))
        if isinstance(first_layer, torch.nn.Linear) and not context.inputs:
            sample.warnings += input_scale_warnings(context, sample)
        watches = bool(first.schedule and first.schedule.watches_validation)
        facts = NetworkFacts(objective.goal, first.is_trainable, wants_validation=watches)
        check_quantile_loss(context, facts, getattr(first.loss, "__module__", "").startswith("torch."))
        is_weighted = context.dataset.weights is not None or settings.class_weight
        if is_weighted and facts.trainable and not objective.reduction:
            raise InputError(
                "The loss is not a mean or a sum of each row's loss, so the rows cannot be weighed. "
                "Use one that is, without class weights of its own."
            )
        if objective.smallest_batch > settings.batch_size:
            raise InputError("The module cannot train on a single row, as BatchNorm cannot. Raise --batch-size.")
        redrawn = TrainedModule(spare, {**objective.about, "form": objective.form if context.last else "values"})
        check_scaled_target(context, facts, partial(validation.is_bounded, redrawn, x[:16]))
        untrained = TrainedModule(first.module, objective.about)
        products = validation.products_of(untrained, x)
        if not context.last:
            sample.x = validation.encoding_of(untrained, x)
        sample.libraries.add("torch")
        sample.warnings += target_scale_warnings(context, sample, facts)
        stacks = suits_a_cpu_stack(first, products, settings.batch_size)
        cost = Footprint(products, step_seconds=_LOOP_STEP_SECONDS)
        if stacks:
            is_dense = _as_dense(TrainedModule(first.module, objective.about), x) is not None
            seconds = _DENSE_STEP_SECONDS if is_dense else _STACK_STEP_SECONDS
            cost = Footprint(products, True, True, step_seconds=seconds, unless_stacked=cost)
        plan = self.plan(context, facts, cost, x, digest(first.structure(), state_of(first.module)))
        obstacle = "" if torch.version.cuda else "this build of PyTorch has no CUDA"
        return replace(
            plan,
            wants_gpu=plan.wants_gpu and not obstacle,
            gpu_obstacle=obstacle,
            gpu_check=check_gpu,
            is_checked_on_gpu=True,
        )

    def check_on_gpu(self, context: FitContext, data: FitData) -> str:
        from pipeline.training.pytorch.engines import difference_on

        network = self.network(context, data.x.shape[1:])
        return difference_on(_device(context), network, self.replica(context, data))

    def engines(self, context: FitContext, network: Network) -> Iterable[Engine]:
        from pipeline.training.pytorch.engines import pytorch_engines

        settings = context.settings
        many = isinstance(settings, Cv) or bool(context.schema.by)
        ragged = bool(context.schema.by or context.dataset.times is not None or context.dataset.units is not None)
        return pytorch_engines(network, _device(context), many=many, ragged=ragged)

    def fitted(self, context: FitContext, network: Any, replica: Replica) -> FittedStage:
        return _Trained(context, network, replica)

    def load(self, context: LoadContext, saved: SavedStage) -> FittedStage:
        context.users_names()
        from pipeline.training.pytorch.build import build_module

        built = build_module(self.builder(context, tuple(saved.about["input_shape"])), saved.about["seed"])
        module = TrainedModule(built.module.cpu(), saved.about, _state_in(saved))
        check_probe(module, saved)
        return AppliedNetwork(context, module)

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        state: dict[str, Any] = _state_in(saved)
        entry = exported_with(load_module, f"{context.index}.npz", saved.about["form"], [give_inputs], **saved.about)
        return entry | {"inputs": context.inputs, "rebuild": rebuilding(context, saved)}, as_npz(state)


class _Trained(AppliedNetwork):
    library = "pytorch"

    def __init__(self, context: FitContext, run: Any, replica: Replica) -> None:
        x = replica.train.x
        about = {"seed": replica.seed, "input_shape": list(x.shape[1:]), "input_type": x.dtype.name}
        about |= {"steps": context.steps} if context.steps else {}
        super().__init__(context, TrainedModule(run.built.module, run.objective.about | about))
        self._replica = replica
        self.curve, self.on_gpu = run.curve, context.plan.device == "GPU"
        self.engine = context.plan.choice.engine if context.plan.choice else None

    def save(self) -> SavedStage:
        from pipeline.training.pytorch.build import state_of

        about, state = self.network.about, state_of(self.network.module)
        probe = probe_rows(tuple(about["input_shape"]), about["input_type"])
        if dense := _as_dense(self.network, probe):
            saved = self.saved_as(dense, digest(dense.architecture.to_json()), self._replica, dense.architecture)
            return replace(saved, about=saved.about | {"state_dict": list(state)})
        require_code(self.context.stage)
        arrays = {_STATE + name: value for name, value in state.items()}
        try:
            answer, again = self.network.apply(probe), self.network.apply(probe)
        except Exception as error:  # a module may reject the made-up rows
            warn_of_no_probe(error)
        else:
            arrays |= {"probe": answer} if np.array_equal(answer, again, equal_nan=True) else {}
        return SavedStage(about, arrays, needs_code=True)


def _as_dense(trained: TrainedModule, x: np.ndarray) -> DenseNetwork | None:
    """The same network without PyTorch, if it gives the same for these rows."""
    import torch

    from pipeline.training.pytorch.build import state_of
    from pipeline.training.pytorch.dense_layers import dense_layers

    if trained.form == "encoding":
        return None
    try:
        module = copy.deepcopy(trained.module).cpu()  # reading runs its code, which may change it
        found = dense_layers(module, x.shape[1:], getattr(torch, trained.about["tensor_type"]))
        weights = found.architecture.with_kernels_transposed(list(state_of(module).values()))
        dense = DenseNetwork(found.architecture, weights, trained.form)
        return dense if agree(dense.apply(x), trained.apply(x), 1e-3) else None
    except Exception:  # the module's own code may raise anything on made-up rows
        return None


def _state_in(saved: SavedStage) -> dict[str, np.ndarray]:
    return {name.removeprefix(_STATE): value for name, value in saved.arrays.items() if name.startswith(_STATE)}


def _device(context: FitContext) -> str:
    return "cuda" if context.plan.device == "GPU" else "cpu"


@cache
def check_gpu() -> None:
    """This also holds PyTorch to the worker's memory cap, and to full float32 precision."""
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU. Check the driver with `nvidia-smi`")
    if cap := current_role().network_memory:
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.get_device_properties(0).total_memory))
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    x = torch.arange(64.0 * 64).reshape(64, 64) % 3
    if not torch.equal((x.cuda() @ x.cuda()).cpu(), x @ x):
        raise RuntimeError("with PyTorch, the GPU gets a simple sum wrong. Check `nvidia-smi`")


KIND = PyTorchKind()
