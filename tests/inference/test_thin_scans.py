"""The shipped network and rule on a scan of 2 mm voxels, which takes the sparse read and the three planes."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from calfuse import Classifier
from calfuse.studies.verdicts.planes import Plane, View, _best_view
from generated import AFFINE, lesion_stack
from heads import LEFT_FRONTAL, as_scan, whole_head


def test_a_thin_scan_is_read_sparsely_and_in_three_planes(monkeypatch):
    planes, read = {}, Plane.read

    def noted(self, wanted):
        planes.setdefault(self.grid.plane, self)
        read(self, wanted)

    monkeypatch.setattr(Plane, "read", noted)
    image, truth = whole_head([(LEFT_FRONTAL, 14)])
    finding = Classifier.load().judge(image)

    assert 3 < len(planes["axial"].positions) < 0.6 * planes["axial"].grid.depth
    for name in ("coronal", "sagittal"):
        crosses_the_lesion = planes[name].grid.stack(truth).any((1, 2))[planes[name].positions]
        assert crosses_the_lesion.sum() >= 2
        assert len(planes[name].positions) <= 2 * sum(bool(one.other_planes) for one in finding.inference.regions)
    assert (~finding.slices["estimated"]).sum() == len(planes["axial"].positions)
    assert len(set(finding.inference.regions[0].views)) == 3 and min(finding.inference.regions[0].views) > 0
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


@pytest.mark.parametrize("thin", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_shift_by_whole_voxels_only_shifts_the_masks(outliner, thin):
    image = whole_head([(LEFT_FRONTAL, 14)])[0] if thin else nibabel.Nifti1Image(lesion_stack()[0].T, AFFINE)
    values, shift, model = np.pad(image.get_fdata(), 4), (3, -1, 1), Classifier.load(None if thin else outliner)
    values += np.random.default_rng(0).uniform(0, 2, values.shape)
    first, second = (
        model.judge(nibabel.Nifti1Image(np.roll(values, by, (0, 1, 2)), image.affine)) for by in (0, shift)
    )
    assert first.mask.any() and first.probabilities == pytest.approx(second.probabilities)
    assert np.array_equal(np.roll(first.mask, shift, (0, 1, 2)), second.mask)
    assert np.array_equal(np.roll(first.whole, shift, (0, 1, 2)), second.whole)


@pytest.mark.parametrize("view", [View(mirrored=True), View(offset=8)])
def test_a_views_maps_come_back_to_where_the_slice_has_them(view):
    square = np.random.default_rng(0).random((32, 32))
    halving = SimpleNamespace(outputs=lambda squares: {"map": np.reshape(squares, (1, 1, 16, 2, 16, 2)).mean((3, 5))})
    np.testing.assert_allclose(view.outputs([square], halving)["map"], halving.outputs([square])["map"])
