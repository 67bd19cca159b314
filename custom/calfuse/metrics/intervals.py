"""95% intervals from resampling whole groups, because slices of one patient are not independent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from calfuse.metrics.tally import Tally

Interval = tuple[float, float]

DRAWS = 2000
MIN_GROUPS = 5
_TAILS = torch.tensor([0.025, 0.975], dtype=torch.float64)


def headline_intervals(probabilities: Tensor, labels: Tensor, groups: Tensor, runs: int = 1) -> dict[str, Interval]:
    """An interval for each headline metric, or none at all with under `MIN_GROUPS` groups.

    Plain percentiles cover too rarely when errors are few, so each kind of metric reads the resamples its own way.
    The rows may be several `runs` on one test set, which count as that one set.
    """
    by_group = _by_group(probabilities, labels, groups)
    count = len(by_group.sums)
    if count < MIN_GROUPS:
        return {}
    total, resampled = by_group.total(), Tally(resampled_sums(by_group.sums), by_group.classes)
    sizes = by_group.n / runs
    intervals = {
        name: _proportion(float(getattr(total, name)), getattr(resampled, name), sizes)
        for name in ("accuracy", "precision", "recall", "f1")
    }
    for name, (low, high) in _macro_intervals(by_group, runs).items():
        intervals[name] = min(low, intervals[name][0]), max(high, intervals[name][1])
    ece_low, ece_high = _calibration_error(total.gaps, resampled.gaps, count)
    # Resamples cannot show errors that the sample lacks, but accuracy's interval allows for them.
    ece_high = max(ece_high, float(probabilities.amax(1).mean()) - intervals["accuracy"][0])
    brier = _mean_loss(by_group.brier, by_group.n, most=2.0)
    return intervals | {
        "ece": (ece_low, ece_high),
        "brier": brier,
        "brier_per_class": (brier[0] / total.classes, brier[1] / total.classes),
        "nll": _mean_loss(by_group.nll, by_group.n, most=torch.inf),
    }


def paired_difference(first: Tensor, second: Tensor, groups: Tensor) -> Interval | None:
    """For the mean of `first - second`, two models' scores on the same rows."""
    index = groups.unique(return_inverse=True)[1]
    sums = torch.stack([torch.bincount(index, first - second), torch.bincount(index).double()], 1)
    if len(sums) < MIN_GROUPS:
        return None
    resampled = resampled_sums(sums)
    spread = 1.96 * _few_groups(len(sums)) * float((resampled[:, 0] / resampled[:, 1]).std())
    difference = float((first - second).mean())
    return difference - spread, difference + spread


def ratio_interval(hits: Tensor, trials: Tensor, fewest: int = MIN_GROUPS) -> Interval | None:
    """For a proportion, from each group's counts. None if under `fewest` groups have a trial."""
    hits, trials = hits[trials > 0], trials[trials > 0]
    if len(trials) < fewest:
        return None
    if len(trials) == 1:  # One patient is one trial, whatever its slices show.
        return 0.025 * float(hits / trials), 1 - 0.025 * float(1 - hits / trials)
    resampled = resampled_sums(torch.stack([hits, trials], 1), 500)
    return _proportion(float(hits.sum() / trials.sum()), resampled[:, 0] / resampled[:, 1], trials)


