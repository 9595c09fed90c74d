"""PyTorch's stack and its plain loop, against the loop of its tutorials."""

import copy
import uuid
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from pipeline.errors import InputError, RunError
from pipeline.spec.training import TrainingSettings
from pipeline.training.engine import choose_engine, fit_many
from pipeline.training.order import row_orders
from pipeline.training.pytorch.engines import pytorch_engines
from pipeline.training.spec import Network, Replica, Rows
from tests.flows import user_modules


def network(build, goal="regression", outputs=1, epochs=4, patience=None):
    return Network("net", build, (4,), goal, outputs, False, TrainingSettings(epochs, 8, patience), uuid.uuid4().hex)


def rows(count, seed, *, classes=False, weighted=False):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4))
    y = x[:, :3].argmax(axis=1) if classes else np.sin(x[:, :1]) + random.normal(0, 0.5, (count, 1))
    return Rows(x, y, random.uniform(0, 3, count) if weighted else None)


def replicas(sizes, held=0, **how):
    return [
        Replica(seed, rows(size, seed, **how), rows(held, seed + 100, **how) if held else None)
        for seed, size in enumerate(sizes)
    ]


def plain_loop(net, replica):
    """The final state, and each epoch's loss."""
    torch.manual_seed(replica.seed)
    module, loss, optimizer, *more = net.build()
    scheduler = more[0]["scheduler"] if more and isinstance(more[0], dict) else next(iter(more), None)
    per_batch = bool(more) and isinstance(more[0], dict | schedulers.OneCycleLR)

    def batch_loss(side, chosen):
        y = torch.tensor(side.y[chosen])
        output, y = module(torch.tensor(side.x[chosen]).float()), y.float() if y.is_floating_point() else y
        if side.weights is None:
            return loss(output, y)
        return sum(weight * loss(output[[i]], y[[i]]) for i, weight in enumerate(side.weights[chosen])) / len(y)

    losses, best, waited = [], (np.inf, None), 0
    for order in islice(row_orders(replica.seed, len(replica.train.x)), net.schedule.epochs):
        module.train()
        losses.append(0)
        for start in range(0, len(order), 8):
            optimizer.zero_grad()
            (value := batch_loss(replica.train, order[start : start + 8])).backward()
            optimizer.step()
            if per_batch:
                scheduler.step()
            losses[-1] += value.item() * len(order[start : start + 8]) / len(order)
        if isinstance(scheduler, schedulers.ReduceLROnPlateau):
            scheduler.step(batch_loss(replica.validation, slice(None)).item())
        elif scheduler and not per_batch:
            scheduler.step()
        if net.schedule.patience:
            module.eval()
            watched = batch_loss(replica.validation, slice(None)).item()
            best, waited = (
                ((watched, copy.deepcopy(module.state_dict())), 0) if watched < best[0] else (best, waited + 1)
            )
            if waited == net.schedule.patience:
                break
    return best[1] or module.state_dict(), losses


def engines_of(net):
    return pytorch_engines(net, "cpu", many=True, ragged=False)


def fit(net, engine, fits):
    """As on a GPU, the native engine is tried only by name."""
    engines = [each for each in engines_of(net) if each.name != "native" or engine == "native"]
    choice = choose_engine(engines, net.name, engine, max(fits, key=lambda each: len(each.train.x)))
    return choice, fit_many(engines_of(net), choice, fits)


def assert_plain(net, fits, runs):
    for replica, run in zip(fits, runs, strict=True):
        state, losses = plain_loop(net, replica)
        np.testing.assert_allclose(run.curve.loss, losses, rtol=1e-4)
        torch.testing.assert_close(dict(run.built.module.state_dict()), dict(state), rtol=1e-4, atol=2e-5)


def scheduled(schedule, **how):
    def build():
        module, loss, optimizer = user_modules.tiny(4, 1, rate=0.05)
        return module, loss, optimizer, schedule(optimizer)

    return network(build, **how)


