"""Dropout inside a stack, with the masks that each replica's plain loop would draw."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.training.pytorch.interception import Function, Interceptor

TRIAL_ROWS = 2  # of the pass that finds the dropouts


class Dropout(NamedTuple):
    rate: float
    shape: tuple[int, ...]  # for one row. Attention puts its heads on the first axis, beside the rows
    order: tuple[int, ...]  # of the axes in memory, in which the draws are made
    dtype: torch.dtype


class Masking(Interceptor):
    """Within the block, each call of `dropout` multiplies by the next of `masks`. Without them, it is only noted."""

    def __init__(self, masks: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.calls: list[Dropout] = []
        self._masks = masks
        self._used = 0

    def call(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return self._dropped(args[0], kwargs["p"])
        if function is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if function is functional.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # its dropout is inside it
                return torch.overrides.redispatch_function(function, (), tuple(args), dict(kwargs))
        return function(*args, **kwargs)

    def _dropped(self, x: Tensor, rate: float) -> Tensor:
        if self._masks is None:
            order = tuple(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))
            self.calls.append(Dropout(rate, (len(x) // TRIAL_ROWS, *x.shape[1:]), order, x.dtype))
            return x
        self._used += 1
        return x * self._masks[self._used - 1]

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **others: Any,
    ) -> Tensor:
        if not dropout_p or others.get("enable_gqa"):
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **others)
        scores = query @ key.mT * (others.get("scale") or query.shape[-1] ** -0.5)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self._dropped(scores.softmax(-1), dropout_p) @ value


def draw_masks(
    dropouts: Sequence[Dropout], generators: Sequence[torch.Generator], sizes: Sequence[int], rows: int
) -> list[Tensor]:
    """For each dropout, (replicas, rows, ...). A replica draws only for the `sizes` of its own batch."""
    masks = []
    for rate, (each, *shape), order, dtype in dropouts:
        mask = torch.zeros(len(generators), rows * each, *shape, dtype=dtype)
        is_in_order = list(order) == sorted(order)
        for whole, generator, size in zip(mask, generators, sizes, strict=True):
            own = whole if size == rows else whole[: size * each]
            if is_in_order:
                own.bernoulli_(1 - rate, generator=generator)
            else:
                own.copy_(torch.empty_permuted(own.shape, order, dtype=dtype).bernoulli_(1 - rate, generator=generator))
        masks.append(mask.div_(1 - rate))
    return masks


def without_dropout(module: torch.nn.Module) -> Masking:
    """Takes the rates of its layers to zero for good. Use the result as a block, for the calls of `dropout`."""
    for part in module.modules():
        rate = "p" if "Dropout" in type(part).__name__ else "dropout"
        if isinstance(getattr(part, rate, None), float):
            setattr(part, rate, 0.0)
    return Masking()
