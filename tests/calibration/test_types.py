import numpy as np
import pytest

from calfuse.calibration.scans import fit_type_deferral, fit_types
from calfuse.calibration.temperature import soften_types


def test_lesions_with_no_name_lower_the_confidence_to_the_share_that_is_right():
    random = np.random.default_rng(0)
    shares = random.dirichlet([0.2] * 3, 2000)
    right = (random.random(2000) < shares.max(1)) & (random.random(2000) > 0.25)
    trusted = soften_types(shares, *fit_types(shares, right))
    assert trusted.max(1).mean() == pytest.approx(right.mean(), abs=0.02) and trusted.max() < 0.85
    assert (trusted.argmax(1) == shares.argmax(1)).all() and np.allclose(trusted.sum(1), 1)


def test_the_threshold_leaves_no_more_wrong_types_unflagged_than_asked():
    confidence, right = np.linspace(0.1, 1, 10), np.array([0, 0, 1, 0, 1, 1, 0, 1, 1, 1], bool)
    assert [fit_type_deferral(confidence, right, most) for most in (0, 0.1, 0.4)] == pytest.approx([0.8, 0.5, 0.1])
