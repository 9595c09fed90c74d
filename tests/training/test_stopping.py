"""Patience, against Keras's own EarlyStopping."""

import keras
import numpy as np
import pytest

from pipeline.training.spec import Replica, Rows
from tests.training.helpers import assert_matches, dense, fit, network, plain_fit, replica

ENGINES = ["native", "compiled", *(pytest.param(name, marks=pytest.mark.slow) for name in ("stacked", "keras"))]


def build():
    return dense(optimizer=keras.optimizers.SGD(0.02))


def misleading(seed):
    """The more that is learnt from the training rows, the worse the validation rows fare."""
    train = replica(seed).train
    return Replica(seed, train, Rows(train.x[:9], -3 * train.y[:9]))


def stopping(patience, monitor="val_loss"):
    return [keras.callbacks.EarlyStopping(monitor, patience=patience, restore_best_weights=True)]


@pytest.mark.parametrize("engine", ENGINES)
def test_each_replica_stops_as_it_does_alone(engine):
    net, hard, easy = network(build, epochs=10, patience=2), misleading(1), replica(2, held=9)
    expected = [plain_fit(net, one, callbacks=stopping(2)) for one in (hard, easy)]
    assert len(expected[0][1]["loss"]) < len(expected[1][1]["loss"])
    for results in (fit(net, engine, hard, easy), fit(net, engine, easy, hard)[::-1]):
        for trained, oracle in zip(results, expected, strict=True):
            assert_matches(trained, *oracle)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_best_weights_return_even_when_the_epochs_run_out_first(engine):
    one = misleading(1)
    (trained,) = fit(network(build, epochs=2, patience=2), engine, one)
    assert list(np.argsort(trained.curve.validation_loss)) == [0, 1]
    error = np.mean((trained.apply(one.validation.x) - one.validation.y) ** 2)
    assert error == pytest.approx(trained.curve.validation_loss[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "compiled", "keras"])
def test_patience_joins_the_users_callbacks(engine):
    def with_schedule():
        return build(), [keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.05 / (1 + epoch))]

    net = network(with_schedule, epochs=10, patience=2)
    assert_matches(fit(net, engine, misleading(1))[0], *plain_fit(net, misleading(1), callbacks=stopping(2)))


@pytest.mark.slow
def test_without_validation_rows_patience_watches_the_training_loss():
    net = network(lambda: dense(optimizer=keras.optimizers.SGD(0.3)), epochs=30, patience=1)
    model, history = plain_fit(net, replica(), callbacks=stopping(1, "loss"))
    assert len(history["loss"]) < 30
    assert_matches(fit(net, "compiled", replica())[0], model, history)
