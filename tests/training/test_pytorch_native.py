"""PyTorch modules on the native core, in every build that this processor runs, against the loop of the tutorials."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler as schedulers

from pipeline.errors import InputError
from pipeline.spec.training import TrainingSettings
from pipeline.training.core import library
from pipeline.training.dense import trainer
from pipeline.training.engine import choose_engine, fit_many
from tests.training.test_pytorch import assert_plain, engines_of, fit, network, replicas


class Forward(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.register_buffer("spread", torch.tensor([1.0, 2, 3, 4]))

    def forward(self, x):
        return self.function(self, x, *self.parts)


def modern(self, x, table, entry, norm, branch, gate, head):
    embedded = table(x[:, :2].long()).flatten(1)
    hidden = entry(torch.cat([embedded, ((x - 1) / self.spread)[:, 2:]], dim=1))
    hidden = hidden + functional.dropout(functional.gelu(branch(norm(hidden))), 0.2, self.training)
    hidden = hidden * (1 - torch.sigmoid(gate(hidden)))
    return head(hidden.view(hidden.size(0), -1))


def modern_module():
    parts = nn.Embedding(3, 2), nn.Linear(6, 17), nn.LayerNorm(17), nn.Linear(17, 17), nn.Linear(17, 1)
    return Forward(modern, *parts, nn.Linear(17, 1))


def body(*middle, outputs=1, last=()):
    return lambda: nn.Sequential(nn.Linear(4, 5), *(each() for each in middle), nn.Linear(5, outputs), *last)


def in_groups(parameters):
    first, *rest = parameters
    return optim.AdamW([{"params": [first], "lr": 0.03, "weight_decay": 0}, {"params": rest}], 0.01, weight_decay=0.5)


def case(module=None, loss=None, optimizer=lambda each: optim.Adam(each, 0.01), schedule=None, **how):
    def build():
        made = (module or body(nn.Tanh))()
        stepping = optimizer(made.parameters())
        return made, loss or nn.MSELoss(), stepping, *([schedule(stepping)] if schedule else [])

    return network(build, **how)


def classes(module=None, **how):
    return case(module or body(nn.Tanh, outputs=3), goal="classification", outputs=3, **how)


def stepping(optimizer):
    return schedulers.StepLR(optimizer, 1, 0.5)


def one_cycle(optimizer):
    return schedulers.OneCycleLR(optimizer, 0.1, 12)


ACTIVATIONS = nn.ELU, nn.SELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Softsign, lambda: nn.LeakyReLU(0.2, inplace=True)
CASES = {
    "modern": case(modern_module, optimizer=in_groups, schedule=one_cycle),
    "activations": case(body(*ACTIVATIONS, nn.PReLU, lambda: nn.PReLU(5), lambda: nn.Softmax(1))),
    "batchnorm": case(body(nn.Tanh, lambda: nn.BatchNorm1d(5), lambda: nn.Dropout(0.3)), patience=1),
    "sgd": case(
        loss=nn.SmoothL1Loss(beta=0.3),
        optimizer=lambda each: optim.SGD(each, 0.1, 0.8, weight_decay=0.1, nesterov=True),
        schedule=stepping,
    ),
    "rmsprop": case(
        loss=functional.l1_loss,
        optimizer=lambda each: optim.RMSprop(each, eps=1e-2, momentum=0.5, centered=True),
        schedule=stepping,
    ),
    "amsgrad": case(
        loss=nn.HuberLoss(delta=0.4),
        optimizer=lambda each: optim.Adam(each, 0.1, (0.5, 0.7), 1e-2, 0.1, amsgrad=True),
        schedule=lambda each: schedulers.ReduceLROnPlateau(each, patience=0, threshold=0.5),
    ),
    "poisson": case(body(last=[nn.Softplus()]), nn.PoissonNLLLoss(log_input=False)),
    "probabilities": case(body(last=[nn.Sigmoid()]), nn.BCELoss()),
    "smoothing": classes(loss=nn.CrossEntropyLoss(label_smoothing=0.2)),
    "class_weights": classes(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2]))),
    "log_softmax": classes(body(outputs=3, last=[nn.LogSoftmax(1)]), loss=nn.NLLLoss()),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_the_plain_loop_does(name, monkeypatch):
    def suited(rows):
        x = np.abs(rows.x).clip(max=2.5)
        return replace(rows, x=x, y=np.abs(rows.y) / 3 if rows.y.ndim == 2 else rows.y)

    net = CASES[name]
    [one] = replicas([21], 9, classes=net.goal == "classification", weighted=name in ("sgd", "smoothing"))
    fits = [replace(one, train=suited(one.train), validation=suited(one.validation))]
    choice = choose_engine(engines_of(net), net.name, "auto", fits[0])
    assert (choice.engine, choice.reason) == ("native", "")
    for core in library.cores().usable:
        monkeypatch.setattr(trainer, "cores", lambda core=core: library.Cores((core,)))
        assert_plain(net, fits, fit_many(engines_of(net), choice, fits))


@pytest.mark.parametrize("name", ["class_weights", "batchnorm"])
def test_its_validation_losses_and_a_last_row_are_as_in_the_loop(name, recwarn):
    fits = replicas([17], 20, classes=name == "class_weights")
    (_, [native]), (_, [loop]) = (fit(CASES[name], engine, fits) for engine in ("native", "keras"))
    np.testing.assert_allclose(native.curve.loss, loop.curve.loss, rtol=1e-4)
    np.testing.assert_allclose(native.curve.validation_loss, loop.curve.validation_loss, rtol=1e-4)


def test_a_pos_weight_weighs_the_second_class():
    net = case(loss=nn.BCEWithLogitsLoss(pos_weight=torch.tensor([4.0])), goal="classification", outputs=2)
    [one] = replicas([21], classes=True)
    one = replace(one, train=replace(one.train, y=one.train.y % 2))
    as_floats = replace(one, train=replace(one.train, y=one.train.y[:, None] * 1.0))
    assert_plain(net, [as_floats], fit(net, "native", [one])[1])


def counting(self, x, layer):
    self.calls = getattr(self, "calls", 0) + 1
    return layer(x if self.calls < 1000 else 2 * x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda self, x, layer: layer(x if x.abs().max() < 99 else x / 99), "the operation abs"),
        (lambda self, x, layer: layer(x / len(x)), "depends on its mode or its batch"),
        (lambda self, x, layer: layer(x if self.training else 2 * x), "depends on its mode"),
        (lambda self, x, layer: layer(x) + layer(x), "weights that layers share"),
        (lambda self, x, layer: layer(functional.dropout(x, 0.1)), "does not follow its mode"),
        (lambda self, x, layer: layer(x if random.random() < 0.9999 else 2 * x), "random numbers"),
        (lambda self, x, layer: layer(x + torch.randn_like(x)), "the operation randn_like"),
        (lambda self, x, layer: layer(2 * x if len(x) > 40 else x), "depends on its mode or its batch"),
        (lambda self, x, layer: layer(2 * x if len(x) == 1 else x), "depends on its mode or its batch"),
        (counting, "keeps state"),
    ],
)
def test_what_it_does_not_understand_is_declined(function, words):
    net = replace(case(lambda: Forward(function, nn.Linear(4, 1))), schedule=TrainingSettings(2, 50))
    with pytest.raises(InputError, match=words):
        fit(net, "native", replicas([51]))


def test_a_squeezed_output_may_have_a_last_batch_of_one_row(recwarn):
    net = case(lambda: Forward(lambda self, x, layer: layer(x).squeeze(), nn.Linear(4, 1)))
    (_, [native]), (_, [loop]) = (fit(net, engine, replicas([17])) for engine in ("native", "keras"))
    np.testing.assert_allclose(native.curve.loss, loop.curve.loss, rtol=1e-4)
    assert not [each for each in recwarn if "left the native" in str(each.message)]


@pytest.mark.parametrize("unfreezes", [True, False])
def test_a_scheduler_that_changes_the_module_takes_the_loop(unfreezes):
    def build():
        module = body(nn.Tanh)()
        optimizer = optim.SGD(module.parameters(), 0.1)

        def unfreezing(epoch):
            module[0].requires_grad_(epoch > 2)
            return 1.0

        factor = unfreezing if unfreezes else lambda epoch: 0.9**epoch
        return module, nn.MSELoss(), optimizer, schedulers.LambdaLR(optimizer, factor)

    net, fits = network(build, epochs=5), replicas([21])
    choice = choose_engine(engines_of(net), net.name, "auto", fits[0])
    assert choice.engine == ("loop" if unfreezes else "native")
    assert_plain(net, fits, fit_many(engines_of(net), choice, fits))
