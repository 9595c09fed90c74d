"""A PyTorch fit on the native core, with its own scheduler and the plain loop's dropout masks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pipeline.training.dense.graph import require
from pipeline.training.dense.model import DenseModel
from pipeline.training.dense.trainer import Steps, Trainer
from pipeline.training.pytorch.build import state_of
from pipeline.training.pytorch.dense_layers import dense_layers
from pipeline.training.pytorch.dense_training import Loss, dense_model, loss_of, optimizers_of
from pipeline.training.pytorch.loop import VALIDATION_ROWS, Run
from pipeline.training.spec import Replica, Rows


class NativeRun:
    """Raises `NotDense` for a build that the core would not train as the plain loop does."""

    def __init__(self, run: Run) -> None:
        built, objective = run.built, run.objective
        self._run = run
        held = len(run.replica.validation.x) if run.replica.validation else 0
        applied_to = {min(held, VALIDATION_ROWS), held % VALIDATION_ROWS, 2} - {0}
        shape = run.replica.train.x.shape[1:]
        self._layers = dense_layers(built.module, shape, objective.input_type, set(run.batch_sizes), applied_to)
        self._loss = loss_of(built, self._layers, objective)
        self.model: DenseModel = dense_model(built, self._layers, self._loss.head)
        if built.schedule:
            kind = type(built.schedule.scheduler)
            require(kind.__module__.startswith("torch."), f"the scheduler {kind.__name__}")

    def train(self) -> None:
        """Leaves the trained weights in the module."""
        run, architecture, schedule = self._run, self.model.architecture, self._run.built.schedule
        state = state_of(run.built.module)
        weights = architecture.with_kernels_transposed(list(state.values()))
        replica = _weighted(run.replica, self._loss)
        trainer = Trainer(self.model, weights, replica, run.objective.goal, run.schedule.batch_size, self._steps())

        def after_epoch(watched_loss: float) -> None:
            if schedule and not schedule.is_per_batch:
                schedule.after_epoch(watched_loss)
                trainer.state.set_optimizers(optimizers_of(run.built.optimizer))

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # its optimizer never steps
            weights, curve = trainer.fit(run.schedule, after_epoch)
        run.take_curve(curve)
        for place in self._layers.counters:
            weights[place] += run.kept_epochs * len(run.batch_sizes)
        tensors = map(torch.tensor, architecture.with_kernels_transposed(weights))
        run.built.module.load_state_dict(dict(zip(state, tensors, strict=True)))

    def _steps(self) -> Steps:
        run = self._run
        generator = torch.Generator().set_state(run.built.random_state)
        dropouts = [(each.parameter, each.units) for each in self.model.architecture.layers if each.kind == "dropout"]
        return Steps(
            self._rates if run.built.schedule and run.built.schedule.is_per_batch else None,
            partial(_masks, dropouts, generator) if dropouts else None,
            self._loss.normalises_weights,
            skips_last_row=sum(run.batch_sizes) < len(run.replica.train.x),
        )

    def _rates(self, first: int, count: int) -> np.ndarray:
        built, rates = self._run.built, []
        assert built.schedule
        for _ in range(count):
            groups = built.optimizer.param_groups
            rates.append([(each["lr"], each["betas"][0] if "betas" in each else each["momentum"]) for each in groups])
            built.schedule.after_batch()
        return np.array(rates, float)


def _masks(dropouts: Sequence[tuple[float, int]], generator: torch.Generator, sizes: list[int]) -> list[np.ndarray]:
    """In the order in which the plain loop draws them."""
    masks = [torch.empty(sum(sizes), units) for _, units in dropouts]
    for batch in zip(*(mask.split(sizes) for mask in masks), strict=True):
        for (rate, _), part in zip(dropouts, batch, strict=True):
            part.bernoulli_(1 - rate, generator=generator)
    return [mask.div_(1 - rate).numpy() for (rate, _), mask in zip(dropouts, masks, strict=True)]


def _weighted(replica: Replica, loss: Loss) -> Replica:
    """With the loss's class weights as those of the rows."""
    if (by_class := loss.class_weights) is None:
        return replica

    def weighted(rows: Rows) -> Rows:
        return replace(rows, weights=by_class[rows.y] * (1 if rows.weights is None else rows.weights))

    held = replica.validation and weighted(replica.validation)
    if held and held.weights is not None and loss.normalises_weights:
        for part in np.split(held.weights, range(VALIDATION_ROWS, len(held.x), VALIDATION_ROWS)):
            part /= part.mean()
    return Replica(replica.seed, weighted(replica.train), held)
