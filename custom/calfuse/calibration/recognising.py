"""Telling another kind of image, such as FLAIR or CT, from a network's features, where no header says."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


def fit_recogniser(features: Tensor, kinds: Sequence[str], others: Sequence[str]) -> nn.Linear:
    """Logistic regression. Output 0 is the model's own kind, and the rest are `others`."""
    from sklearn.linear_model import LogisticRegression  # It takes half a second.

    mean, deviation = features.mean(0), features.std(0) + 1e-6
    labels = [others.index(kind) + 1 if kind in others else 0 for kind in kinds]
    fitted = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000).fit(
        (features - mean) / deviation, labels
    )
    rows = torch.tensor(np.column_stack([fitted.coef_, fitted.intercept_]), dtype=torch.float32)
    rows = rows if len(others) > 1 else torch.cat([0 * rows, rows])
    layer, weight = nn.Linear(features.shape[1], len(rows)), rows[:, :-1] / deviation
    layer.load_state_dict({"weight": weight, "bias": rows[:, -1] - weight @ mean})
    return layer.requires_grad_(False)
