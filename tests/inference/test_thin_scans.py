"""The shipped network and rule on a scan of 2 mm voxels, which takes the sparse read and the three planes."""

import numpy as np
import pytest

from calfuse import Classifier
from calfuse.inference.planes import Plane
from heads import LEFT_FRONTAL, whole_head


def test_a_thin_scan_is_read_sparsely_and_in_three_planes(monkeypatch):
    planes, read = {}, Plane.read
    monkeypatch.setattr(Plane, "read", lambda self, wanted: read(planes.setdefault(self.grid.plane, self), wanted))
    image, truth = whole_head([(LEFT_FRONTAL, 14)])
    finding = Classifier.load().judge(image)

    assert list(planes) == ["axial", "coronal", "sagittal"]
    assert all(3 < len(plane.positions) < 0.6 * plane.grid.depth for plane in planes.values())
    assert not finding.slices["estimated"][truth.any((0, 1))].any() and finding.slices["estimated"].any()
    (lesion,) = finding.lesions
    assert (lesion.side, lesion.region) == ("left", "frontal")
    assert 2 * np.sum(finding.mask * truth) / (finding.mask.sum() + truth.sum()) > 0.8
    assert finding.measured == "core" and finding.whole_ml > finding.volume_ml
    # As the shipped model gave them when its results were measured.
    assert (finding.volume_ml, finding.confidence) == pytest.approx((12.69, 0.620), rel=5e-3)
