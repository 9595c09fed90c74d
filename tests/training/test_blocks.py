"""The GPU's form of the loop, whose blocks have steps and epochs to spare, and fits that start on another worker."""

import pickle
from dataclasses import replace
from itertools import islice

import keras
import numpy as np
import pytest
from keras import layers

from pipeline.errors import RunError
from pipeline.training.keras.engines import program, xla
from pipeline.training.keras.footprint import footprint_of
from pipeline.training.keras.inference import forget_forward_passes
from pipeline.training.order import RowOrders, row_orders
from tests.training.helpers import (
    assert_matches,
    choose_engine,
    dense,
    fit_networks,
    network,
    plain_fit,
    replica,
    rows,
    stack,
)

slow = pytest.mark.slow


def batchnorm():
    return stack(layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dense(1), optimizer="sgd")


def in_blocks(net, engine, sample):
    choice = choose_engine(net, engine, sample)
    return replace(choice, mode=replace(choice.mode, counted=True))


@pytest.mark.parametrize("engine", [pytest.param("compiled", marks=slow), "stacked"])
@pytest.mark.parametrize("build", [dense, pytest.param(batchnorm, marks=slow)])
@pytest.mark.parametrize("largest", [45, pytest.param(1045, marks=slow)])
def test_fits_of_any_length_match_plain_fit(engine, build, largest):
    net = network(build, epochs=5)
    replicas = [replica(count, count, held=count // 2) for count in (largest, 5, 21, largest - 16)]
    for one, trained in zip(replicas, fit_networks(net, in_blocks(net, engine, replicas[0]), replicas), strict=True):
        assert_matches(trained, *plain_fit(net, one), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "stacked"])
def test_spare_epochs_between_two_calls_cost_no_patience(engine, monkeypatch):
    monkeypatch.setattr(program, "_ORDER_SIZE", 8 * 1024)  # 8 epochs a call, in blocks of 7
    net, one = network(lambda: dense(optimizer=keras.optimizers.Adam(0.1)), epochs=60, patience=9), replica(3, held=9)
    stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    model, history = plain_fit(net, one, callbacks=[stopping])
    assert 9 < len(history["loss"]) < 60
    assert_matches(fit_networks(net, in_blocks(net, engine, one), [one])[0], model, history, tolerance=1e-3)


@pytest.mark.parametrize("ahead", [0, 3, 9])
def test_orders_drawn_ahead_are_the_same_orders(ahead):
    orders = pickle.loads(pickle.dumps(RowOrders.draw(7, 256, ahead)))
    for _ in range(2):
        np.testing.assert_array_equal(np.vstack(list(orders.blocks([2, 2, 3]))), list(islice(row_orders(7, 256), 7)))


@pytest.mark.slow
def test_a_fit_that_starts_and_ends_elsewhere_matches_plain_fit_without_a_build(monkeypatch):
    monkeypatch.setattr(xla, "ORDERS_AHEAD", 2 * 21)
    builds, one = [], replica(4)
    net = network(lambda: dense(optimizer=keras.optimizers.Adam(use_ema=True)), epochs=4)
    net = replace(net, inspected=footprint_of(net))
    choice = choose_engine(net, "stacked", replica())
    started = xla.with_start(net, choice, one)
    (trained,) = fit_networks(replace(net, build=builds.append), choice, [started])
    restored = xla.restored(net, choice, one.seed, pickle.loads(pickle.dumps(xla.end_of(trained))))
    model, history = plain_fit(net, one)
    assert choice.from_arrays
    assert_matches(restored, model, history)
    np.testing.assert_allclose(restored.apply(rows(5).x), model(rows(5).x), atol=1e-5)


@slow
def test_a_network_that_differs_between_workers_is_never_predicted_with_the_wrong_build():
    here, there = (network(lambda scale=scale: stack(layers.Rescaling(scale), layers.Dense(1))) for scale in (2, 3))
    choice = choose_engine(replace(here, inspected=footprint_of(there)), "stacked", replica())
    assert not choice.from_arrays
    assert "same network in every process" in choice.notice
    end = xla.end_of(fit_networks(here, choice, [replica()])[0])
    forget_forward_passes()
    with pytest.raises(RunError, match="one network where it trains and another where it predicts"):
        xla.restored(there, choice, 1, end).apply(rows(5).x)
