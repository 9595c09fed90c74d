"""PyTorch models as users write them, sound and otherwise."""

import torch
from torch import nn


def tiny(n_features, n_outputs, width=8, dropout=0.0, rate=0.01):
    module = nn.Sequential(nn.Linear(n_features, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, n_outputs))
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters(), lr=rate)


def classifier(n_features, n_outputs, width=8):
    module = nn.Sequential(nn.Linear(n_features, width), nn.ReLU(), nn.Linear(width, n_outputs))
    return module, nn.CrossEntropyLoss(), torch.optim.Adam(module.parameters(), lr=0.03)


def normalised(n_features):
    module = nn.Sequential(nn.Linear(n_features, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    return module, nn.HuberLoss(), torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, x):
        x = x + self.inner(self.norm(x)).relu()
        return self.head(x + self.inner(x).relu())


def residual(n_features):
    module = Residual(n_features)
    groups = [{"params": module.head.parameters(), "lr": 0.05}, {"params": module.inner.parameters()}]

    def penalised(output, target):
        return (output - target).abs().mean() + 0.1 * module.inner.weight.view(-1).square().sum()

    return module, penalised, torch.optim.AdamW(groups, lr=0.01)


def root_of_the_mean(n_features):
    module = nn.Linear(n_features, 1)
    return module, lambda a, b: (a - b).square().mean().sqrt(), torch.optim.RMSprop(module.parameters())


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x) if self.training else x)


def noisy(n_features):
    module = Noisy(n_features, 1)
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters())


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + (self.calls > 8))


def counting(n_features):
    module = Counting(n_features, 1)
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters())


def clipped(n_features):
    module = nn.Linear(n_features, 1)
    module.weight.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters())


def factored(n_features):
    module = nn.Linear(n_features, 1)
    return module, nn.MSELoss(), torch.optim.Adafactor(module.parameters())


SHARED = nn.Linear(3, 1)


def reusing():
    return SHARED, nn.MSELoss(), torch.optim.Adam(SHARED.parameters())


def alone(n_features):
    return nn.Linear(n_features, 1)


def wrong_optimizer(n_features):
    return nn.Linear(n_features, 1), nn.MSELoss(), torch.optim.Adam(SHARED.parameters())


def too_narrow():
    return tiny(2, 1)


def softmax_twice(n_features, n_outputs):
    module, loss, optimizer = classifier(n_features, n_outputs)
    return module.append(nn.Softmax(1)), loss, optimizer


class Ending(nn.Module):
    def __init__(self, n_features, n_outputs, how):
        super().__init__()
        self.linear, self.how = nn.Linear(n_features, n_outputs), how

    def forward(self, x):
        z = self.linear(x)
        return z.softmax(1) + 0 if self.how == "always" or (self.how == "once trained" and not self.training) else z


def ending(n_features, n_outputs, how="never"):
    module = Ending(n_features, n_outputs, how)
    loss = (lambda output, y: nn.functional.nll_loss(output.log(), y)) if how == "always" else nn.CrossEntropyLoss()
    return module, loss, torch.optim.SGD(module.parameters(), 0.3)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 1)

    def forward(self, x):
        return self.table(x[:, 0].long()) + 0 * x[:, 1:]


def lookup():
    module = Lookup()
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters(), 0.3)


def with_loss(n_features, n_outputs, loss):
    module = nn.Linear(n_features, 1 if loss == "pos_weight" else n_outputs)
    losses = {
        "poisson": nn.PoissonNLLLoss(),
        "pos_weight": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0)),
        "fifth": nn.CrossEntropyLoss(torch.tensor([1, 1, 1, 1, 50.0])),
    }
    return module, losses[loss], torch.optim.Adam(module.parameters())


def clamped_classifier(n_features, n_outputs):
    """The native engine has no Hardtanh."""
    module, *rest = classifier(n_features, n_outputs)
    return module.append(nn.Hardtanh(-20, 20)), *rest


def quantile_module(n_features, quantiles):
    def pinball(output, target):
        errors = [target - output[:, place] for place in range(len(quantiles))]  # for a flat target
        return sum(torch.maximum(q * each, (q - 1) * each).mean() for q, each in zip(quantiles, errors, strict=True))

    module = nn.Linear(n_features, len(quantiles))
    return module, pinball, torch.optim.Adam(module.parameters(), 0.01)