def classifying(*layers, **loss):
    def build():
        module = nn.Sequential(*(layer() for layer in layers), nn.Linear(4, 3))
        return module, nn.CrossEntropyLoss(**loss), torch.optim.SGD(module.parameters(), 0.1)

    return network(build, "classification", 3)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(2, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def over_pairs(layer):
    return classifying(lambda: nn.Unflatten(1, (2, 2)), layer, nn.Flatten)


CASES = {
    "a rate for each epoch": (scheduled(lambda own: schedulers.StepLR(own, 1, 0.5)), replicas([21, 30, 17, 5])),
    "one cycle, with momentum": (scheduled(lambda own: schedulers.OneCycleLR(own, 0.1, 12)), replicas([21, 17, 24])),
    "a rate for each step, and patience": (
        scheduled(
            lambda own: {"scheduler": schedulers.ExponentialLR(own, 0.98), "interval": "step"}, epochs=25, patience=2
        ),
        replicas([21, 18, 22, 21, 18], held=9),
    ),
    "class weights with smoothing": (
        classifying(weight=torch.tensor([1.0, 3.0, 0.5]), label_smoothing=0.2),
        replicas([21, 21], classes=True),
    ),
    "dense": (network(lambda: user_modules.tiny(4, 1)), replicas([21, 21, 21])),
    "groups of many sizes": (network(lambda: user_modules.tiny(4, 1)), replicas([30, 5, 17, 16])),
    "dropout": (network(lambda: user_modules.tiny(4, 1, dropout=0.3)), replicas([30, 5, 17])),
    "batch norm": (network(lambda: user_modules.normalised(4)), replicas([20, 20, 27])),
    "a layer used twice, and a penalty": (network(lambda: user_modules.residual(4)), replicas([21, 13])),
    "a loss that is no mean": (network(lambda: user_modules.root_of_the_mean(4)), replicas([21, 21, 13])),
    "weighted classes": (
        network(lambda: user_modules.classifier(4, 3), "classification", 3),
        replicas([21, 30], classes=True, weighted=True),
    ),
    "weights and patience": (
        network(lambda: user_modules.tiny(4, 1, dropout=0.1, rate=0.05), epochs=25, patience=2),
        replicas([21, 30, 12, 21, 18], held=9, weighted=True),
    ),
}


@pytest.mark.parametrize(("engine", "expected"), [("auto", "stacked"), ("keras", "loop")])
@pytest.mark.parametrize("case", CASES)
def test_fits_equal_the_plain_loop(case, engine, expected):
    net, fits = CASES[case]
    choice, runs = fit(net, engine, fits)
    assert (choice.engine, choice.reason) == (expected, "")
    assert_plain(net, fits, runs)
    if net.schedule.patience:
        assert len({len(run.curve.loss) for run in runs}) > 1


@pytest.mark.parametrize(
    "layer", [Attending, lambda: nn.TransformerEncoderLayer(2, 2, 8, 0.3, batch_first=True, layer_norm_eps=0.1)]
)
def test_attention_drops_out_in_a_stack_what_it_would_in_the_loop(layer):
    if not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this PyTorch lets nothing look inside its attention")
    net, fits = over_pairs(layer), replicas([21, 13], classes=True)
    assert_plain(net, fits, fit(net, "stacked", fits)[1])


def test_the_reason_for_the_loop_is_what_keeps_a_module_off_both_fast_engines():
    def build():
        module, loss, optimizer = user_modules.clipped(4)
        return module, loss, optimizer, schedulers.ReduceLROnPlateau(optimizer)

    assert "hooks" in fit(network(build), "auto", replicas([21, 21], held=9))[0].reason


def test_a_plateau_is_each_fits_own():
    net = scheduled(lambda own: schedulers.ReduceLROnPlateau(own, patience=0, threshold=0.1), epochs=8)
    choice, runs = fit(net, "auto", fits := replicas([21, 21], held=9))
    assert choice.engine == "loop"
    assert runs[0].built.optimizer.param_groups[0]["lr"] < 0.05
    assert_plain(net, fits, runs)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("noisy", "vmap"), ("counting", "keeps state"), ("clipped", "hooks"), ("factored", "Adafactor")],
)
def test_what_a_stack_would_get_wrong_takes_the_loop_and_says_why(name, reason):
    net, fits = network(lambda: getattr(user_modules, name)(4)), replicas([21, 21])
    choice, runs = fit(net, "auto", fits)
    assert choice.engine == "loop"
    assert reason in choice.reason
    assert_plain(net, fits, runs)
    with pytest.raises(InputError, match="cannot use --engine stacked"):
        fit(net, "stacked", fits)


def test_a_fit_is_the_same_up_to_rounding_whatever_shares_its_stack():
    net, fits = network(lambda: user_modules.tiny(4, 1, width=37, dropout=0.2)), replicas([30, 21, 9, 30, 25, 11, 30])
    choice, together = fit(net, "stacked", fits)
    for places in ([1], [6, 1], [3, 2, 1]):
        for place, run in zip(places, fit_many(engines_of(net), choice, [fits[each] for each in places]), strict=True):
            wanted = together[place].built.module.state_dict()
            torch.testing.assert_close(run.built.module.state_dict(), wanted, rtol=1e-5, atol=1e-6)


def test_a_fit_that_diverges_spoils_no_other_in_its_stack():
    net, fits = network(lambda: user_modules.tiny(4, 1)), replicas([21, 21, 21])
    fits[1] = replace(fits[1], train=replace(fits[1].train, y=fits[1].train.y * 1e30))
    _, runs = fit(net, "stacked", fits)
    assert isinstance(runs[1], RunError)
    assert_plain(net, fits[::2], runs[::2])
