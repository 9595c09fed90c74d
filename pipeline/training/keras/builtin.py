"""A built-in network as a Keras model, for the other engines and for exports."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from pipeline.training.dense import tabular
from pipeline.training.dense.blueprint import Blueprint
from pipeline.training.dense.builtin import AnyBlueprint


def keras_model(blueprint: AnyBlueprint) -> keras.Model:
    model, optimizer = _stack(blueprint) if isinstance(blueprint, Blueprint) else _tabular(blueprint)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if blueprint.classifies else "mse"
    model.compile(optimizer, _pinball(blueprint.quantiles) if blueprint.quantiles else loss)
    return model


def _pinball(quantiles: Sequence[float]) -> Callable[[Any, Any], Any]:
    levels = np.array(quantiles, np.float32)

    def pinball(actual: Any, predicted: Any) -> Any:
        errors = predicted - actual
        return keras.ops.mean(errors * keras.ops.where(errors > 0, 1 - levels, -levels), axis=-1)

    return pinball


def _stack(blueprint: Blueprint) -> tuple[keras.Model, keras.Optimizer]:
    start = blueprint.draw_start()
    seeds = iter(start.dropout_seeds)
    stack = [keras.Input(blueprint.input_shape)]
    if len(blueprint.input_shape) > 1:
        stack.append(layers.Flatten())
    for block in blueprint.blocks:
        stack.append(layers.Dense(block.units, block.activation, name=block.name))
        if block.dropout:
            stack.append(layers.Dropout(block.dropout, seed=next(seeds)))
    model = keras.Sequential(stack)
    model.set_weights(start.weights)
    return model, keras.optimizers.Adam(blueprint.learning_rate)


def _tabular(blueprint: tabular.TabularBlueprint) -> tuple[keras.Model, keras.Optimizer]:
    x = inputs = keras.Input(blueprint.input_shape)
    if numbers := blueprint.numbers:
        turns = layers.EinsumDense("bn,nw->bnw", (numbers, tabular.WAVES), bias_axes="nw")(x[:, :numbers])
        waves = keras.ops.cos(layers.Rescaling(2 * math.pi * tabular.WAVE_GAIN)(turns))
        mixed = layers.EinsumDense("bnw,nwm->bnm", (numbers, tabular.MIXES))(waves)
        x = layers.Concatenate()([x, layers.Flatten()(layers.Rescaling(tabular.WAVE_GAIN)(mixed))])
    penalty = keras.regularizers.L1(blueprint.l1 * tabular.SCALE_GAIN)
    x = layers.Rescaling(tabular.SCALE_GAIN)(layers.EinsumDense("bi,i->bi", x.shape[1], kernel_regularizer=penalty)(x))
    for number, units in enumerate(blueprint.widths):
        x = layers.Activation(blueprint.activation)(x) if number else x
        x = layers.Rescaling(x.shape[1] ** -0.5)(layers.Dense(units)(x))
    model, start = keras.Model(inputs, x), blueprint.draw_start().weights
    model.set_weights(
        [each.reshape(shape) / gain for each, (shape, gain) in zip(start, blueprint.weights, strict=True)]
    )
    rate, warm_up = blueprint.learning_rate, blueprint.warm_up
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, blueprint.total_steps - warm_up, warmup_target=rate, warmup_steps=warm_up
    )
    return model, keras.optimizers.Adam(schedule, *tabular.BETAS, tabular.EPSILON)
