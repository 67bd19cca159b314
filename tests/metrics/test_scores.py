import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from calfuse import CalfuseError
from calfuse.metrics import brier_score, curves, expected_calibration_error, negative_log_likelihood
from calfuse.metrics.tally import tally

RANDOM = np.random.default_rng(0)
P = torch.tensor(RANDOM.dirichlet([0.3] * 4, 2000))
Y = torch.tensor(np.where(RANDOM.random(2000) < 0.7, P.argmax(1), RANDOM.integers(4, size=2000)))


def test_scores_match_scikit_learn():
    total = tally(P, Y)
    assert brier_score(P, Y) == pytest.approx(reference.brier_score_loss(Y, P), abs=1e-12)
    assert negative_log_likelihood(P, Y) == pytest.approx(reference.log_loss(Y, P), abs=1e-12)
    macro = reference.precision_recall_fscore_support(Y, P.argmax(1), average="macro")[:3]
    assert [total.precision, total.recall, total.f1] == pytest.approx(macro)
    assert total.accuracy == pytest.approx(reference.accuracy_score(Y, P.argmax(1)))
    assert curves.confusion_matrix(P, Y).tolist() == reference.confusion_matrix(Y, P.argmax(1)).tolist()


def gap(outcome, confidence, strategy):
    observed, predicted = calibration_curve(outcome, confidence, n_bins=15, strategy=strategy)
    sizes = np.histogram(confidence, 15, (0, 1))[0] if strategy == "uniform" else np.ones(15)
    return np.average(np.abs(observed - predicted), weights=sizes[sizes > 0])


def test_calibration_errors_match_scikit_learns_curve():
    right, confidence = P.argmax(1) == Y, P.amax(1)
    assert expected_calibration_error(P, Y) == pytest.approx(gap(right, confidence, "uniform"))
    assert curves.equal_mass_ece(P, Y) == pytest.approx(gap(right, confidence, "quantile"), abs=5e-4)
    assert curves.classwise_ece(P, Y) == pytest.approx(np.mean([gap(c == Y, P[:, c], "uniform") for c in range(4)]))


def test_a_confidence_of_one_shares_the_last_bin():
    # Together: confidence 0.975 against accuracy 0.5. Apart they would give 0.525.
    assert expected_calibration_error([[1.0, 0.0], [0.95, 0.05]], [1, 0]) == pytest.approx(0.475)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_confidence_on_an_edge_falls_below_it_in_any_precision(dtype):
    p = torch.tensor([[0.6, 0.4], [0.55, 0.45]], dtype=dtype)
    assert expected_calibration_error(p, [0, 1]) == pytest.approx(0.075, abs=1e-6)


def test_nll_keeps_tiny_probabilities_and_survives_zero():
    assert negative_log_likelihood(torch.tensor([[0.0, 200.0]]).double().softmax(1), [0]) == pytest.approx(200)
    assert negative_log_likelihood([[0.0, 1.0]], [0]) == pytest.approx(36.04, abs=0.01)


def test_an_absent_class_does_not_lower_the_macro_scores():
    assert tally([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]], [0, 2]).f1 == 1


@pytest.mark.parametrize("score", [expected_calibration_error, brier_score, negative_log_likelihood])
@pytest.mark.parametrize(
    "probabilities, labels, message",
    [
        ([[np.nan, 0.5]], [0], "NaN"),
        ([[2.0, -1.0]], [0], "softmax"),
        ([[0.3, 0.3]], [0], "softmax"),
        ([[0.5, 0.5]], [2], "out of range"),
        ([[0.5, 0.5]], [-1], "out of range"),
        ([[0.5, 0.5]], [0.5], "out of range"),
        ([[0.5, 0.5]], [[0, 1]], r"got \(1, 2\) and \(1, 2\)"),
        (np.empty((0, 2)), [], "no predictions"),
    ],
)
def test_bad_input_is_an_error(score, probabilities, labels, message):
    with pytest.raises(CalfuseError, match=message):
        score(probabilities, labels)


def test_risk_and_coverage_keep_ties_together():
    p, y = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.8, 0.2], [0.6, 0.4]]), torch.tensor([0, 0, 1, 1])
    _, coverage, risk = curves.risk_coverage(p, y)
    assert coverage.tolist() == [0.25, 0.75, 1] and risk.tolist() == pytest.approx([0, 1 / 3, 1 / 2])
    assert curves.area_under_risk_coverage(p, y) == pytest.approx(0.5 / 3 + 0.25 / 2)


def test_the_noise_floor_is_the_binomials_mean_deviation():
    floor = curves.ece_noise_floor(torch.tensor([[0.9, 0.1]]).expand(900, 2), draws=10_000).mean()
    assert floor == pytest.approx((2 / np.pi * 0.9 * 0.1 / 900) ** 0.5, rel=0.03)
