"""Every model in the zoo, on every engine: it gives what plain `model.fit` gives, or is refused for a reason."""

import os
import random
from functools import lru_cache

import keras
import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.training.keras.validation import examine
from pipeline.training.spec import Replica, Rows
from tests.training.helpers import assert_matches, choose_engine, fit_networks, network, plain_fit, rows
from tests.training.zoo import ZOO, expected_refusal

QUICK = {
    "dense": ("keras", "compiled", "native"),
    "batchnorm": ("compiled", "stacked", "native"),
    "class_weights": ("native",),
    "callbacks": ("compiled", "native"),
    "ema": ("native",),
    "weight_penalty": ("native",),
    "two_heads": ("native",),
    "unnamed_metric": ("native",),
    "adapted_lookup": ("native",),
}
# They share this process as a worker's fits do, so nothing may depend on which came first. ZOO_SEED picks the order.
ORDER = random.Random(int(os.environ.get("ZOO_SEED", 0))).sample(list(ZOO), len(ZOO))
PAIRS = [
    pytest.param(name, engine, marks=() if engine in QUICK.get(name, ()) else pytest.mark.slow)
    for name in ORDER
    for engine in ("keras", "compiled", "stacked", "native")
]


def data(case, count, seed):
    x, y = (made := rows(count, seed, case.shape, case.outputs)).x, made.y
    if case.goal == "classification":
        y = np.digitize(y[:, 0], [-0.4, 0.4] if case.outputs == 3 else [0])
    if case.tokens:
        x = (np.abs(x) * 4).astype("int64") % 10
    return Rows(x, y, np.where(y == 1, 3.0, 0.5) if case.weighted else None)


def setting(name):
    case = ZOO[name]
    encodes = case.goal == "reconstruction"
    net = network(case.build, shape=case.shape, goal=case.goal, outputs=case.outputs, encodes=encodes, epochs=4)
    return case, net, [Replica(seed, data(case, 21, seed), data(case, 11, seed + 50)) for seed in (1, 2)]


@lru_cache(2)
def oracle(name, hashed_noise):
    case, net, replicas = setting(name)
    return plain_fit(net, replicas[1], case.labels, hashed_noise=hashed_noise)


@pytest.mark.parametrize(("name", "engine"), PAIRS)
def test_matches_plain_fit_or_is_refused(name, engine):
    case, net, replicas = setting(name)
    task = "classification" if case.goal == "classification" else "regression"
    assert examine(case.build, case.shape, task, case.outputs, net.encodes).goal == case.goal
    if words := expected_refusal(name, engine):
        with pytest.raises(InputError, match=f"cannot use --engine {engine}.*{words}"):
            choose_engine(net, engine, replicas[0])
        return

    choice = choose_engine(net, engine, replicas[0])
    trained = fit_networks(net, choice, replicas[1:] if engine == "keras" else replicas)[-1]
    if isinstance(trained, Exception):
        raise trained

    model, history = oracle(name, case.noisy and engine != "keras")
    assert choice.engine == engine
    assert_matches(trained, model, history, case.tolerance)
    if case.goal == "regression":
        x = replicas[0].train.x
        expected = np.hstack([np.reshape(output, (len(x), -1)) for output in keras.tree.flatten(model(x))])
        np.testing.assert_allclose(trained.apply(x), expected, atol=10 * case.tolerance)
