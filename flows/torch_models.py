"""Example PyTorch models. Each function returns (module, loss, optimizer)."""

import torch
from torch import nn


def regressor(n_features, n_outputs, width=64, dropout=0.1):
    module = nn.Sequential(
        nn.Linear(n_features, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, width // 4),
        nn.ReLU(),
        nn.Linear(width // 4, n_outputs),  # a chain such as regressor+ridge receives this layer's input
    )
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters())


def classifier(n_features, n_outputs):
    """It puts out logits, and its target is the classes' codes."""
    module = nn.Sequential(nn.Linear(n_features, 32), nn.ReLU(), nn.Linear(32, n_outputs))
    return module, nn.CrossEntropyLoss(), torch.optim.Adam(module.parameters(), lr=0.01)
