"""From a module's loss and optimiser to a dense model, if the core has them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from pipeline.training.dense.graph import NotDense, require
from pipeline.training.dense.model import DenseModel, Head, Optimizer, Trainable
from pipeline.training.pytorch.build import Built, as_array
from pipeline.training.pytorch.dense_layers import DenseLayers
from pipeline.training.pytorch.objective import Objective

_CLASS_OF: dict[Any, Any] = {
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


class Loss(NamedTuple):
    head: Head
    class_weights: np.ndarray | None = None
    normalises_weights: bool = False  # by their sum in each batch


def dense_model(built: Built, found: DenseLayers, head: Head) -> DenseModel:
    architecture, optimizer = found.architecture, built.optimizer
    require(not optimizer.state, "an optimizer that has taken steps")
    places = {id(each): place for place, each in enumerate(built.module.state_dict(keep_vars=True).values())}
    trainable = {
        places.get(id(parameter), -1): Trainable(group=number)
        for number, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if parameter.requires_grad
    }
    needed = set(architecture.outputs)
    for place, layer in reversed(list(enumerate(architecture.layers))):
        needed.update(layer.sources if place in needed else ())
    claimed = {weight for place in needed for weight in architecture.layers[place].weights[:2]}
    require(trainable.keys() <= claimed, "parameters that its output does not depend on")
    return DenseModel(architecture, (head,), tuple(optimizers_of(optimizer)), trainable, "pytorch")


def optimizers_of(optimizer: torch.optim.Optimizer) -> Sequence[Optimizer]:
    """One for each group of parameters, as its settings are now."""
    return [_optimizer(type(optimizer), group) for group in optimizer.param_groups]


def _optimizer(kind: type, group: dict[str, Any]) -> Optimizer:
    own: dict[str, Any]
    if kind is torch.optim.SGD and not group["dampening"]:
        own = {"kind": "sgd", "momentum": group["momentum"], "variant": group["nesterov"]}
    elif kind is torch.optim.RMSprop:
        own = {"kind": "rmsprop", "momentum": group["momentum"], "rho": group["alpha"], "variant": group["centered"]}
    elif kind in (torch.optim.Adam, torch.optim.AdamW):
        own = {"kind": "adam", "momentum": group["betas"][0], "rho": group["betas"][1], "variant": group["amsgrad"]}
    else:
        raise NotDense(f"the optimizer {kind.__name__}" + " with dampening" * (kind is torch.optim.SGD))
    require(not group["maximize"], "an optimizer that maximises")
    require(group.get("eps", 1) > 1e-30, "an optimizer without an epsilon")
    is_decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
    own["weight_decay" if is_decoupled else "gradient_decay"] = group["weight_decay"]
    return Optimizer(learning_rate=float(group["lr"]), epsilon=group.get("eps", 0.0), **own)


def loss_of(built: Built, found: DenseLayers, objective: Objective) -> Loss:
    loss: Any = _CLASS_OF.get(built.loss, lambda: built.loss)()
    kind, [output] = type(loss), found.architecture.outputs
    described = f"the loss {getattr(loss, '__name__', kind.__name__)}"
    require(getattr(loss, "reduction", "mean") == "mean", f"{described} without a mean")
    if kind in (nn.CrossEntropyLoss, nn.NLLLoss) and objective.target == "codes":
        require(kind is nn.CrossEntropyLoss or found.ends_in_log_softmax, f"{described} without a log_softmax")
        smoothing, is_weighted = getattr(loss, "label_smoothing", 0.0), loss.weight is not None
        require(loss.ignore_index < 0 and not (smoothing and is_weighted), f"{described} with these settings")
        return Loss(
            Head(output, "categorical_logits", smoothing), as_array(loss.weight) if is_weighted else None, is_weighted
        )
    require(not found.ends_in_log_softmax and getattr(loss, "weight", None) is None, f"{described} with these settings")
    if kind is nn.BCEWithLogitsLoss and loss.pos_weight is not None:
        is_binary = objective.goal == "classification" and found.architecture.layers[output].units == 1
        require(is_binary, f"{described} with a pos_weight")
        return Loss(Head(output, "binary_logits"), np.array([1.0, loss.pos_weight.item()]))
    return Loss(_head(output, loss, described))


def _head(output: int, loss: Any, described: str) -> Head:
    kind = type(loss)
    plain = {nn.MSELoss: "mse", nn.L1Loss: "mae", nn.BCELoss: "binary_unclipped", nn.BCEWithLogitsLoss: "binary_logits"}
    if kind in plain:
        return Head(output, plain[kind])
    if kind is nn.HuberLoss:
        return Head(output, "huber", loss.delta)
    if kind is nn.SmoothL1Loss and loss.beta:
        return Head(output, "huber", loss.beta, weight=1 / loss.beta)
    if kind is nn.PoissonNLLLoss and not (loss.log_input or loss.full):
        return Head(output, "poisson", loss.eps)
    raise NotDense(described)
