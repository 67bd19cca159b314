import numpy as np
import pytest
import torch
from scipy import optimize, special
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from calfuse.metrics.binary import binary


def sample(random, patients):
    groups = np.repeat(np.arange(patients), 5)
    truth = (random.random(patients) < 0.4)[groups]
    return (
        special.expit(3 * truth - 1 + random.normal(size=patients)[groups] + random.normal(size=len(groups))),
        truth,
        groups,
    )


def scored(p, truth, groups):
    return binary(*map(torch.tensor, (p, p > 0.5, truth, groups))).scores


def test_each_figure_agrees_with_scikit_learn():
    p, y, groups = sample(np.random.default_rng(0), 80)
    p = p.round(2).clip(0.01, 0.99)  # With ties.
    called, logit = p > 0.5, special.logit(p)
    expected = {
        "sensitivity": reference.recall_score(y, called),
        "specificity": reference.recall_score(~y, ~called),
        "ppv": reference.precision_score(y, called),
        "npv": reference.precision_score(~y, ~called),
        "balanced_accuracy": reference.balanced_accuracy_score(y, called),
        "auroc": reference.roc_auc_score(y, p),
        "average_precision": reference.average_precision_score(y, p),
        "calibration_slope": LogisticRegression(C=1e12, tol=1e-10).fit(logit[:, None], y).coef_.item(),
        "calibration_intercept": optimize.brentq(lambda shift: (special.expit(logit + shift) - y).sum(), -9, 9),
        "net_benefit_at_10_percent": ((p >= 0.1) * np.where(y, 1, -1 / 9)).mean(),
        "net_benefit_at_50_percent": ((p >= 0.5) * np.where(y, 1, -1)).mean(),
    }
    assert {name: value for name, (value, _) in scored(p, y, groups).items()} == pytest.approx(expected, abs=1e-5)


def test_the_intervals_cover_the_truth():
    random = np.random.default_rng(1)
    p, y, groups = sample(random, 20_000)
    truth, found = scored(p, y, groups % 4), [scored(*sample(random, 60)) for _ in range(60)]
    covered = {
        name: np.mean([one[name][1][0] <= value <= one[name][1][1] for one in found])
        for name, (value, _) in truth.items()
    }
    assert min(covered.values()) >= 0.85 and 0.92 < np.mean(list(covered.values())) < 0.99, covered


def test_a_perfect_separation_has_no_slope():
    y = np.arange(40) % 2 == 0
    assert scored(np.where(y, 0.9, 0.2), y, np.arange(40))["calibration_slope"] == (None, None)
