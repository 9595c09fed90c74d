"""Trains seeded random networks on the builds in a folder, and prints their losses: `python -m ... FOLDER COUNT`."""

import json
import random
import sys
from pathlib import Path

import numpy as np

from pipeline.training.boosting import grower
from pipeline.training.boosting.losses import loss_for
from pipeline.training.boosting.rounds import boost
from pipeline.training.core import library
from pipeline.training.dense import trainer
from pipeline.training.dense.model import (
    ACTIVATIONS,
    LIBRARIES,
    LOSSES,
    OPTIMIZERS,
    Architecture,
    DenseModel,
    Head,
    Layer,
    Optimizer,
    Trainable,
)
from pipeline.training.spec import Replica, Rows

MORE_KINDS = ("layer_norm", "prelu", "slice", "concatenate", "add", "multiply")
SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 31, 33, 64, 70, 128, 130)


def random_fit(seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    layers, weights, trainable = [Layer("input", 0, chance.choice(SIZES))], [], {}

    def add_weight(value, trains=True, is_sparse=False):
        if trains and chance.random() < 0.9:
            trainable[len(weights)] = Trainable(*chance.choices([0, 0, 1e-3], k=2), chance.randrange(2), is_sparse)
        weights.append(np.float32(value))
        return len(weights) - 1

    def add_dense(source, units):
        inputs = layers[source].units
        kernel = add_weight(numbers.normal(size=(inputs, units)) / np.sqrt(4 * inputs))
        layers.append(
            Layer("dense", source, units, (kernel, chance.choice([add_weight, lambda _: None])([0.1] * units)))
        )

    if chance.random() < 0.3:
        codes, width = min(3, layers[0].units), chance.choice(SIZES[:8])
        layers.append(Layer("slice", 0, codes, start=layers[0].units - codes))
        table = add_weight(numbers.normal(size=(chance.choice(SIZES[2:]), width)), is_sparse=chance.random() < 0.5)
        layers.append(Layer("embedding", 1, codes * width, (table,)))
    elif chance.random() < 0.3:
        size = layers[0].units * chance.choice(SIZES[:8])
        trainable |= {place: Trainable(group=place % 2) for place in range(3)}
        weights += [np.float32(numbers.uniform(-0.3, 0.3, size * each)) for each in (1, 1, 3)]
        layers.append(Layer("periodic", 0, 3 * layers[0].units, (0, 1, 2)))
    for _ in range(chance.randrange(9)):
        source, units = len(layers) - 1, layers[-1].units
        kind = chance.choice(["dense", "dense", "activation", "dropout", "batch_norm", *MORE_KINDS])
        other = chance.choice([place for place, each in enumerate(layers) if each.units in (1, units)])
        if kind == "dense":
            add_dense(source, chance.choice(SIZES))
        elif kind == "batch_norm":
            places = tuple(add_weight([1] * units, trains=part < 2) for part in range(4))
            layers.append(Layer(kind, source, units, places, parameter=0.9, epsilon=0.1, frozen=chance.random() < 0.3))
        elif kind == "layer_norm":
            layers.append(Layer(kind, source, units, (add_weight([1] * units), add_weight([0] * units)), epsilon=0.1))
        elif kind == "prelu":
            layers.append(Layer(kind, source, units, (add_weight([0.2] * chance.choice([1, units])),)))
        elif kind == "slice":
            layers.append(Layer(kind, source, units - units // 2, start=units // 3))
        elif kind == "concatenate":
            layers.append(Layer(kind, source, units + layers[0].units + layers[other].units, others=(0, other)))
        elif kind in ("add", "multiply"):
            layers.append(Layer(kind, other, units, others=(source,), parameter=0.5))
        else:
            layers.append(Layer(kind, source, units, (), chance.choice(ACTIVATIONS) * (kind == "activation"), 0.2))
    trunk, heads = len(layers) - 1, []
    for _ in range(chance.choice([1, 1, 2, 3])):
        add_dense(trunk, chance.choice(SIZES[:8]))
        layers.append(Layer("activation", len(layers) - 1, layers[-1].units, activation="sigmoid"))
        heads.append(Head(len(layers) - 1, chance.choice(LOSSES), 0.1))
    extra = {chance.choice(["weight_decay", "gradient_decay", "clipvalue", "clipnorm", "global_clipnorm"]): 0.5}
    optimizer = Optimizer(chance.choice(OPTIMIZERS), 1e-3, 0.8, 0.9, 1e-2, chance.random() < 0.5, **extra)
    architecture = Architecture(tuple(layers), tuple(head.layer for head in heads))
    model = DenseModel(architecture, tuple(heads), (optimizer, optimizer), trainable, chance.choice(LIBRARIES))
    columns = sum(layers[head.layer].units for head in heads)
    goal = "classification" if len(heads) == 1 and chance.random() < 0.5 and heads[0].loss != "mape" else "regression"

    def table(count):
        y = numbers.integers(0, max(2, columns), count)
        y = y if goal == "classification" else numbers.uniform(0.2, 0.8, (count, columns))
        return Rows(
            numbers.uniform(-0.99, 2.5, size=(count, layers[0].units)), y, chance.choice([None, numbers.random(count)])
        )

    sides = table(chance.choice(SIZES)), table(chance.choice(SIZES))

    def masks(sizes):
        return [numbers.random((sum(sizes), each.units)) for each in layers if each.kind == "dropout"]

    def schedule(first, count):
        return numbers.uniform(0, [1e-3, 0.9], (count, 2, 2))

    steps = trainer.Steps(chance.choice([None, schedule]), chance.choice([None, masks]), chance.random() < 0.3)
    fit = trainer.Trainer(model, weights, Replica(seed, *sides), goal, chance.choice(SIZES), steps)
    fit.record_outputs()
    return [*fit.epoch(), *fit.epoch()]


def random_boosting(seed):
    """Its number of rounds."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    classes, columns = chance.choice([0, 2, 4]), chance.choice(SIZES[:8])

    def table(count):
        x = numbers.integers(0, numbers.choice([1, 2, 9, 9_999], columns), (count, columns)).astype(float)
        y = numbers.integers(0, classes, count) if classes else numbers.normal(size=(count, 2))
        return Rows(x, y, chance.choice([None, numbers.random(count)]))

    settings = grower.TreeSettings(
        0.3, chance.choice(SIZES[1:]), chance.random() + 0.01, chance.choice([1e-9, 1]), 1e-9
    )
    replica = Replica(seed, table(chance.choice([*SIZES, 999])), chance.choice([None, table(chance.choice(SIZES))]))
    return boost(loss_for(classes), settings, 3, replica, lambda: None).rounds


if __name__ == "__main__":
    losses = {}
    for file in sorted(Path(sys.argv[1]).iterdir()):
        trainer.cores = grower.cores = lambda file=file: library.Cores((library.Core(file.stem, file),))
        losses[file.stem] = [random_fit(seed) for seed in range(int(sys.argv[2]))]
        assert all(map(random_boosting, range(int(sys.argv[2]))))
    print(json.dumps(losses))
