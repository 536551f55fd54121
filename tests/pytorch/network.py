"""A network for the tests of training."""

import torch
from torch import nn
from torch.nn import functional

CLOSE = {"rtol": 2e-3, "atol": 2e-4}


class Network(nn.Module):
    """It has one of each op that is kept whole."""

    def __init__(self, dropout=0.0):
        super().__init__()
        pools = nn.MaxPool2d(2), nn.AvgPool2d(2)
        self.images = nn.Sequential(
            nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), *pools, nn.GroupNorm(2, 8)
        )
        self.words, self.norm, self.head = nn.Embedding(4, 8), nn.RMSNorm(8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
        self.register_buffer("batch", torch.randn(6, 2, 10, 10))
        self.register_buffer("labels", torch.tensor([0, 1, 2, -100, 1, 0]))

    def forward(self):
        x = self.images(self.batch).flatten(2).mT + self.words(torch.arange(4, device=self.batch.device))
        return functional.cross_entropy(self.head(self.norm(self.block(x))).mean(1), self.labels)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)
