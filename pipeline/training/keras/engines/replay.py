"""A fit's starting state, without a build where real builds have shown that to give the same bits.

Each of Keras's initialisers and random layers takes one seed from `random` as it is made. So if a function does nothing
else by chance, its build under any seed is one of its others, with the initialisers called again.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.errors import SpoiltRun
from pipeline.training.keras.backends import backend
from pipeline.training.keras.build import Built, build_for_xla
from pipeline.training.keras.introspection import State, is_stock, layers_of, read_state, variables_of
from pipeline.training.keras.reach import memory_of
from pipeline.training.keras.signature import signature
from pipeline.training.spec import Choice, Network

PROOFS = 3  # real builds under different seeds, before any is replayed
REPLAYS_BETWEEN_CHECKS = 40
_MOST_DRAWS = 10_000

Rule = Callable[[Sequence[int]], np.ndarray]  # a variable's first value, from the seeds that the build draws


class Origin(NamedTuple):
    """If it `is_replayed`, `built` is another seed's, whose variables must be neither read nor changed."""

    built: Built
    state: State  # of `variables_of` the model
    is_replayed: bool = False
    signature: str = ""  # if it is known


def origin_of(network: Network, choice: Choice, seed: int) -> Origin:
    if not (network.source and choice.quick_seeds):
        return _really_built(network, choice, seed)
    if (key := (network.owner, network.input_shape)) not in _histories:
        _histories[key] = _History()
    return _histories[key].origin(network, choice, seed)


def _really_built(network: Network, choice: Choice, seed: int) -> Origin:
    built = build_for_xla(network, seed, quick=choice.quick_seeds)
    return Origin(built, read_state(variables_of(built.model)))


class _Replay:
    """What one real build suggests about all others."""

    def __init__(self, first: Origin, draws: int, rules: Sequence[Rule]) -> None:
        self._built, self._draws, self._rules = first.built, draws, rules
        self._signature = signature(first.built.model)

    @classmethod
    def of(cls, first: Origin, seed: int) -> "_Replay | None":
        """Callbacks need a model of their own."""
        if first.built.callbacks or (seeds := _seeds_drawn(seed, first.built)) is None:
            return None
        model = first.built.model
        rules = [_rule_for(model, *each, seeds) for each in zip(variables_of(model), first.state, strict=True)]
        return cls(first, len(seeds), list(filter(None, rules))) if all(rules) else None

    def origin(self, seed: int) -> Origin:
        generator = random.Random(seed)
        seeds = [_draw(generator) for _ in range(self._draws)]
        with backend.creating_variables():
            return Origin(self._built, [rule(seeds) for rule in self._rules], True, self._signature)

    def foretells(self, real: Origin, seed: int) -> bool:
        seeds = _seeds_drawn(seed, real.built)
        if real.built.callbacks or seeds is None or len(seeds) != self._draws:
            return False
        is_alike = signature(real.built.model) == self._signature and len(real.state) == len(self._rules)
        return is_alike and all(map(np.array_equal, self.origin(seed).state, real.state))


class _History:
    """Of one network's builds on this worker."""

    def __init__(self) -> None:
        self._replay: _Replay | None = None
        self._is_ruled_out = False
        self._proofs: set[int] = set()
        self._replays = 0

    def origin(self, network: Network, choice: Choice, seed: int) -> Origin:
        self._require_sound_replays()
        if self._is_ruled_out:
            return _really_built(network, choice, seed)
        if self._replay and len(self._proofs) >= PROOFS:
            self._replays += 1
            if self._replays % REPLAYS_BETWEEN_CHECKS:
                return self._replay.origin(seed)
        memory = memory_of(network.source)
        real = _really_built(network, choice, seed)
        is_forgetful = memory is not None and memory_of(network.source) == memory
        if is_forgetful and not self._replay:  # with a model of its own, since this one is about to be trained
            self._replay = _Replay.of(_really_built(network, choice, seed ^ 1), seed ^ 1)
            self._proofs.add(seed ^ 1)
        self._is_ruled_out = not (is_forgetful and self._replay and self._replay.foretells(real, seed))
        self._proofs.add(seed)
        self._require_sound_replays()
        return real

    def _require_sound_replays(self) -> None:
        if self._is_ruled_out and self._replays:
            raise SpoiltRun(
                "Its function has built another network than before, so this run's earlier fits may have started from "
                "the wrong one. Let it draw what varies from `random`, or use --engine keras. Then run it with --fresh."
            )


_histories: LRUCache[tuple[str, tuple[int, ...]], _History] = LRUCache(64)


def _draw(generator: random.Random) -> int:
    """As Keras does."""
    return generator.randint(1, 10**9)


def _seeds_drawn(seed: int, built: Built) -> list[int] | None:
    """None if the build took anything else from the generators."""
    generator, seeds = random.Random(seed), list[int]()
    while built.random_state and len(seeds) <= _MOST_DRAWS:
        if generator.getstate() == built.random_state:
            return seeds
        seeds.append(_draw(generator))
    return None


def _rule_for(model: keras.Model, variable: keras.Variable, value: np.ndarray, seeds: Sequence[int]) -> Rule | None:
    """None for a weight that no initialiser gave, such as one that was loaded."""
    for rule in _candidates(model, variable, value, seeds):
        with suppress(Exception), backend.creating_variables():  # an initialiser may refuse another weight's shape
            if np.array_equal(rule(seeds), value):
                return rule
    return None


def _candidates(
    model: keras.Model, variable: keras.Variable, value: np.ndarray, seeds: Sequence[int]
) -> Iterator[Rule]:
    owners = [layer for layer in layers_of(model) if any(each is variable for each in layer.weights)]
    if not owners:  # a random layer's seed and its count of draws, or the optimiser's
        if value.shape == (2,) and value.dtype.kind in "iu" and value[0] in seeds:
            place = seeds.index(value[0])
            yield lambda seeds: np.array([seeds[place], 0], value.dtype)
        yield lambda _: value
        return
    for each in vars(min(owners, key=lambda layer: len(layers_of(layer)))).values():
        if isinstance(each, keras.Initializer) and is_stock(each):
            if (seed := getattr(each, "seed", None)) in seeds:
                yield partial(_initialised, each, value, seeds.index(seed))
            elif isinstance(seed, int | None):
                yield partial(_constant, cache(partial(_initialised, each, value, None, ())))


def _constant(value: Callable[[], np.ndarray], seeds: Sequence[int]) -> np.ndarray:
    return value()


def _initialised(
    initializer: keras.Initializer, like: np.ndarray, place: int | None, seeds: Sequence[int]
) -> np.ndarray:
    if place is not None:
        initializer = type(initializer).from_config(initializer.get_config() | {"seed": seeds[place]})
    return keras.ops.convert_to_numpy(initializer(like.shape, like.dtype.name))
