import numpy as np
import pytest
import torch

from calfuse.metrics import intervals
from calfuse.metrics.intervals import headline_intervals, paired_difference
from calfuse.metrics.tally import HEADLINE, Tally, tally


def clustered(random, patients, sharpness=5.0):
    """An overconfident model, about 91% right, whose errors come mostly from a few hard patients."""
    groups = np.repeat(np.arange(patients), random.integers(1, 20, patients))
    labels = random.integers(4, size=patients)[groups]
    noise = 0.8 * random.normal(size=(patients, 4))[groups] + 0.6 * random.normal(size=(len(groups), 4))
    logits = sharpness * (noise + 2.5 * np.eye(4)[labels])
    return torch.tensor(logits).softmax(1), torch.tensor(labels), torch.tensor(groups)


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 300)


@pytest.mark.integration
def test_intervals_cover_the_truth_only_if_patients_are_resampled():
    random = np.random.default_rng(0)
    truth = tally(*clustered(random, 50_000)[:2])
    samples = [clustered(random, 100) for _ in range(400)]

    def coverage(found, name):
        return np.mean([one[name][0] <= getattr(truth, name) <= one[name][1] for one in found])

    by_patient = [headline_intervals(*sample) for sample in samples]
    covered = {name: coverage(by_patient, name) for name in HEADLINE}
    print(covered)
    assert all(0.92 <= share <= 0.985 for share in covered.values()), covered
    by_slice = [headline_intervals(p, y, torch.arange(len(y))) for p, y, _ in samples[:100]]
    assert coverage(by_slice, "accuracy") < 0.85


def test_paired_differences_cover_the_truth():
    def losses(random, patients):
        p, y, groups = clustered(random, patients)
        return Tally.of_rows(p, y).brier, Tally.of_rows((p.log() / 2).softmax(1), y).brier, groups

    random = np.random.default_rng(1)
    first, second, _ = losses(random, 30_000)
    found = [paired_difference(*losses(random, 100)) for _ in range(400)]
    assert 0.92 <= np.mean([low <= (first - second).mean() <= high for low, high in found]) <= 0.98


def test_an_error_free_sample_counts_each_patient_as_one_trial():
    p, y = torch.tensor([[0.999, 0.001]]).expand(400, 2), torch.zeros(400, dtype=torch.long)
    found = headline_intervals(p, y, torch.arange(400) // 10)
    assert found["accuracy"] == pytest.approx((0.025 ** (1 / 40), 1))
    assert all(high > low for low, high in found.values())


def test_a_handful_of_patients_gets_no_interval():
    assert headline_intervals(*clustered(np.random.default_rng(0), 4)) == {}


@pytest.mark.integration
@pytest.mark.parametrize("rare", [1, 2, 4])
def test_macro_averages_are_covered_when_a_class_has_few_patients(rare):
    def sample(random, times=1):
        kinds = np.repeat(range(4), np.array([20, 20, 20, rare]) * times)
        groups = np.repeat(np.arange(len(kinds)), random.integers(1, 12, len(kinds)))
        noise = 0.8 * random.normal(size=(len(kinds), 4))[groups] + 0.6 * random.normal(size=(len(groups), 4))
        logits = noise + np.diag([2.5, 2.5, 2.5, 1.5])[kinds[groups]]
        return torch.tensor(logits).softmax(1), torch.tensor(kinds[groups]), torch.tensor(groups)

    random = np.random.default_rng(rare)
    truth, found = tally(*sample(random, 500)[:2]), [headline_intervals(*sample(random)) for _ in range(100)]
    covered = {
        name: np.mean([one[name][0] <= getattr(truth, name) <= one[name][1] for one in found])
        for name in ("precision", "recall", "f1")
    }
    print(rare, covered)
    assert min(covered.values()) >= 0.93
    assert np.mean([one["recall"][1] - one["recall"][0] for one in found]) < 0.35
