import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from pipeline.training.signature import signature
from tests.training.helpers import BACKEND, dense, stack
from tests.training.zoo import ZOO


def in_lambda(value):
    array = np.full(4, value, "float32")
    return stack(layers.Lambda(lambda x: x * array), layers.Dense(1))


def in_class(value):
    class Scale(layers.Layer):
        def call(self, x):
            return x * value

    return stack(Scale(), layers.Dense(1))


def in_normalization(value):
    normalise = layers.Normalization()
    normalise.adapt(np.arange(8.0).reshape(2, 4) * value)
    return stack(normalise, layers.Dense(1))


def in_wiring(value):
    x = keras.Input((4,))
    first = layers.Dense(4)(x)
    second = layers.Dense(4)(first)
    return keras.Model(x, layers.Add()([second, x if value < 0.15 else first]))


def in_graph_constant(value):
    x = keras.Input((4,))
    return keras.Model(x, layers.Dense(1)(x) * value)


def in_trainability(value):
    return stack(layers.Dense(2, trainable=value < 0.15), layers.Dense(1))


@pytest.mark.parametrize(
    "build",
    [
        in_lambda,
        in_class,
        in_normalization,
        in_wiring,
        in_graph_constant,
        in_trainability,
        lambda value: stack(layers.Dropout(value), layers.Dense(1)),
        lambda value: stack(layers.Dense(1, kernel_regularizer=keras.regularizers.L2(value))),
        lambda value: dense(loss=keras.losses.Huber(value)),
        lambda value: dense(loss=lambda actual, predicted: value * (actual - predicted) ** 2),
        lambda value: dense(loss_weights=value),
        lambda value: dense(optimizer=keras.optimizers.Adam(beta_1=value)),
        lambda value: dense(optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(value, 10))),
    ],
)
def test_a_frozen_constant_changes_the_signature(build):
    assert signature(build(0.1)) == signature(build(0.1)) != signature(build(0.2))


@pytest.mark.parametrize("name", ZOO)
def test_builds_of_one_model_agree(name):
    first, second = (keras.tree.flatten(ZOO[name].build())[0] for _ in range(2))
    assert signature(first) == signature(second)


@pytest.mark.slow
def test_another_process_agrees():
    script = (
        f"from pipeline.training.loading import load_keras; load_keras({BACKEND!r})\n"
        "from tests.training.test_signature import *\n"
        "print(signature(in_class(0.1)), signature(ZOO['attention'].build()))"
    )
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONHASHSEED": "7"}, "text": True}
    printed = subprocess.check_output([sys.executable, "-c", script], **options)
    assert printed.split() == [signature(in_class(0.1)), signature(ZOO["attention"].build())]
