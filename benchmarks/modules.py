"""The PyTorch module that is measured, and the loop in which its user would train it."""

import torch
from torch import nn


def small_module(n_features):
    """Workload F."""
    module = nn.Sequential(nn.Linear(n_features, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    return module, nn.MSELoss(), torch.optim.Adam(module.parameters())


def fit_and_predict(x_train, y_train, x_test, epochs, seed):
    """Batches are cut from tensors, which is quicker than a DataLoader."""
    torch.manual_seed(seed)
    x, y = torch.tensor(x_train).float(), torch.tensor(y_train).float()[:, None]
    module, loss, optimizer = small_module(x.shape[1])
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            loss(module(x[batch]), y[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        return module(torch.tensor(x_test).float()).numpy().ravel()
