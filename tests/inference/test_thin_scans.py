"""The shipped network and rule on a scan of 2 mm voxels, which takes the sparse read and the three planes."""

import numpy as np
import pytest
from scipy import ndimage

from calfuse import Classifier
from calfuse.studies.verdicts.planes import Plane, _best_view
from heads import LEFT_FRONTAL, as_scan, whole_head


def test_a_thin_scan_is_read_sparsely_and_in_three_planes(monkeypatch):
    planes, read = {}, Plane.read
    monkeypatch.setattr(Plane, "read", lambda self, wanted: read(planes.setdefault(self.grid.plane, self), wanted))
    image, truth = whole_head([(LEFT_FRONTAL, 14)])
    finding = Classifier.load().judge(image)

    assert 3 < len(planes["axial"].positions) < 0.6 * planes["axial"].grid.depth
    for name in ("coronal", "sagittal"):
        crosses_the_lesion = planes[name].grid.stack(truth).any((1, 2))[planes[name].positions]
        assert crosses_the_lesion.sum() >= 2
        assert len(planes[name].positions) <= 2 * len(finding.inference.evidence.confirmations)
    assert not finding.slices["estimated"][truth.any((0, 1))].any() and finding.slices["estimated"].any()
    (lesion,) = finding.lesions
    assert (lesion.side, lesion.region) == ("left", "frontal")
    assert 2 * np.sum(finding.mask * truth) / (finding.mask.sum() + truth.sum()) > 0.8
    assert finding.measured == "core" and finding.whole_ml > finding.volume_ml
    assert finding.volume_ml == pytest.approx(4 / 3 * np.pi * 1.4**3, rel=0.2)  # The drawn ball.


@pytest.mark.parametrize("axis", range(3))
def test_a_scan_is_outlined_in_the_plane_in_which_it_is_sharp(axis):
    image = whole_head([(LEFT_FRONTAL, 14)])[0]
    blurred = ndimage.gaussian_filter1d(
        image.get_fdata() + np.random.default_rng(0).normal(0, 3, image.shape), 1.5, axis
    )
    assert _best_view(blurred, as_scan(blurred, image.affine).grid).axis == axis
