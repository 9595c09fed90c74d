"""`tabular` on the core, against its Keras form under `model.fit`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pipeline.training.core import library
from pipeline.training.dense import trainer
from pipeline.training.dense.engine import BlueprintEngine
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.tabular import tabular
from pipeline.training.keras.builtin import keras_model
from pipeline.training.spec import Choice, Replica
from tests.training.helpers import BACKEND, assert_same_weights, network, plain_fit, rows


@pytest.mark.parametrize(
    ("task", "outputs", "numbers"),
    [("regression", 2, 3), ("classification", 3, 4), pytest.param("regression", 1, 0, marks=pytest.mark.slow)],
)
def test_every_build_trains_as_model_fit_does(monkeypatch, task, outputs, numbers):
    blueprint = tabular((4,), outputs, task, numbers, rows=50, total_steps=24, hidden=[9, 5], learning_rate=0.02)
    net = network(partial(keras_model, blueprint), goal=task, outputs=outputs, epochs=4, batch=9)
    sides = [rows(count, seed, outputs=outputs) for seed, count in enumerate((50, 11))]
    sides = [replace(each, y=each.y.argmax(axis=1)) if blueprint.classifies else each for each in sides]
    replica = Replica(7, *(replace(each, weights=np.linspace(0.5, 2, len(each.x))) for each in sides))
    model, history = plain_fit(net, replica)
    for core in library.cores().usable:
        monkeypatch.setattr(trainer, "cores", lambda core=core: library.Cores((core,)))
        [trained] = BlueprintEngine(net, lambda: blueprint, BACKEND, True).fit_many(Choice("native"), [replica])
        np.testing.assert_allclose(trained.curve.loss, history["loss"], rtol=2e-4)
        np.testing.assert_allclose(trained.curve.validation_loss, history["val_loss"], rtol=2e-4)
        assert_same_weights(trained.weights, blueprint.from_keras(model.get_weights()), 2e-4)
        found = DenseNetwork(trained.architecture, trained.weights, "output").apply(sides[1].x)
        np.testing.assert_allclose(found, model.predict(sides[1].x, verbose=0), atol=2e-4)
    assert np.abs(found).max() > 0.05
