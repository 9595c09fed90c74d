"""The ways in which a reused program could be silently wrong."""

import random
from functools import wraps

import keras
import numpy as np
import pytest
from keras import layers, ops

from pipeline.errors import InputError
from pipeline.training.keras.build import build_model
from pipeline.training.keras.engines import builds, program
from pipeline.training.spec import Mode, Replica, Rows
from tests.training.helpers import (
    BACKEND,
    assert_matches,
    assert_same_weights,
    choose_engine,
    dense,
    fit,
    fit_networks,
    network,
    plain_fit,
    replica,
    rows,
    stack,
)

FAST = ["compiled", pytest.param("stacked", marks=pytest.mark.slow)]
ALL = [*FAST, pytest.param("keras", marks=pytest.mark.slow)]
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")


def with_dropout():
    return stack(layers.Dense(8, "tanh"), layers.Dropout(0.5), layers.Dense(1))


def drawn_constant():
    scale = np.random.uniform(0.5, 2, 4).astype("float32")
    return stack(layers.Lambda(lambda x: x * scale), layers.Dense(1))


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


@pytest.mark.parametrize("engine", ALL)
def test_a_fit_does_not_depend_on_the_fits_around_it(engine):
    net, first, second = network(with_dropout), replica(1), replica(2, count=30)
    choice = choose_engine(net, engine, first)
    one, two = fit_networks(net, choice, [first, second])
    predicted = one.apply(first.train.x)
    two_again, one_again = fit_networks(net, choice, [second, first])
    (two_alone,) = fit_networks(net, choice, [second])

    assert_same_weights(one.weights, one_again.weights)
    assert_same_weights(two.weights, two_again.weights)
    assert_same_weights(two.weights, two_alone.weights)
    np.testing.assert_array_equal(one.apply(first.train.x), predicted)
    np.testing.assert_allclose(one.to_model()(first.train.x), predicted, atol=1e-6)


def test_seeds_give_different_weights_and_masks():
    one, two = (build_model(network(with_dropout), seed, quick=True).model for seed in (1, 2))
    assert not np.array_equal(one.get_weights()[0], two.get_weights()[0])
    assert not np.array_equal(*(model.layers[1].seed_generator.state.numpy() for model in (one, two)))


@pytest.mark.parametrize("engine", ALL)
def test_a_replica_that_diverges_spoils_no_other(engine):
    net, healthy, huge = network(dense), replica(1), rows(21)
    choice = choose_engine(net, engine, healthy)
    failed, fine = fit_networks(net, choice, [Replica(2, Rows(huge.x, huge.y * np.nan)), healthy])
    assert "NaN" in str(failed)
    assert_same_weights(fine.weights, fit_networks(net, choice, [healthy])[0].weights)


@pytest.mark.parametrize("engine", FAST)
def test_groups_of_any_size_share_one_compilation(engine, monkeypatch):
    net = network(dense)
    groups = [replica(count, count) for count in (1, 7, 8, 9, 16, 50, 103)]
    choice = choose_engine(net, engine, groups[-1])  # as a run does, on its largest fit
    if (engine, BACKEND) == ("stacked", "jax"):  # replicas of unequal length take a second one
        fit_networks(net, choice, groups[:2])
    traces = []
    call = layers.Dense.call
    counting = wraps(call)(lambda *args, **kwargs: traces.append(1) or call(*args, **kwargs))
    monkeypatch.setattr(layers.Dense, "call", counting)
    results = fit_networks(net, choice, groups)
    assert not traces
    monkeypatch.undo()
    assert_matches(results[3], *plain_fit(net, groups[3]))


def test_a_restarted_worker_fits_from_the_choice_alone():
    net = network(with_dropout)
    choice = choose_engine(net, "compiled", replica())
    (before,) = fit_networks(net, choice, [replica(5)])
    program.forget_programs()
    assert_same_weights(fit_networks(net, choice, [replica(5)])[0].weights, before.weights)


def test_auto_steps_down_when_builds_differ_in_a_constant():
    choice = choose_engine(network(drawn_constant), "auto", replica())
    assert choice.engine == "keras"
    assert "constants" in choice.reason


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "stacked"])
def test_a_build_never_runs_on_anothers_constants(engine):
    net = network(drawn_constant)
    trained = fit(net, engine, replica(1), replica(2))[1]
    model, history = plain_fit(net, replica(2))
    assert_matches(trained, model, history)
    np.testing.assert_allclose(trained.apply(rows(5).x), model(rows(5).x), atol=1e-5)


