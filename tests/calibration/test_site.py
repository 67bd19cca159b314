import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from calfuse import CalfuseError
from calfuse.calibration.fitting import Sample, cross_fitted, fit_priors
from calfuse.calibration.sets import fit_set_scores, prediction_sets

CLASSES = ["a", "b", "c"]


def patients(random, count, slices=12):
    """A patient's slices share their class and most of their difficulty."""
    groups = np.repeat(np.arange(count), slices)
    labels = (np.arange(count) % 3)[groups]
    logits = (
        1.5 * np.eye(3)[labels] + random.normal(size=(count, 3))[groups] + 0.3 * random.normal(size=(len(groups), 3))
    )
    return torch.tensor(logits).softmax(1), torch.tensor(labels), torch.tensor(groups)


def test_a_known_temperature_and_prior_are_recovered():
    torch.manual_seed(0)
    logits, shifts = 4 * torch.randn(20_000, 3), torch.tensor([1.0, 0, -1])
    temperature, found = fit_priors(logits, torch.multinomial((logits / 2 + shifts).softmax(1), 1)[:, 0], 2000)
    assert [temperature, *found] == pytest.approx([2, 1, 0, -1], abs=0.06)


def test_a_patients_own_labels_never_shape_their_cross_fitted_probabilities():
    p, labels, groups = patients(np.random.default_rng(0), 6)
    ours, changed = (
        cross_fitted(Sample(p.log(), p, y, groups, CLASSES)) for y in (labels, torch.where(groups == 0, 2, labels))
    )
    assert torch.equal(ours[groups == 0], changed[groups == 0]) and not torch.allclose(
        ours[groups == 1], changed[groups == 1]
    )


def test_with_one_slice_a_patient_the_sets_are_mapies():
    class Given(ClassifierMixin, BaseEstimator):
        classes_, fitted_ = np.arange(3), True

        def fit(self, x, y):
            return self

        def predict_proba(self, x):
            return x

        def predict(self, x):
            return x.argmax(1)

    random = np.random.default_rng(0)
    (p, y, groups), new = patients(random, 19, 1), patients(random, 300, 1)[0]
    theirs = (
        SplitConformalClassifier(Given(), 0.9).conformalize(p.numpy(), y.numpy()).predict_set(new.numpy())[1][..., 0]
    )
    np.testing.assert_array_equal(
        prediction_sets(new.numpy(), fit_set_scores(p, y, groups, CLASSES), CLASSES, 0.9), theirs
    )


@pytest.mark.parametrize("count", [10, 30])
def test_sets_cover_new_patients_as_promised(count):
    random = np.random.default_rng(count)
    p, y, _ = patients(random, 600, 1)
    draws = [
        prediction_sets(p.numpy(), fit_set_scores(*patients(random, count), CLASSES), CLASSES, 0.9) for _ in range(200)
    ]
    covered = np.mean(draws, 0)[range(600), y]
    assert 0.89 < covered.mean() < 0.94
    assert count < 27 or min(covered[y == label].mean() for label in range(3)) > 0.88


def test_a_class_with_patients_enough_gets_its_own_threshold_and_too_few_are_refused():
    scores = {"": [0.1] * 18, "a": [0.1] * 9, "b": [0.95] * 9}
    p = np.array([[0.8, 0.1, 0.1]])
    assert prediction_sets(p, scores, CLASSES, 0.9).tolist() == [[True, True, False]]
    assert prediction_sets(p, scores | {"b": [0.95] * 8}, CLASSES, 0.9).tolist() == [[True, False, False]]
    with pytest.raises(CalfuseError, match="needs 19 calibration patients, and this checkpoint records 18"):
        prediction_sets(p, scores, CLASSES, 0.95)


def test_a_small_sample_stays_near_the_models_own_calibration():
    generator = torch.Generator().manual_seed(0)
    logits, start = 4 * torch.randn(5000, 4, generator=generator), (2.0, [0.5, 0, 0, -0.5])
    truth = logits / 2 + torch.tensor(start[1])
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    for rows in torch.arange(120).split(12):
        temperature, shifts = fit_priors(logits[rows], labels[rows], 12, start)
        fitted, own = (F.cross_entropy(one, labels) for one in (logits / temperature + torch.tensor(shifts), truth))
        assert fitted < own + 0.06
