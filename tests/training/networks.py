"""Small PyTorch models with the faults that `watch` is to find."""

import torch
from torch import nn
from torch.nn import functional as F


class Signs(nn.Module):
    """A classifier whose head was sized for 32 by 32 images."""

    def __init__(self, features=2400):
        super().__init__()
        self.features = features
        self.conv1, self.bn1 = nn.Conv2d(3, 12, 5, padding=1), nn.BatchNorm2d(12)
        self.conv2, self.bn2 = nn.Conv2d(12, 12, 5, padding=1), nn.BatchNorm2d(12)
        self.conv4, self.bn4 = nn.Conv2d(12, 24, 5, padding=1), nn.BatchNorm2d(24)
        self.conv5, self.bn5 = nn.Conv2d(24, 24, 5, padding=1), nn.BatchNorm2d(24)
        self.fc1 = nn.Linear(features, 10)

    def forward(self, images):
        maps = F.relu(self.bn1(self.conv1(images)))
        maps = F.max_pool2d(F.relu(self.bn2(self.conv2(maps))), 2)
        maps = F.relu(self.bn4(self.conv4(maps)))
        maps = F.relu(self.bn5(self.conv5(maps)))
        rows = maps.view(-1, self.features)
        return self.fc1(rows)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Around(nn.Module):
    """`body.middle` applies `function`, between two linear layers."""

    def __init__(self, function=torch.tanh):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.body = nn.ModuleDict({"middle": Apply(function)})
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.body["middle"](self.first(x)))


def log_of_negative(x):
    return torch.log(-1 - x.abs())


def root_of_zero(x):
    """Finite, with a gradient that is not."""
    return torch.sqrt(x - x.detach())


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)