def test_pretrained_weights_and_a_drawn_learning_rate_are_kept():
    def build():
        model = dense(optimizer=keras.optimizers.Adam(random.uniform(0.01, 0.1)))
        model.layers[0].kernel.assign(np.linspace(-1, 1, 32).reshape(4, 8))
        return model

    net = network(build)
    assert choose_engine(net, "auto", replica(1)).engine != "keras"
    assert_matches(fit(net, "auto", replica(1), replica(2))[1], *plain_fit(net, replica(2)))


@only_tensorflow
@pytest.mark.slow
def test_a_builder_that_draws_from_keras_global_generator_is_seeded_too():
    def build():
        model = dense()
        model.layers[0].kernel.assign(keras.random.normal((4, 8)))
        return model

    net = network(build)
    assert_matches(fit(net, "compiled", replica(1), replica(2))[1], *plain_fit(net, replica(2)))


def test_the_check_catches_what_no_rule_lists():
    class Jitter(layers.Layer):
        def call(self, x):
            return x + np.random.default_rng().normal(size=4).astype("float32")  # a trace freezes one draw

    choice = choose_engine(network(lambda: stack(Jitter(), layers.Dense(1))), "auto", replica())
    assert choice.engine == "keras"
    assert "differs" in choice.reason


@pytest.mark.slow
def test_the_check_overrules_wrong_padding(monkeypatch):
    for module in (builds, program):
        monkeypatch.setattr(module, "best_mode", lambda *_: Mode(pads_training=True))
    net = network(lambda: stack(layers.Dense(4, use_bias=False), Centre(), layers.Dense(1)))
    choice = choose_engine(net, "compiled", replica())
    assert not choice.mode.pads_training
    assert_matches(fit_networks(net, choice, [replica()])[0], *plain_fit(net, replica()))


@only_tensorflow
@pytest.mark.slow
def test_the_check_overrules_replicas_that_affect_each_other(monkeypatch):
    monkeypatch.setattr(builds, "why_not_stacked", lambda *_: "")
    net = network(lambda: dense(optimizer=keras.optimizers.SGD(0.1, global_clipnorm=0.1)))
    with pytest.raises(InputError, match="differs"):
        choose_engine(net, "stacked", replica())


@only_tensorflow
@pytest.mark.slow
def test_a_variable_outside_the_model_is_declined():
    def build():
        weight = keras.Variable(1.0)
        return dense(loss=lambda actual, predicted: weight * ops.square(actual - predicted))

    choice = choose_engine(network(build), "auto", replica())
    assert choice.engine == "keras"
    assert "not among the model's variables" in choice.reason


@only_tensorflow
@pytest.mark.slow
def test_an_operation_that_xla_lacks_runs_in_a_plain_graph():
    import tensorflow as tf

    def through_numpy(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)

    net = network(lambda: stack(layers.Lambda(through_numpy, output_shape=(4,)), layers.Dense(1)))
    assert "slower loop" in choose_engine(net, "compiled", replica()).reason
    assert_matches(fit(net, "compiled", replica())[0], *plain_fit(net, replica()))


@pytest.mark.slow
def test_a_callback_that_changes_a_layer_before_training_is_obeyed():
    class Rescale(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.layers[1].scale = 3.0

    net = network(lambda: (stack(layers.Dense(3), layers.Rescaling(1.0), layers.Dense(1)), [Rescale()]))
    assert_matches(fit(net, "compiled", replica())[0], *plain_fit(net, replica()))


def test_a_network_that_cannot_take_a_step_is_refused():
    net = network(lambda: dense(loss=lambda actual, predicted: ops.matmul(actual, predicted)))
    with pytest.raises(InputError, match="cannot take a training step"):
        choose_engine(net, "auto", replica())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "stacked"])
def test_as_many_replicas_as_rows_in_a_batch(engine):
    net = network(lambda: dense(optimizer=keras.optimizers.SGD(0.0)), epochs=1)
    replicas = [replica(seed, count=8) for seed in range(8)]
    for one, trained in zip(replicas, fit(net, engine, *replicas), strict=True):
        kernel, bias, head, offset = trained.weights
        errors = np.tanh(one.train.x @ kernel + bias) @ head + offset - one.train.y
        assert trained.curve.loss[0] == pytest.approx(np.mean(errors**2), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "stacked"])
def test_more_epochs_than_one_call_holds(engine, monkeypatch):
    monkeypatch.setattr(program, "_ORDER_SIZE", 2048)
    net = network(dense, epochs=5)
    assert_matches(fit(net, engine, replica())[0], *plain_fit(net, replica()))


def test_a_frozen_network_keeps_its_weights():
    net = network(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2, trainable=False)]), encodes=True)
    (trained,) = fit(net, "compiled", replica())
    x, (kernel, bias) = rows(5).x, build_model(net, 1, quick=True).model.get_weights()
    np.testing.assert_allclose(trained.apply(x), x @ kernel + bias, atol=1e-6)
