"""The mean of several seeds' probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calfuse.metrics.tally import log_probabilities


def ensemble(members: Sequence[Tensor], temperatures: Sequence[float]) -> Tensor:
    """Scale each member's probabilities by its own temperature, then average them."""
    scaled = [(log_probabilities(p) / t).softmax(1) for p, t in zip(members, temperatures, strict=True)]
    return torch.stack(scaled).mean(0)
