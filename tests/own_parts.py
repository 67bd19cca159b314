"""A user's own network, outside the allow-list."""

from torch import nn


class Small(nn.Module):
    """Its batch norm is registered after a convolution that does not feed it."""

    def __init__(self, classes, width):
        super().__init__()
        self.second, self.norm = nn.Conv2d(width, width, 3, 2), nn.BatchNorm2d(width)
        self.first, self.out = nn.Conv2d(3, width, 3, 2), nn.Linear(width, classes)

    def forward(self, image):
        return self.out(self.second(self.norm(self.first(image)).relu()).relu().mean((2, 3)))
