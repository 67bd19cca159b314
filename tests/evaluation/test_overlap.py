import numpy as np
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st

from calfuse.scans.grid import Grid
from calfuse.studies.scoring.scan_scores import score_mask

SHAPE = (40, 40, 20)


def ball(centre, radius, steps=(1, 1, 2)):
    return np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) * steps - centre, axis=-1) < radius


def scored(mask, reference, steps=(1, 1, 2)):
    return score_mask(mask, reference, Grid(SHAPE, np.diag([*steps, 1])))


def itk_distances(one, other, steps):
    """From each voxel of one mask's surface to the other's."""
    images = [SimpleITK.GetImageFromArray(np.pad(mask, 1).T.astype(np.uint8)) for mask in (one, other)]
    for image in images:
        image.SetSpacing(steps)
    ours, theirs = (SimpleITK.BinaryContour(image) for image in images)
    apart = SimpleITK.SignedMaurerDistanceMap(theirs, squaredDistance=False, useImageSpacing=True)
    return SimpleITK.GetArrayFromImage(apart).clip(0)[SimpleITK.GetArrayFromImage(ours) > 0]


@settings(max_examples=10)
@given(st.tuples(*[st.floats(0.7, 3)] * 3), st.floats(5, 9), st.floats(0, 6))
def test_the_scores_agree_with_simpleitk(steps, radius, shift):
    mask, reference = ball((14 + shift, 14, 7), radius, steps), ball((14, 14, 7), 7, steps)
    ours, both = (
        scored(mask, reference, steps),
        [itk_distances(*pair, steps) for pair in ((mask, reference), (reference, mask))],
    )
    overlap = SimpleITK.LabelOverlapMeasuresImageFilter()
    overlap.Execute(*(SimpleITK.GetImageFromArray(one.astype(np.uint8)) for one in (mask, reference)))
    assert ours.dice == pytest.approx(overlap.GetDiceCoefficient(), abs=1e-6)
    assert ours.hd95_mm == pytest.approx(max(np.percentile(one, 95) for one in both), abs=1e-3)
    assert ours.surface_dice == pytest.approx(np.mean(np.concatenate(both) <= 2 + 1e-6), abs=1e-3)
    assert ours.reference_ml == pytest.approx(4 / 3 * np.pi * 0.343, rel=0.2)


def test_lesions_are_matched_by_overlap():
    found, missed, false = ball((10, 10, 10), 7), ball((30, 30, 30), 6), ball((30, 8, 30), 5)
    speck, grazing = ball((2, 36, 2), 1.5), ball((30, 30, 24), 3)
    assert (grazing & missed).any()
    ours = scored(ball((11, 10, 10), 6) | false | grazing, found | missed | speck)
    assert (ours.found, ours.missed, ours.false) == (1, 1, 2)


def test_empty_masks_follow_the_stated_rule():
    nothing, tumor = np.zeros(SHAPE, bool), ball((10, 10, 10), 7)
    names = ["dice", "hd95_mm", "found", "missed", "false"]
    rows = [scored(*pair).as_row() for pair in ((nothing, nothing), (nothing, tumor), (tumor, nothing))]
    assert [[row[name] for name in names] for row in rows] == [
        [None, None, 0, 0, 0],
        [0, None, 0, 1, 0],
        [None, None, 0, 0, 1],
    ]
