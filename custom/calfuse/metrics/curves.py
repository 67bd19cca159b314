"""Metrics that need the rows themselves: curves, rankings and other binnings. Inputs are already checked."""

import torch
from torch import Tensor

from calfuse.metrics.tally import bin_index


def top_choice(probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's confidence, and 1.0 where its prediction is right."""
    confidence, predicted = probabilities.double().max(1)
    return confidence, (predicted == labels).double()


def confusion_matrix(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Counts with labels in rows and predictions in columns."""
    classes = probabilities.shape[1]
    return torch.bincount(labels * classes + probabilities.argmax(1), minlength=classes**2).view(classes, classes)


def reliability(probabilities: Tensor, labels: Tensor, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's size, mean confidence and accuracy. An empty bin's means are NaN."""
    confidence, correct = top_choice(probabilities, labels)
    index = bin_index(confidence, bins)
    size = torch.bincount(index, minlength=bins)
    return size, torch.bincount(index, confidence, bins) / size, torch.bincount(index, correct, bins) / size


def _binned_gap(index: Tensor, confidence: Tensor, outcome: Tensor) -> float:
    return float(torch.bincount(index, confidence - outcome).abs().sum() / len(index))


def equal_mass_ece(probabilities: Tensor, labels: Tensor, bins: int = 15) -> float:
    """ECE over bins of equal size. Tied confidences share a bin, so the rows' order does not matter."""
    confidence, correct = top_choice(probabilities, labels)
    below = torch.searchsorted(confidence.sort().values, confidence)
    return _binned_gap(below * bins // len(below), confidence, correct)


def classwise_ece(probabilities: Tensor, labels: Tensor, bins: int = 15) -> float:
    """The mean over classes of the ECE of that class's probability against its occurrence."""
    columns = probabilities.double().T
    gaps = [_binned_gap(bin_index(p, bins), p, (labels == c).double()) for c, p in enumerate(columns)]
    return sum(gaps) / len(gaps)


def risk_coverage(probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each distinct confidence, highest first: itself, the share of rows at or above it, and their error rate."""
    confidence, correct = top_choice(probabilities, labels)
    negated, level, rows = (-confidence).unique(return_inverse=True, return_counts=True)
    kept = rows.cumsum(0).double()
    return -negated, kept / len(labels), torch.bincount(level, 1 - correct).cumsum(0) / kept


def area_under_risk_coverage(probabilities: Tensor, labels: Tensor) -> float:
    _, coverage, risk = risk_coverage(probabilities, labels)
    return float((risk * coverage.diff(prepend=coverage.new_zeros(1))).sum())


def ece_noise_floor(probabilities: Tensor, bins: int = 15, draws: int = 1000) -> Tensor:
    """The ECE of `draws` simulated test sets on which these very confidences are perfectly calibrated."""
    confidence = probabilities.double().amax(1)
    index = bin_index(confidence, bins)
    generator = torch.Generator().manual_seed(0)
    outcomes = (torch.bernoulli(confidence.clamp(max=1), generator=generator) for _ in range(draws))
    return torch.tensor([_binned_gap(index, confidence, outcome) for outcome in outcomes], dtype=torch.float64)
