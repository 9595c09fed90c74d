"""Modules that would train on something other than what their author meant, and what one row costs."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.errors import InputError
from pipeline.training.pytorch.build import Built
from pipeline.training.pytorch.inference import TrainedModule


def refuse_shared_state(built: Built, again: Built) -> None:
    own = {parameter for parameter in built.module.parameters() if parameter.requires_grad}
    if own & set(again.module.parameters()):
        raise InputError(
            "The function reuses a layer in every call, so one fit would carry what it learnt into the next. "
            "Create the layers, the module and the optimizer inside the function."
        )
    if own and not own & {parameter for group in built.optimizer.param_groups for parameter in group["params"]}:
        raise InputError("The optimizer has none of the module's parameters. Make it from `module.parameters()`.")


def encoding_of(module: TrainedModule, x: np.ndarray) -> np.ndarray:
    encoding = module.apply(x)
    if encoding.size == x.size and np.allclose(encoding.ravel(), x.ravel(), 1e-2):
        raise InputError(
            "The module has no hidden layer to hand on to the next stage. "
            "Add one, or make the layer to hand on its attribute `encoding`."
        )
    return encoding


def products_of(module: TrainedModule, x: np.ndarray) -> int:
    """About how many multiplications one row takes."""
    module.apply(x[:1])  # which gives lazy layers their shapes
    with FlopCounterMode(display=False) as counter:
        module.apply(x[:1])
    return counter.get_total_flops() // 2


def looked_up_columns(module: torch.nn.Module, raw: np.ndarray) -> list[int]:
    """The columns whose whole numbers reach an Embedding. `raw` has unscaled rows."""
    tables = [each for each in module.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    if not tables or raw.ndim != 2:
        return []
    seen: list[Any] = []
    hooks = [table.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist())) for table in tables]

    def codes(column: int, values: np.ndarray) -> list[Any]:
        rows = torch.tensor(raw, dtype=tables[0].weight.dtype)
        rows[:, column] = torch.tensor(values)
        seen.clear()
        with suppress(Exception), torch.no_grad():
            module.eval()(rows)
        return list(seen)

    whole = np.flatnonzero((raw % 1 == 0).all(axis=0) & (np.ptp(raw, axis=0) > 0)).tolist()
    found = [
        column
        for column, values in zip(whole, raw[:, whole].T, strict=True)
        if codes(column, values + 0.25) == codes(column, values) != codes(column, np.full(len(raw), values.min()))
    ]
    for hook in hooks:
        hook.remove()
    return found
