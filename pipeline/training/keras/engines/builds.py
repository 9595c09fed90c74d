"""The first builds of a network, on which each Keras engine takes a few steps beside Keras's own."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache

from pipeline.base.role import current_role
from pipeline.errors import InputError, gist, is_out_of_memory
from pipeline.training.core.library import why_no_core
from pipeline.training.dense.graph import NotDense
from pipeline.training.dense.trainer import is_faster_than_xla
from pipeline.training.keras.backends import backend
from pipeline.training.keras.build import Built, build_for_xla
from pipeline.training.keras.engines.eligibility import best_mode, why_not_compiled, why_not_stacked
from pipeline.training.keras.engines.equivalence import find_difference
from pipeline.training.keras.engines.native import NativeModel
from pipeline.training.keras.engines.packing import NARROWEST_STACK, head
from pipeline.training.keras.engines.program import forget_program, freeing_if_full, program_for
from pipeline.training.keras.engines.width import widest_stack
from pipeline.training.keras.introspection import read_state, variables_of
from pipeline.training.keras.outputs import columns_for, outputs_of
from pipeline.training.keras.signature import signature
from pipeline.training.spec import Choice, Mode, Network, Replica

# Such a network is made of Keras's own parts alone, so what this worker has found of it holds in later runs too.
_passed_natively: LRUCache[tuple[Any, ...], None] = LRUCache(256)


def _require_room(built: Built) -> None:
    """Any check holds three builds. On a full card each operation waits ten seconds before it fails."""
    weights = sum(math.prod(weight.shape) * np.dtype(weight.dtype).itemsize for weight in built.model.weights)
    if 3 * weights > (current_role().network_memory or math.inf):
        raise MemoryError


class Builds:
    """Builds of one network, on which the engines are tried."""

    def __init__(self, network: Network, sample: Replica) -> None:
        self._network = network
        self._sample = sample
        self.notice = ""
        self.built = build_for_xla(network, sample.seed, quick=True)
        _require_room(self.built)
        again = build_for_xla(network, sample.seed, quick=True)
        self._signature = signature(self.built.model)
        states = [read_state(variables_of(built.model)) for built in (self.built, again)]
        self.quick_seeds = signature(again.model) == self._signature and all(map(np.array_equal, *states))
        self._outputs = outputs_of(again.model, network.input_shape)

    def try_xla(self, engine: Any, insist: bool) -> Choice | str:
        """A choice that passed the check, or the reason that there is none."""
        stacked = engine == "stacked"
        other = self._build(self._sample.seed ^ 1)
        if reason := why_not_compiled(other) or (why_not_stacked(self.built, other) if stacked else ""):
            return reason
        is_shared = signature(other.model) == self._signature
        if not (insist or is_shared):
            return "each build has other constants in its code, so no compilation could be reused"
        best = best_mode(other, self._outputs, stacked)
        width = NARROWEST_STACK if stacked else 1
        choice = Choice(engine, width=width, quick_seeds=self.quick_seeds, most_rows=self._sample.sizes)
        slower = Mode(fused=best.fused, counted=best.counted), Mode(fused=best.fused), Mode(fused=stacked)
        for mode in dict.fromkeys([best, *slower]):
            try:
                outcome = self._check(replace(choice, mode=mode), other)
            except MemoryError:  # so would the other modes, each after a long wait
                return f"as one {engine} program it does not fit in memory"
            if isinstance(outcome, Choice):
                outcome = replace(outcome, from_arrays=is_shared and mode.counted and self._can_start_elsewhere())
                return outcome if mode.fused == best.fused else replace(outcome, reason=f"a slower loop: {reason}")
            reason = reason or outcome
            other = self._build(self._sample.seed ^ 1)
        return reason

    def try_native(self, insist: bool) -> Choice | str:
        """Most networks are not for this engine, so unless it is asked for, only a failed check is a reason."""
        network, sample = self._network, self._sample
        try:
            built = self._build(sample.seed ^ 1)
            native = NativeModel(built.model, network.input_shape, network.goal, network.encodes)
            native.require_callbacks(built)
            if not (insist or is_faster_than_xla(native.dense, network.schedule.batch_size)):
                return ""
            if problem := why_no_core():
                self.notice = f"The native engine would be faster, but {problem}."
                return problem if insist else ""
            parts = (sample.train.weights is None, sample.validation is None, network.schedule.batch_size)
            trial = (signature(built.model), native.form, network.input_shape, network.goal, network.n_outputs, *parts)
            difference = "" if trial in _passed_natively else native.find_difference(network, sample)
        except NotDense as obstacle:
            return f"it has {obstacle}" if insist else ""
        except Exception as error:
            return f"it does not run on the native engine ({gist(error)})"
        if difference:
            return f"after a few native steps, {difference} differs from Keras's"
        _passed_natively[trial] = None
        return Choice("native", quick_seeds=self.quick_seeds)

    def try_plain_fit(self) -> Choice:
        network, model = self._network, self._build(self._sample.seed).model
        try:
            size = network.schedule.batch_size
            x, y, weights = head(columns_for(network, model, self._outputs, self._sample.train), size)
            model.fit(x, y, sample_weight=weights, batch_size=size, verbose=0)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{network.name} cannot take a training step: {gist(error)} "
                "Check that its loss and metrics suit its output and the target."
            ) from error
        return Choice("keras", quick_seeds=self.quick_seeds)

    def _check(self, choice: Choice, other: Built) -> Choice | str:
        """The program is traced from the sample's build and run on another's state, as it will be in the fits."""
        try:
            same = signature(other.model) == self._signature
            source, digest = (self.built, self._signature) if same else (other, signature(other.model))
            seed = self._sample.seed if same else self._sample.seed ^ 1
            program = program_for(self._network, choice, replace(self._sample, seed=seed), source, digest)
            check = partial(find_difference, program, other, self._sample, choice)
            difference = freeing_if_full(program, check)
            if not difference and choice.width == NARROWEST_STACK and backend.observed_device() == "GPU":
                epochs = self._network.schedule.epochs
                choice = replace(choice, width=widest_stack(program, self._sample, other.model.get_weights(), epochs))
        except Exception as error:
            if is_out_of_memory(error):
                if choice.width == 1:
                    raise MemoryError from None
                return self._check(replace(choice, width=choice.width // 2), self._build(self._sample.seed ^ 1))
            return f"it does not run as one {choice.engine} program ({gist(error)})"
        if difference and self._network.owner not in program.proven:  # another model's code, under the same signature
            forget_program(program)
            return self._check(choice, self._build(self._sample.seed ^ 1))
        program.proven.add(self._network.owner)
        return f"after a few {choice.engine} steps, {difference} differs from Keras's" if difference else choice

    def _build(self, seed: int) -> Built:
        return build_for_xla(self._network, seed, quick=self.quick_seeds)

    def _can_start_elsewhere(self) -> bool:
        """Callbacks need their own model where it trains. And the CPU pool must build what this worker does."""
        network, inspected = self._network, self._network.inspected
        if self.built.callbacks or inspected is None or (network.owner and not inspected.signature):
            return False
        same_shape = replace(network, input_shape=inspected.input_shape)
        is_same = not network.owner or signature(build_for_xla(same_shape, 0, quick=True).model) == inspected.signature
        if not is_same:
            self.notice = (
                f"{network.name} is built on the worker that trains it, which is slower: "
                "its function does not give the same network in every process."
            )
        return is_same
