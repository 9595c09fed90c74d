"""Dropout inside a stack, with the masks that each replica's plain loop would draw."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Dropout(NamedTuple):
    rate: float
    shape: tuple[int, ...]  # for one row
    dtype: torch.dtype


class Masking(TorchFunctionMode):
    """Within the block, each call of `dropout` multiplies by the next of `masks`. Without them, it is only noted."""

    def __init__(self, masks: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.calls: list[Dropout] = []
        self._masks = masks

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.nn.functional.dropout or not (kwargs["training"] and 0 < kwargs["p"] < 1):
            return function(*args, **kwargs)
        [x] = args
        self.calls.append(Dropout(kwargs["p"], tuple(x.shape[1:]), x.dtype))
        return x if self._masks is None else x * self._masks[len(self.calls) - 1]


def draw_masks(
    dropouts: Sequence[Dropout], generators: Sequence[torch.Generator], sizes: Sequence[int], rows: int
) -> list[Tensor]:
    """For each dropout, (replicas, rows, ...). A replica draws only for the `sizes` of its own batch."""
    masks = []
    for rate, shape, dtype in dropouts:
        mask = torch.zeros(len(generators), rows, *shape, dtype=dtype)
        for own, generator, size in zip(mask, generators, sizes, strict=True):
            (own if size == rows else own[:size]).bernoulli_(1 - rate, generator=generator)
        masks.append(mask.div_(1 - rate))
    return masks
