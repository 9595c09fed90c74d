"""A learning-rate scheduler that a user's function returns, and when it is stepped."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from pipeline.errors import InputError

_RETURN_IT = "`return module, loss, optimizer, scheduler`"
_LEFT_BEHIND = (
    "The function makes a learning-rate scheduler and does not return it, so the rate would stay where that starts."
)
_START_AT_THE_RATE = {"StepLR", "ExponentialLR", "CosineAnnealingLR", "MultiplicativeLR", "PolynomialLR"}
_START_AT_THE_RATE |= {"MultiStepLR", "ReduceLROnPlateau"}
_OPTIONS = {"interval": ("step", "epoch"), "frequency": (1,), "monitor": ("val_loss",)}  # of Lightning's


@dataclass(eq=False)
class Schedule:
    scheduler: LRScheduler
    is_per_batch: bool
    is_assumed: bool  # to be per epoch, as nothing said otherwise
    steps_left: float = math.inf  # a brief fit must not outrun a schedule that was made for a briefer one

    @property
    def watches_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def reaches_a_module(self) -> bool:
        """Other than through its optimizer, as a `LambdaLR` that unfreezes layers does."""
        try:
            _UpToModules(io.BytesIO()).dump(self.scheduler)
        except Exception:  # what cannot be looked into may hold one too
            return True
        return False

    def after_batch(self) -> None:
        if not self.is_per_batch or self.steps_left < 1:
            return
        self.steps_left -= 1
        try:
            self.scheduler.step()
        except ValueError as error:
            remedy = "Let the function take `total_steps`, which is filled in for each fit."
            raise InputError(f"The scheduler raised: {str(error).rstrip('.')}. {remedy}") from error

    def after_epoch(self, validation_loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(validation_loss)
        elif not self.is_per_batch:
            self.scheduler.step()


class _UpToModules(cloudpickle.Pickler):
    """Pickling follows closures and globals."""

    def persistent_id(self, part: Any) -> str | None:
        if isinstance(part, Module | Parameter):
            raise LookupError
        return "optimizer" if isinstance(part, Optimizer) else None


def schedule_of(returned: Any, optimizer: Optimizer) -> Schedule | None:
    """`returned` is a scheduler, a dict that has one, or None."""
    if returned is None:
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise InputError(f"{_LEFT_BEHIND} End it with {_RETURN_IT}, or remove the scheduler.")
        return None
    options = dict(returned) if isinstance(returned, Mapping) else {"scheduler": returned}
    scheduler = options.pop("scheduler", None)
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise InputError(
            "The fourth part must be one of torch.optim.lr_scheduler's classes, or a subclass of its LRScheduler, "
            "for the optimizer that is returned."
        )
    is_moved = any(group["lr"] != group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
    if is_moved and type(scheduler).__name__ in _START_AT_THE_RATE:
        raise InputError(f"{_LEFT_BEHIND} Join the two with SequentialLR or ChainedScheduler, and return that.")
    for name, value in options.items():
        if value not in _OPTIONS.get(name, ()):
            raise InputError(
                f"A scheduler cannot have {name}={value!r}. Its dict takes 'interval', which is 'step' or 'epoch'."
            )
    usual = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
    is_assumed = "interval" not in options and usual == "epoch" and not isinstance(scheduler, ReduceLROnPlateau)
    schedule = Schedule(scheduler, options.get("interval", usual) == "step", is_assumed)
    if isinstance(scheduler, ReduceLROnPlateau) and (schedule.is_per_batch or scheduler.mode != "min"):
        raise InputError("ReduceLROnPlateau is given the validation loss after each epoch. Make it with mode='min'.")
    return schedule
