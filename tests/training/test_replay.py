"""Replayed builds are the real ones to the bit, and a function whose builds might differ is not replayed."""

import itertools
import os
import time
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import Dense

from pipeline.errors import SpoiltRun
from pipeline.training.keras.build import build_model
from pipeline.training.keras.engines import replay
from pipeline.training.keras.introspection import read_state, variables_of
from pipeline.training.spec import Choice
from tests.training.helpers import assert_same_weights, dense, fit, network, replica, stack
from tests.training.zoo import REBUILT, graph, residual_blocks

CHOICE = Choice("native", quick_seeds=True)
SEEDS = range(0, 12, 2)
COUNTER, STATE = itertools.count(), {"calls": 0}


def varied():
    shared, fixed = keras.initializers.HeNormal(), keras.initializers.Orthogonal(seed=4)
    body = Dense(4, kernel_initializer=shared), layers.Dropout(0.2), layers.BatchNormalization()
    return stack(*body, Dense(4, kernel_initializer=shared), Dense(3, kernel_initializer=fixed), Dense(1))


def counting_in_a_dict():
    STATE["calls"] += 1
    return dense()


def counting_on_itself():
    counting_on_itself.calls = getattr(counting_on_itself, "calls", 0) + 1
    return dense()


def importing():
    import datetime

    return datetime.date.today() and dense()


@pytest.mark.parametrize("build", [varied, lambda: graph(residual_blocks)])
def test_a_replay_is_the_real_build(build):
    net = network(build)
    origins = [replay.origin_of(net, CHOICE, seed) for seed in SEEDS]
    assert [each.is_replayed for each in origins] == [False, False, True, True, True, True]
    for seed, origin in zip(SEEDS, origins, strict=True):
        assert_same_weights(origin.state, read_state(variables_of(build_model(net, seed).model)))


@pytest.mark.parametrize(
    "build",
    [
        *(case.build for case in REBUILT.values()),
        counting_in_a_dict,
        counting_on_itself,
        importing,
        lambda: COUNTER.__next__() + 1 and dense(),
        lambda: time.time() and dense(),
        lambda: os.environ.get("WIDE") or dense(),
        lambda: np.random.default_rng().random() < 2 and dense(),
        lambda: keras.utils.set_random_seed(1) or dense(),
        lambda: (dense(), [keras.callbacks.EarlyStopping("loss")]),
    ],
)
def test_what_might_differ_is_always_built(build):
    net = network(build)
    assert not any(replay.origin_of(net, CHOICE, seed).is_replayed for seed in SEEDS[:4])


def test_a_later_build_that_differs_fails_every_further_fit(monkeypatch):
    monkeypatch.setattr(replay, "REPLAYS_BETWEEN_CHECKS", 2)
    net = network(dense)
    assert [replay.origin_of(net, CHOICE, seed).is_replayed for seed in SEEDS[:3]] == [False, False, True]
    net = replace(net, build=lambda: dense(loss="mae"))
    for seed in SEEDS:
        with pytest.raises(SpoiltRun, match="built another network"):
            replay.origin_of(net, CHOICE, seed)


@pytest.mark.parametrize(
    "engine", ["native", *(pytest.param(e, marks=pytest.mark.slow) for e in ("compiled", "stacked"))]
)
def test_fits_are_the_same_with_and_without_it(engine):
    replicas = [replica(seed) for seed in SEEDS]
    replayed, built = (fit(replace(network(varied), source=source), engine, *replicas) for source in (varied, None))
    for one, other in zip(replayed, built, strict=True):
        assert_same_weights(one.weights, other.weights)
        assert_same_weights(one.to_model().get_weights(), other.weights)
