"""How a module and its loss are called: the form of the target, what the output means, and each row's loss."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.errors import InputError, ShapeError, describe, is_out_of_memory
from pipeline.training.heads import regression_form, takes_signs
from pipeline.training.pytorch.build import Built
from pipeline.training.spec import Goal, Network, Rows

TargetForm = Literal["codes", "columns", "flat", "one-hot", "input"]
_TRIAL_ROWS = 7
_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Select", "Clamp")
_APPLIED_TWICE = "The module ends in a softmax or a sigmoid, which its loss applies again. Remove that layer."
_TAKE_LOGITS = (
    nn.CrossEntropyLoss,
    nn.BCEWithLogitsLoss,
    nn.functional.cross_entropy,
    nn.functional.binary_cross_entropy_with_logits,
)


class Tensors(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor | None


@dataclass(frozen=True)
class Objective:
    goal: Goal
    n_outputs: int
    input_type: torch.dtype
    output_type: torch.dtype
    form: str = "values"  # see `read_output`
    target: TargetForm = "columns"
    reduction: Literal["mean", "sum", ""] = ""  # by which the loss is made of its rows' losses, if it is
    signs: bool = False  # the loss wants two classes as -1 and 1
    smallest_batch: int = 1  # BatchNorm refuses a single row
    has_quantiles: bool = False  # all outputs are about one target

    @property
    def about(self) -> dict[str, Any]:
        """What a `TrainedModule` needs."""
        return {"form": self.form, "tensor_type": str(self.input_type).removeprefix("torch.")}

    def tensors(self, rows: Rows, device: str = "cpu") -> Tensors:
        x = torch.tensor(np.ascontiguousarray(rows.x), dtype=self.input_type, device=device)
        weights = None if rows.weights is None else torch.tensor(rows.weights, dtype=self.output_type, device=device)
        return Tensors(
            x, x.to(self.output_type) if self.target == "input" else self.targets(rows.y).to(device), weights
        )

    def targets(self, y: np.ndarray) -> Tensor:
        y = 2 * y - 1 if self.signs else y
        if self.target == "codes":
            return torch.tensor(y, dtype=torch.int64)
        y = y[:, None] == np.arange(self.n_outputs) if self.target == "one-hot" else y.reshape(len(y), -1)
        y = y[:, :1] if self.has_quantiles else y
        return torch.tensor(y[:, 0] if self.target == "flat" else y, dtype=self.output_type)

    def loss(self, built: Built, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """Of one batch. As in Keras, weighted losses are divided by the number of rows, not by the weights' sum."""
        if weights is None:
            return built.loss(built.module(x), y)
        total = (self.row_losses(built.loss, built.module(x), y) * weights).sum()
        return total / len(x) if self.reduction == "mean" else total

    def row_losses(self, loss: Any, output: Tensor, y: Tensor) -> Tensor:
        if type(loss).__module__ != nn.MSELoss.__module__:
            return torch.func.vmap(lambda row, target: loss(row[None], target[None]))(output, y)
        unreduced = copy.copy(loss)
        unreduced.reduction = "none"
        cells = unreduced(output, y).reshape(len(output), -1)
        return cells.mean(1) if self.reduction == "mean" else cells.sum(1)

    def batch_sizes(self, rows: int, size: int) -> list[int]:
        """Those of one epoch."""
        tail = rows % size
        return [size] * (rows // size) + [tail] * (tail >= self.smallest_batch or 0 < rows == tail)


def examine(built: Built, network: Network, x: np.ndarray) -> Objective:
    """Try a build, which this uses up, on some rows. Raises an InputError if it cannot be fitted to such data."""
    rows, output = first_output(built.module, x[np.arange(_TRIAL_ROWS) % len(x)])
    objective = Objective(
        network.goal, network.n_outputs, rows.dtype, output.dtype, has_quantiles=network.has_quantiles
    )
    if network.encodes and not built.is_trainable:
        return replace(objective, form="encoding" if hasattr(built.module, "encoding") else "output")
    widths = (
        {network.n_outputs, 1} if network.goal == "classification" and network.n_outputs == 2 else {network.n_outputs}
    )
    if output.ndim > 2 or output[0].numel() not in widths:
        if not (network.encodes and output.shape == rows.shape):
            raise InputError(
                f"The module's output has shape {tuple(output.shape[1:])} for each row, and the target needs "
                f"({network.n_outputs},). End it with `nn.Linear(..., n_outputs)`, taking `n_outputs` as a parameter. "
                "If its outputs are quantiles of one target, name them with --quantiles."
            )
        objective = replace(objective, goal="reconstruction", target="input")
    if objective.goal == "classification":
        objective = replace(objective, form="probabilities" if _ends_in_probabilities(output) else "logits")
    if built.is_trainable:
        objective = replace(_suited_to_the_loss(objective, built.loss, output), smallest_batch=_smallest(built, rows))
    if objective.form in ("logits", "logistic") and _ends_in_probabilities(built.module.eval()(rows)):
        # Some modules add the softmax once they are trained.
        objective = replace(objective, form="probabilities" if objective.goal == "classification" else "values")
    return replace(objective, form="encoding") if network.encodes else objective


def first_output(module: nn.Module, x: np.ndarray) -> tuple[Tensor, Tensor]:
    """The rows as the module takes them, and its output. Integers stay integers only if it refuses floats."""
    floats = (each.dtype for each in module.parameters() if each.is_floating_point())
    types, errors = [next(floats, torch.get_default_dtype()), *[torch.int64] * (x.dtype.kind in "iu")], []
    for dtype in types:
        try:
            output = module.train()(rows := torch.tensor(x, dtype=dtype))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
            continue
        if not isinstance(output, Tensor) or output.shape[:1] != (len(x),):
            found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(f"For {len(x)} rows the module returns {found}. Return one tensor, with a row for each.")
        return rows, output
    raise ShapeError(
        f"The module fails on rows of shape {x.shape[1:]}: {describe(errors[0])}. "
        "It is given one tensor of floats; take `n_features` or `input_shape` as a parameter. "
        "For several tensors, give X in Python as a list of arrays, or as a dict by the names in `forward`."
    )


def _smallest(built: Built, rows: Tensor) -> int:
    try:
        built.module(rows[:1])
    except ValueError:
        return 2
    return 1


def _ends_in_probabilities(output: Tensor) -> bool:
    totals = output.reshape(len(output), -1).sum(1)
    if output[0].numel() > 1 and (output >= 0).all() and ((totals - 1).abs() < 1e-3).all():
        return True
    step = output.grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    return bool(step and step.name().startswith(("Softmax", "Sigmoid")))


def _suited_to_the_loss(objective: Objective, loss: Any, like: Tensor) -> Objective:
    """The first form of the target that the loss pairs with the output row by row.

    Against a target of another rank, most losses compare every row with every other, and train towards the mean.
    Such a loss stays the same when the targets change places.
    """
    if objective.goal == "classification":  # the loss may weigh any class
        like = like.new_zeros(max(len(like), 2 * objective.n_outputs), *like.shape[1:])
    output = torch.linspace(0.1, 0.9, like.numel(), dtype=like.dtype).square().reshape(like.shape)
    problems = []
    for candidate in _forms(objective, like):
        y = _made_up_targets(candidate, output)
        try:
            with warnings.catch_warnings(action="ignore"):
                paired, swapped = (loss(output, each) for each in (y, y.flip(0)))
        except Exception as error:
            problems.append(f"raised {describe(error)}")
            continue
        if not isinstance(paired, Tensor) or paired.ndim:
            raise InputError("The loss must give one number for a batch, as a tensor. Leave out reduction='none'.")
        if not torch.isclose(paired, swapped, rtol=1e-5) or not paired.isfinite():
            reduction = _reduction(candidate, loss, output, y.flip(0))
            return replace(_as_the_loss_reads_it(candidate, loss, like), reduction=reduction)
        problems.append("does not pair each row's output with its own target")
    wanted = "int64 class codes" if objective.goal == "classification" else "floats of shape (rows, targets)"
    raise InputError(f"The loss {problems[0]}. It is called as loss(output, target), with a target of {wanted}.")


def _forms(objective: Objective, output: Tensor) -> Iterator[Objective]:
    is_single = output[0].numel() == 1
    forms: dict[TargetForm, bool] = {
        "input": objective.goal == "reconstruction",
        "codes": objective.goal == "classification",
        "columns": objective.goal == "regression" or is_single,
        "flat": is_single or objective.has_quantiles,
        "one-hot": objective.goal == "classification" and not is_single,
    }
    return (replace(objective, target=form) for form, suits in forms.items() if suits)


def _made_up_targets(objective: Objective, output: Tensor) -> Tensor:
    if objective.goal == "reconstruction":
        return output
    if objective.goal == "classification":
        return objective.targets(np.minimum(np.arange(len(output)) // 2, objective.n_outputs - 1))
    return objective.targets(output.double().numpy())


def _check_class_loss(objective: Objective, loss: Any, like: Tensor) -> None:
    if objective.form == "probabilities" and (loss in _TAKE_LOGITS or type(loss) in _TAKE_LOGITS):
        raise InputError(_APPLIED_TWICE)
    if objective.form != "logits":
        return
    sure = torch.zeros(len(like), like[0].numel(), dtype=like.dtype)
    sure[:, min(1, sure.shape[1] - 1)] = 1
    y = objective.targets(np.ones(len(like), int))
    with suppress(RuntimeError):  # as BCELoss raises beyond 1
        if loss(3 * sure.reshape(like.shape), y) <= loss(sure.reshape(like.shape), y):
            return
    raise InputError(
        "A classifier puts out logits, and this loss does not read them so. "
        "Use CrossEntropyLoss, or with one output BCEWithLogitsLoss."
    )


def _as_the_loss_reads_it(objective: Objective, loss: Any, like: Tensor) -> Objective:
    def loss_at(outputs: np.ndarray, targets: np.ndarray) -> float:
        cells = np.ones((2, like[0].numel()))
        output = torch.tensor(cells * outputs[:, None], dtype=like.dtype).reshape(2, *like.shape[1:])
        return loss(
            output, objective.targets(cells * targets[:, None] if objective.goal == "regression" else targets)
        ).item()

    if objective.goal == "regression":
        is_softmax = loss is nn.functional.cross_entropy or type(loss) is nn.CrossEntropyLoss
        form = "logits" if is_softmax else regression_form(loss_at)
        if form != "values" and _ends_in_probabilities(like):
            raise InputError(_APPLIED_TWICE)
        return replace(objective, form=form)
    if objective.form == "logits" and like[0].numel() == 1 and takes_signs(loss_at):
        return replace(objective, form="scores", signs=True)
    _check_class_loss(objective, loss, like)
    return objective


def _reduction(
    objective: Objective, loss: Callable[..., Tensor], output: Tensor, y: Tensor
) -> Literal["mean", "sum", ""]:
    for name in ("mean", "sum"):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # vmap cannot run every function
            rows = replace(objective, reduction=name).row_losses(loss, output, y)
            if all(torch.isclose(getattr(rows[:n], name)(), loss(output[:n], y[:n]), rtol=1e-5) for n in (3, len(y))):
                return name
    return ""