def mean_interval(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """For the mean of independent estimates, from their own intervals (Zou and Donner's MOVER)."""
    below, above = (torch.tensor(intervals).T - torch.tensor(values)).norm(dim=1).tolist()
    return max(0, (sum(values) - below) / len(values)), min(1, (sum(values) + above) / len(values))


def _macro_intervals(by_group: Tally, runs: int) -> dict[str, Interval]:
    """A rare class weighs as much as any in a macro average, and resamples that lack it hide how little it says."""
    present = by_group.support.sum(0) > 0
    hits, truths, guesses = (part[:, present].T / runs for part in (by_group.hits, by_group.support, by_group.guesses))
    # F1 is 2 J / (1 + J), where J is the share of hits among the slices that are of the class or called so.
    trials = {"precision": guesses, "recall": truths, "f1": truths + guesses - hits}
    found = {}
    for name, among in trials.items():
        ends = torch.tensor([ratio_interval(*one, fewest=1) or (0.0, 1.0) for one in zip(hits, among, strict=True)])
        values = getattr(by_group.total(), f"class_{name}")[present].tolist()
        found[name] = mean_interval(values, (2 * ends / (1 + ends) if name == "f1" else ends).tolist())
    return found


def _by_group(probabilities: Tensor, labels: Tensor, groups: Tensor) -> Tally:
    rows = Tally.of_rows(probabilities, labels)
    names, index = groups.unique(return_inverse=True)
    return Tally(rows.sums.new_zeros(len(names), rows.sums.shape[1]).index_add(0, index, rows.sums), rows.classes)


def resampled_sums(sums: Tensor, draws: int | None = None) -> Tensor:
    """(groups, K) to (DRAWS, K): the totals of groups drawn with replacement. The seed is fixed."""
    generator = torch.Generator().manual_seed(0)
    totals = []
    for _ in range((draws or DRAWS) // 100):
        drawn = torch.randint(len(sums), (100, len(sums)), generator=generator)
        weights = sums.new_zeros(drawn.shape).scatter_add(1, drawn, sums.new_ones(drawn.shape))
        totals.append(weights @ sums)
    return torch.cat(totals)


def _few_groups(count: int) -> float:
    """How much wider an interval must be for a spread that was itself estimated from `count` groups."""
    return float(scipy.stats.t.ppf(0.975, count - 1) / 1.96 * (count / (count - 1)) ** 0.5)


def _proportion(value: float, resampled: Tensor, sizes: Tensor) -> Interval:
    """Clopper-Pearson at the sample size that the resamples' variance implies, after Korn and Graubard (1998).

    A few errors say little about how errors cluster, so half an imagined error counts as filling its whole group.
    With no errors at all, each group is then one trial.
    """
    rows = float(sizes.sum())
    clustered = rows**2 * float(resampled.var()) * _few_groups(len(sizes)) ** 2 + float(sizes.square().sum()) / rows / 2
    independent = rows * value * (1 - value) + 1 / 2
    trials = rows / max(1, clustered / independent)
    right, wrong = value * trials, (1 - value) * trials
    low = scipy.stats.beta.ppf(0.025, right, wrong + 1) if right else 0.0
    return float(low), float(scipy.stats.beta.ppf(0.975, right + 1, wrong) if wrong else 1.0)


def _mean_loss(means: Tensor, sizes: Tensor, most: float) -> Interval:
    """Bootstrap-t, which follows the skew that a few confident errors give a loss."""
    losses = means * sizes
    moments = torch.stack([losses, sizes, losses**2, losses * sizes, sizes**2], 1)

    def mean_and_error(sums: Tensor) -> tuple[Tensor, Tensor]:
        loss, size, loss_2, loss_size, size_2 = sums.unbind(-1)
        mean = loss / size
        return mean, (loss_2 - 2 * mean * loss_size + mean**2 * size_2).clamp(min=1e-300).sqrt() / size

    mean, error = mean_and_error(moments.sum(0))
    resampled, errors = mean_and_error(resampled_sums(moments))
    # A resample that misses the one bad group has almost no spread, and would stretch the interval without end.
    pivots = (resampled - mean) / errors.clamp(min=error / 10)
    high, low = (mean - error * pivots.quantile(_TAILS)).clamp(0, most).tolist()
    return min(low, float(mean)), max(high, float(mean))


def _calibration_error(gaps: Tensor, resampled: Tensor, groups: int) -> Interval:
    """Noise alone raises ECE, so keep each multiple of the observed gaps that, with noise, could give the ECE seen."""
    ece = float(gaps.abs().sum())
    noise = (resampled - gaps) * _few_groups(groups)
    reach = float(noise.abs().sum(1).quantile(0.975))
    truths = torch.linspace(0, min(1, ece + reach), 200, dtype=torch.float64)
    seen = (truths[:, None, None] * gaps / (ece or 1) + noise).abs().sum(2)
    lowest, highest = seen.quantile(_TAILS, dim=1)
    possible = [*truths[(lowest <= ece) & (ece <= highest)].tolist(), ece]
    return min(possible), max(possible)


def statistic_interval(values: np.ndarray, groups: np.ndarray, statistic: Callable[[Any], Any]) -> Interval | None:
    """For a mean or a median of one value for each scan. The percentiles widen as the groups get fewer."""
    members = [values[groups == group] for group in np.unique(groups)]
    if len(members) < MIN_GROUPS:
        return None
    drawn = np.random.default_rng(0).integers(len(members), size=(DRAWS, len(members)))
    resampled = [statistic(np.concatenate([members[group] for group in draw])) for draw in drawn]
    tail = scipy.stats.norm.cdf(-1.96 * _few_groups(len(members)))
    low, high = np.quantile(resampled, [tail, 1 - tail])
    return float(low), float(high)
