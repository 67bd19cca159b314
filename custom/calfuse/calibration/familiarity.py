"""Whether an image is like the training data: the distance of its features, and the sequence that they suggest."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

COMPONENTS = 32
FOLDS = 5
ORDINARY_SHARE = 0.97


class FeatureDistance(nn.Module):
    """Mahalanobis distance under probabilistic PCA of standardised features: about 1 for an ordinary slice.

    It stores a mean and a few directions, never any one patient's features.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor
    shrinkage: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_features))
        self.register_buffer("scale", torch.ones(num_features))
        self.register_buffer("directions", torch.zeros(COMPONENTS, num_features))
        self.register_buffer("shrinkage", torch.zeros(COMPONENTS))

    def forward(self, features: Tensor) -> Tensor:
        z = (features - self.mean) / self.scale
        whitened = z - (z @ self.directions.T * self.shrinkage) @ self.directions
        return whitened.square().mean(1).sqrt()

    @classmethod
    def fit(cls, features: Tensor) -> "FeatureDistance":
        distance = cls(features.shape[1])
        deviation = features.std(0, correction=0)
        # The floor keeps a feature that barely varied from dominating.
        deviation = deviation + 0.1 * deviation.mean() + 1e-6
        z = (features - features.mean(0)) / deviation
        _, singular, directions = torch.linalg.svd(z / len(z) ** 0.5, full_matrices=False)
        kept = min(COMPONENTS, len(z) // 4, z.shape[1] // 2)
        rest = (singular[kept:].square().sum() / (z.shape[1] - kept)).sqrt().clamp(min=1e-3)
        distance.mean, distance.scale = features.mean(0), deviation * rest
        distance.directions[:kept] = directions[:kept]
        distance.shrinkage[:kept] = 1 - rest / singular[:kept].clamp(min=rest)
        return distance


def fit_unfamiliar_threshold(features: Tensor, groups: Tensor) -> float | None:
    """The distance that 97% of slices stay under when their own group is left out of the fit.

    None if there are too few slices or groups to tell.
    """
    fold = groups.unique(return_inverse=True)[1] % FOLDS
    if len(features) < 2 * FOLDS or len(fold.unique()) < 2:
        return None
    held_out = [FeatureDistance.fit(features[fold != k])(features[fold == k]) for k in fold.unique()]
    return float(torch.cat(held_out).quantile(ORDINARY_SHARE, interpolation="higher"))


def fit_recogniser(features: Tensor, sequences: Sequence[str], others: Sequence[str]) -> nn.Linear:
    """Logistic regression. Output 0 is the model's own sequence, and the rest are `others`."""
    from sklearn.linear_model import LogisticRegression  # It takes half a second.

    mean, deviation = features.mean(0), features.std(0) + 1e-6
    labels = [others.index(sequence) + 1 if sequence in others else 0 for sequence in sequences]
    fitted = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000)
    fitted.fit((features - mean) / deviation, labels)
    rows = torch.tensor(np.column_stack([fitted.coef_, fitted.intercept_]), dtype=torch.float32)
    rows = rows if len(others) > 1 else torch.cat([0 * rows, rows])
    layer, weight = nn.Linear(features.shape[1], len(rows)), rows[:, :-1] / deviation
    layer.load_state_dict({"weight": weight, "bias": rows[:, -1] - weight @ mean})
    return layer.requires_grad_(False)
