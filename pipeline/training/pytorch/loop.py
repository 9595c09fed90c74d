"""The plain training loop, which defines what the other engines must compute."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.base.seeds import seeded
from pipeline.results import Curve
from pipeline.spec.training import TrainingSettings
from pipeline.training.engine import EarlyStopping
from pipeline.training.order import row_orders
from pipeline.training.pytorch.build import Built, state_of
from pipeline.training.pytorch.objective import Objective, Tensors
from pipeline.training.spec import Replica

VALIDATION_ROWS = 4096  # in one pass


class Run:
    """One replica's fit between its epochs: its losses so far, and the weights that it will end with."""

    def __init__(self, built: Built, objective: Objective, replica: Replica, schedule: TrainingSettings, device: str):
        self.built, self.objective, self.schedule, self.seed = built.to(device), objective, schedule, replica.seed
        self.replica = replica
        self.rows, self.device = objective.tensors(replica.train, device), device
        self.batch_sizes = objective.batch_sizes(len(replica.train.x), schedule.batch_size)
        self.orders = row_orders(replica.seed, len(replica.train.x))
        self._validation = replica.validation and objective.tensors(replica.validation, device)
        self._losses: list[float] = []
        self._watched: list[float] = []
        self._stopping = EarlyStopping(schedule.patience, partial(_copy_of_state, self.built.module))

    @property
    def weights(self) -> list[np.ndarray]:
        return list(state_of(self.built.module).values())

    @property
    def curve(self) -> Curve:
        watched = np.array(self._watched, np.float32) if self._validation else None
        return Curve(np.array(self._losses, np.float32), watched)

    @property
    def watched_loss(self) -> float:
        """After the latest epoch."""
        return self._watched[-1]

    @property
    def kept_epochs(self) -> int:
        """Those that led to the weights that it ends with."""
        return len(self._watched) if self.schedule.patience is None else int(np.argmin(self._watched)) + 1

    def take_curve(self, curve: Curve) -> None:
        """From an engine that has run all its epochs by itself."""
        self._losses = curve.loss.tolist()
        self._watched = self._losses if curve.validation_loss is None else curve.validation_loss.tolist()

    def end_epoch(self, total: float) -> bool:
        """Whether the fit is over. `total` sums each batch's loss times its rows."""
        self._losses.append(total / sum(self.batch_sizes))
        self._watched.append(self._loss_on(self._validation) if self._validation else self._losses[-1])
        stops = self._stopping.stops_after(self._watched[-1])
        is_over = stops or len(self._losses) == self.schedule.epochs or not np.isfinite(total)
        if is_over and self._stopping.best is not None:
            self.built.module.load_state_dict(self._stopping.best)
        return is_over

    def _loss_on(self, rows: Tensors) -> float:
        self.built.module.eval()
        total = 0.0
        with torch.no_grad():
            for batch in torch.arange(len(rows.x)).split(VALIDATION_ROWS):
                total += self.loss(rows, batch).item() * len(batch)
        self.built.module.train()
        return total / len(rows.x)

    def loss(self, rows: Tensors, batch: Tensor) -> Tensor:
        weights = None if rows.weights is None else rows.weights[batch]
        return self.objective.loss(self.built, rows.x[batch], rows.y[batch], weights)


def train_plainly(run: Run) -> None:
    sizes, schedule = run.batch_sizes, run.built.schedule
    run.built.module.train()
    with seeded(run.seed):
        torch.set_rng_state(run.built.random_state)
        if run.device != "cpu":
            torch.cuda.manual_seed(run.seed)
        for order in run.orders:
            batches = torch.tensor(order[: sum(sizes)], device=run.device).split(sizes)
            losses = []
            for batch in batches:
                losses.append(_step(run, batch))
                if schedule:
                    schedule.after_batch()
            if run.end_epoch(float(np.dot(torch.stack(losses).tolist(), sizes))):
                return
            if schedule:
                schedule.after_epoch(run.watched_loss)


def _copy_of_state(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in module.state_dict().items()}


def _step(run: Run, batch: Tensor) -> Tensor:
    optimizer = run.built.optimizer

    def gradients() -> Tensor:
        optimizer.zero_grad()
        loss = run.loss(run.rows, batch)
        loss.backward()
        return loss.detach()

    if isinstance(optimizer, torch.optim.LBFGS):
        return optimizer.step(gradients)
    loss = gradients()
    optimizer.step()
    return loss
