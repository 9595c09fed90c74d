"""What one model compiled never answers for another, even when their signatures cannot tell them apart."""

import functools
import os

import keras
import numpy as np
import pytest
from keras import layers

from pipeline.training.keras.build import build_model
from pipeline.training.keras.signature import signature
from pipeline.training.spec import Choice, Mode, safest
from tests.training.helpers import assert_matches, fit, fit_networks, network, plain_fit, replica, stack


class FromOutside(layers.Layer):
    def call(self, x):
        return x * float(os.getenv("FACTOR"))


def hidden_factor():
    return stack(FromOutside(), layers.Dense(1), optimizer=keras.optimizers.SGD(0.02))


@pytest.mark.parametrize("checked_here", [True, False])
@pytest.mark.slow
def test_a_program_from_another_model_is_checked_before_it_is_used(monkeypatch, checked_here):
    monkeypatch.setattr("pipeline.training.keras.engines.xla.signature", lambda model: "one for all")
    monkeypatch.setattr("pipeline.training.keras.engines.program.signature", lambda model: "one for all")
    monkeypatch.setattr("pipeline.training.keras.engines.builds.signature", lambda model: "one for all")
    one = replica()
    for factor in ("1", "3"):
        monkeypatch.setenv("FACTOR", factor)
        net = network(hidden_factor)
        choice = Choice("compiled", quick_seeds=True)  # as another worker chose it
        [trained] = fit(net, "compiled", one) if checked_here else fit_networks(net, choice, [one])
        model, history = plain_fit(net, one)
        assert_matches(trained, model, history)
        np.testing.assert_allclose(trained.apply(one.train.x), model(one.train.x), atol=1e-4)


def test_every_build_has_the_names_of_a_first_one():
    def build():
        return stack(layers.Dense(2), layers.Dense(1), metrics=[keras.metrics.AUC()])

    built = [build_model(network(build), seed, quick=True).model for seed in range(3)]
    assert [[layer.name for layer in model.layers] for model in built] == [["dense", "dense_1"]] * 3
    assert len(set(map(signature, built))) == 1


@pytest.mark.parametrize("cached", [False, True])
def test_a_pretrained_base_keeps_its_names(cached):
    def make_base():
        return [layers.Dense(3, trainable=False, name=name) for name in ("dense", "dense_1")]

    base = functools.cache(make_base) if cached else (lambda made=make_base(): made)  # noqa: B008
    base()
    for seed in range(2):
        model = build_model(network(lambda: stack(*base(), layers.Dense(1))), seed, quick=True).model
        assert [layer.name for layer in model.layers] == ["dense", "dense_1", "dense_2"]


def test_a_worker_that_stepped_down_is_not_overruled():
    padded, exact = Choice("compiled", mode=Mode(pads_training=True)), Choice("compiled")
    assert safest([padded, padded]) == padded
    assert safest([padded, exact]).mode == exact.mode
    chosen = safest([Choice("stacked", width=1), Choice("keras", "the loss differs"), padded])
    assert (chosen.engine, chosen.reason) == (
        "keras",
        "1 of 3 workers failed the check of a faster way; the loss differs",
    )
