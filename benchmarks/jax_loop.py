"""Workload A's network as an expert would write it in JAX: no Keras, whole epochs in one program, compiled once."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

BATCH, EPOCHS_IN_A_CALL = 32, 100


def forward(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    kernel, bias = layers[-1]
    return (x @ kernel + bias)[:, 0]


def adam_step(state, batch):
    (layers, first, second, count), (x, y) = state, batch
    gradients = jax.grad(lambda layers: jnp.mean((forward(layers, x) - y) ** 2))(layers)
    count += 1
    rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    first = jax.tree.map(lambda mean, gradient: mean + 0.1 * (gradient - mean), first, gradients)
    second = jax.tree.map(lambda mean, gradient: mean + 0.001 * (gradient**2 - mean), second, gradients)
    layers = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-7), layers, first, second)
    return (layers, first, second, count), None


@jax.jit
def train(state, x, y, orders, epochs):
    whole = len(x) // BATCH * BATCH

    def epoch(number, state):
        batches, rest = orders[number, :whole].reshape(-1, BATCH), orders[number, whole:]
        state, _ = jax.lax.scan(adam_step, state, (x[batches], y[batches]))
        return adam_step(state, (x[rest], y[rest]))[0] if len(rest) else state

    return jax.lax.fori_loop(0, epochs, epoch, state)


def fit_and_predict(x, y, x_test, epochs, seed):
    random, layers = np.random.default_rng(seed), []
    for inputs, units in pairwise([x.shape[1], 64, 64, 1]):
        kernel = random.uniform(-1, 1, (inputs, units)) * np.sqrt(6 / (inputs + units))
        layers.append((np.float32(kernel), np.zeros(units, np.float32)))
    zeros = jax.tree.map(np.zeros_like, layers)
    state, rows = (layers, zeros, zeros, np.float32(0)), np.arange(len(x), dtype=np.int32)
    for done in range(0, epochs, EPOCHS_IN_A_CALL):
        orders = random.permuted(np.tile(rows, (EPOCHS_IN_A_CALL, 1)), axis=1)
        state = train(state, np.float32(x), np.float32(y), orders, min(EPOCHS_IN_A_CALL, epochs - done))
    return np.asarray(jax.jit(forward)(state[0], np.float32(x_test)))
