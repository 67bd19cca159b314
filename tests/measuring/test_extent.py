"""The head against its header, on the template, whose brain is known."""

import nibabel
import numpy as np
import pytest

from calfuse import Classifier
from calfuse.studies.measuring.coarse_head import measure_extent
from generated import lesion_stack
from heads import as_scan, whole_head

BRAIN = whole_head(scalp=False)[0].get_fdata() > 30


def extent(values, affine):
    return measure_extent(values, as_scan(values, affine).grid)


@pytest.mark.parametrize("scalp", [True, False])
@pytest.mark.parametrize(
    "part",
    [np.s_[:], np.s_[:, :, ::3], np.s_[:, :, 50:], np.s_[:, :, :50], np.s_[:, :, 40:60], np.s_[:55], np.s_[:, 60:]],
)
def test_coverage_is_near_the_share_of_the_brain_that_is_shown(scalp, part):
    image = whole_head(scalp=scalp)[0].slicer[part]
    share = BRAIN[part].sum() * abs(np.linalg.det(image.affine)) / 8 / BRAIN.sum()
    found = extent(image.get_fdata(), image.affine)
    assert found.coverage == pytest.approx(share, abs=0.2) and found.is_partial == (share < 0.9)


@pytest.mark.parametrize("steps", [(0.5, 0.5, 0.5), (4, 4, 4), (2, 2, 0.3), (1, 1, 1)])
def test_a_size_that_no_head_has_is_named(steps):
    found = extent(whole_head()[0].get_fdata(), np.diag([*steps, 1]))
    assert "header cannot be right" in found.impossible and found.coverage is None


def test_an_infants_head_is_possible():
    assert extent(whole_head()[0].get_fdata(), np.diag([1.2, 1.2, 1.2, 1])).coverage > 0.9


def test_a_slab_is_deferred_and_says_how_much_it_covers(outliner):
    finding = Classifier.load(outliner).judge(whole_head()[0].slicer[:, :, 60::4])
    assert finding.defer and f"covers only about {finding.coverage:.0%}" in " ".join(finding.reasons)


def test_an_identity_that_fits_the_head_gives_a_size_and_no_side(outliner):
    values = lesion_stack()[0].repeat(3, 1).repeat(3, 2).repeat(6, 0).T
    finding = Classifier.load(outliner).judge(nibabel.Nifti1Image(values, np.eye(4)))
    assert finding.volume_ml > 0 and not finding.lesions[0].side and "left and right are unknown" in finding.reasons[-1]
