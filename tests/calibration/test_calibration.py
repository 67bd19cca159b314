import pytest
import torch

from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.fitting import fit_deferral
from calfuse.calibration.temperature import ensemble, fit_temperature


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.5])
def test_a_known_temperature_is_recovered(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


def test_the_temperature_is_bounded():
    assert fit_temperature(torch.eye(3), torch.arange(3)) == 0.25
    assert fit_temperature(-torch.eye(3), torch.arange(3)) == 10


@pytest.mark.parametrize("target, threshold", [(0, 0.8), (0.25, 0.6), (0.5, 0.55)])
def test_deferral_keeps_as_much_as_the_target_allows(target, threshold):
    confidence = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.55])
    probabilities = torch.stack([confidence, 1 - confidence], 1)
    assert fit_deferral(probabilities, torch.tensor([0, 0, 1, 0, 1]), target) == pytest.approx(threshold)


def test_an_unreachable_target_defers_everything():
    assert fit_deferral(torch.tensor([[1.0, 0.0]]), torch.tensor([1]), 0.01) > 1


def test_members_are_calibrated_before_they_are_averaged():
    members = [torch.tensor([[0.9, 0.1]]), torch.tensor([[0.25, 0.75]])]
    assert ensemble(members, [2, 1])[0].tolist() == pytest.approx([0.5, 0.5])


def test_few_new_patients_are_unfamiliar_and_all_outsiders_are():
    torch.manual_seed(0)
    mixing = torch.randn(20, 300)

    def patients(count):
        groups = torch.arange(count).repeat_interleave(5)
        return (torch.randn(count, 20)[groups] + torch.randn(5 * count, 20)) @ mixing + torch.randn(count, 300)[
            groups
        ], groups

    features, groups = patients(60)
    distance, threshold = FeatureDistance.fit(features), fit_unfamiliar_threshold(features, groups)
    assert (distance(patients(400)[0]) > threshold).float().mean() <= 0.05
    # These have ordinary spread in each feature, and only the wrong correlations.
    assert (distance(torch.randn(100, 300) * features.std(0)) > threshold).all()


def test_no_threshold_is_fitted_to_one_patient():
    assert fit_unfamiliar_threshold(torch.randn(30, 8), torch.zeros(30)) is None


@pytest.mark.parametrize("width", [1, 4, 32])
def test_a_network_with_few_features_gets_a_distance_too(width):
    features = torch.randn(400, width, generator=torch.Generator().manual_seed(0))
    distance = FeatureDistance.fit(features)
    assert 0.5 < distance(features).mean() < 1.5 and distance(features + 20).min() > 5
