"""Size, side and region, on drawn heads whose answers are known."""

from dataclasses import fields
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage

from calfuse import CalfuseError
from calfuse.studies.measuring.atlas import Atlas
from calfuse.studies.measuring.coarse_head import STEP_MM, CoarseHead
from calfuse.studies.measuring.follow_up import direction
from calfuse.studies.measuring.lesions import Lesion, diameters
from calfuse.studies.measuring.registration import align, to_other_visit
from calfuse.studies.measuring.visits import VisitImage
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.localize import localize
from heads import LEFT_FRONTAL, RIGHT_PARIETAL, as_scan, whole_head

LOBES = Atlas()
LESIONS = [(LEFT_FRONTAL, 14), (RIGHT_PARIETAL, 10), ((0, 10, 50), 10)]


def place(image, numbers, atlas=LOBES):
    scan = as_scan(image.get_fdata(), image.affine)
    lesions = [Lesion(number, "glioma", 1, 1, 0) for number in range(1, numbers.max() + 1)]
    inference = SimpleNamespace(alignment=align(scan.voxels, scan.grid))
    known = {"lesions": lesions, "candidates": [], "doubts": (), "notes": (), "mask": numbers, "grid": scan.grid}
    return localize(
        Finding(**dict.fromkeys(one.name for one in fields(Finding)) | known | {"inference": inference}), atlas
    )


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.8, 5)])
@pytest.mark.parametrize("degrees", [0, 35])
def test_the_diameters_are_those_of_the_widest_axial_slice(spacing, degrees):
    """The ellipsoid is longest from head to foot, which an axial slice does not show."""
    x, y, z = np.meshgrid(*(np.arange(-40, 41, step) for step in spacing), indexing="ij")
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    mask = ((cos * x + sin * y) / 20) ** 2 + ((cos * y - sin * x) / 11) ** 2 + (z / 35) ** 2 <= 1
    assert diameters(mask, as_scan(mask, np.diag([*spacing, 1])).grid) == pytest.approx((40, 22), abs=1.6)


def test_neither_diameter_spans_a_cavity():
    """The longest line in a rim touches its inner edge."""
    radius = np.hypot(*np.mgrid[-30:30:0.5, -30:30:0.5])[..., None].repeat(3, 2)
    rim = (radius > 20.5) & (radius <= 23.5)
    longest, across = diameters(rim, as_scan(rim, np.diag([0.5, 0.5, 2, 1])).grid)
    assert longest == pytest.approx(2 * np.sqrt(23.5**2 - 20.5**2), abs=2) and across < 4.5


@pytest.mark.parametrize(
    "centre, region",
    [
        ((0, 4, -33), "sella"),
        ((-13, -8, 23), "ventricles"),
        ((25, -28, -38), "cerebellopontine angle"),
        ((0, -28, -30), "brainstem"),
        ((-25, 2, 2), "deep nuclei"),
        ((32, 52, -36), ""),  # An eye.
    ],
)
def test_places_beside_the_lobes_have_their_own_names_or_none(centre, region):
    assert LOBES.region(np.array(list(np.ndindex(5, 5, 5))) - 2 + centre) == region


@pytest.mark.parametrize("spacing", [(1, 1, 1), (-0.4, 0.7, 5)])
def test_the_small_copy_shows_a_ball_where_the_scan_does(spacing):
    shape, affine = np.abs(91 / np.array(spacing)).astype(int), np.diag([*spacing, 1])
    places = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    centre = np.sign(spacing) * [40, 50, 45]
    scan = as_scan((np.linalg.norm(places - centre, axis=-1) < 25).astype(np.float32), affine)
    small = CoarseHead.of(scan.voxels, scan.grid)
    found = small.origin + STEP_MM * np.array(ndimage.center_of_mass(np.nan_to_num(small.values)))
    np.testing.assert_allclose(found, centre, atol=0.2)


@pytest.mark.parametrize(
    "changes, flipped",
    [({}, False), ({"scalp": False}, True), ({"turn": (15, -12, 25), "shift": (70, 20, -30)}, True)],
    ids=["plain", "stripped and stored from right to left", "tilted and off centre"],
)
def test_side_and_region_follow_the_head_and_not_the_scanner(changes, flipped):
    image, numbers = whole_head(LESIONS, **changes)
    if flipped:
        image, numbers = image.slicer[::-1], numbers[::-1]
    lesions = place(image, numbers).lesions
    assert [one.side for one in lesions] == ["left", "right", "midline"]
    assert [one.region for one in lesions[:2]] == ["frontal", "parietal"]
    np.testing.assert_allclose([one.mni for one in lesions], [centre for centre, _ in LESIONS], atol=5)


def test_a_scan_that_cannot_be_aligned_gets_no_region_and_says_why():
    image, numbers = whole_head(LESIONS[:1])
    finding = place(nibabel.Nifti1Image(image.get_fdata(), np.diag([0.3, 0.3, 0.3, 1]) @ image.affine), numbers)
    assert not finding.lesions[0].region and not finding.lesions[0].mni
    assert "could not be aligned" in finding.reasons[0]


def test_a_users_atlas_needs_its_table_and_then_gives_its_names(tmp_path):
    image, numbers = whole_head([(LEFT_FRONTAL, 30), (RIGHT_PARIETAL, 30)])
    nibabel.save(nibabel.Nifti1Image(numbers.astype("u1"), image.affine), tmp_path / "own.nii.gz")
    with pytest.raises(CalfuseError, match=r"own\.tsv"):
        Atlas(tmp_path / "own.nii.gz").region(np.array([LEFT_FRONTAL]))
    (tmp_path / "own.tsv").write_text("index\tname\n1\tfore\n2\taft\n")
    atlas = Atlas(tmp_path / "own.nii.gz")
    assert [atlas.region(np.array([at])) for at in (LEFT_FRONTAL, RIGHT_PARIETAL, (60, 70, -70))] == ["fore", "aft", ""]


def test_two_visits_are_aligned_and_only_the_new_lesion_is_new():
    visits = whole_head(LESIONS[:1]), whole_head(LESIONS[:2], turn=(10, 4, -8), shift=(25, -10, 12))
    scans = [as_scan(image.get_fdata(), image.affine) for image, _ in visits]
    motion = to_other_visit(*(CoarseHead.of(scan.voxels, scan.grid) for scan in scans))
    true_motion = visits[1][0].affine @ np.linalg.inv(visits[0][0].affine)
    np.testing.assert_allclose(apply_affine(motion, LEFT_FRONTAL), apply_affine(true_motion, LEFT_FRONTAL), atol=2)
    seen = [
        VisitImage.of(scan.voxels, scan.grid, numbers, numbers)
        for scan, (_, numbers) in zip(scans, visits, strict=True)
    ]
    assert seen[1].new_lesions(seen[0], motion) == [2]


@pytest.mark.parametrize(
    "earlier, later, expected",
    [
        (10, 11.9, "within_noise"),
        (10, 12.1, "larger"),
        (12.1, 10, "smaller"),
        (0.2, 0.6, "within_noise"),
        (0, 3, "larger"),
    ],
)
def test_a_change_counts_only_beyond_the_margin(earlier, later, expected):
    assert direction(earlier, later, margin=0.2, noise_ml=0.5) == expected
