"""Following lesions through several visits, from masks whose sizes are known."""

from functools import partial

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from calfuse.studies.measuring.follow_up import follow_up
from calfuse.studies.measuring.lesions import Lesion, number_lesions
from calfuse.studies.measuring.visits import Visit, VisitImage
from calfuse.studies.pages.follow_up import changes_section
from calfuse.studies.results.tables import tracks_table
from heads import LEFT_FRONTAL, RIGHT_PARIETAL, as_scan, whole_head

WIDE = (0.45, None)


def followed(scans, margins=WIDE, **more):
    """Each scan is an image with its lesions. `more` has further fields of a visit, with a value for each."""
    visits = []
    for k, (image, inside) in enumerate(scans):
        grid = as_scan(inside, image.affine).grid
        numbers = number_lesions(inside > 0, inside > 0, grid)[0]
        sizes = np.bincount(numbers.ravel())[1:] * grid.voxel_ml
        lesions = [Lesion(number, "glioma", 1, 1, 0, ml) for number, ml in enumerate(sizes, 1)]
        load = partial(VisitImage.of, image.get_fdata(), grid, numbers, numbers)
        own = {name: values[k] for name, values in more.items()}
        visits.append(Visit(patient="P", study=str(k), date=f"2024-0{k + 1}-01", lesions=lesions, load=load, **own))
    return follow_up(visits, *margins)


def ball(ml, place=LEFT_FRONTAL):
    return place, (750 * ml / np.pi) ** (1 / 3)


def test_slow_growth_shows_against_the_first_and_the_smallest():
    found = followed([whole_head([ball(ml)]) for ml in (10, 13.5, 18.2, 24.6)])
    assert [one.change for one in found.changes] == ["within_noise"] * 3
    assert [one.nadir_change for one in found.changes] == ["within_noise", "larger", "larger"]
    assert [one.baseline_change_percent for one in found.changes] == pytest.approx([35, 82, 146], abs=10)
    assert [one.crossed for one in found.changes] == ["", *["40% above the smallest (a threshold for gliomas)"] * 2]
    section = changes_section(found, named=True)
    assert "not a RANO assessment" in section.text
    days, volumes = section.plots[0].figure.axes[0].lines[0].get_data()
    assert list(days) == [0, 31, 60, 91] and list(volumes) == pytest.approx([10, 13.5, 18.2, 24.6], rel=0.04)


def test_a_lesion_keeps_its_track_when_it_shrinks_vanishes_and_returns():
    lesions = [[ball(20)], [ball(1.5), ball(3, RIGHT_PARIETAL)], [ball(3, RIGHT_PARIETAL)], [ball(8)]]
    visits = [whole_head(own, turn=(3 * k, 0, 0), shift=(9 * k, 0, 0)) for k, own in enumerate(lesions)]
    found = followed(visits, tool=["tool"] * 4)
    tracks = tracks_table(found).pivot(index="track", columns="study", values="volume_ml")
    np.testing.assert_allclose(tracks, [[20, 1.5, 0, 8], [np.nan, 3, 3, 0]], rtol=0.08)
    assert [one.new_lesions for one in found.changes] == [1, 0, 1]
    assert [one.crossed for one in found.changes] == [
        *["65% below the first (a threshold for gliomas)"] * 2,
        "40% above the smallest (a threshold for gliomas)",
    ]


@pytest.mark.parametrize("blanked", [False, True])
def test_a_scan_cut_through_the_tumor_shows_no_shrinking(blanked):
    image, lesions = whole_head([ball(14, RIGHT_PARIETAL)])
    kept = np.arange(lesions.shape[2]) < ndimage.center_of_mass(lesions)[2]
    cut = [values * kept if blanked else values[..., kept] for values in (image.get_fdata(), lesions)]
    (change,) = followed([(image, lesions), (nibabel.Nifti1Image(cut[0], image.affine), cut[1])]).changes
    assert change.change == "uncertain" and "of the other's tumor" in change.reason and not change.crossed
    assert abs(change.change_percent) < 8  # It was -50 by the whole masks.


@pytest.mark.parametrize(
    "cells, margins, change, words",
    [
        ({"size_doubts": [[], ["it has a gap"]]}, (0.4, None), "uncertain", "later scan is flagged"),
        ({"tool": ["tool", ""]}, (0.4, 0.1), "uncertain", "different tools"),
        ({"tool": ["tool", "tool"]}, (0.4, None), "larger", "--change_margin"),
        ({"tool": ["tool", "tool"]}, (0.4, 0.1), "larger", ""),
    ],
)
def test_only_a_change_that_was_seen_is_called(cells, margins, change, words):
    (found,) = followed([whole_head([ball(ml)]) for ml in (10, 13)], margins, **cells).changes
    assert found.change == change and words in found.reason


def test_a_stated_patients_unlike_heads_make_a_change_uncertain_whoever_drew_the_masks():
    image, lesions = whole_head([ball(10)])
    warp = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *image.shape)), (0, 4, 4, 4))
    other = ndimage.map_coordinates(image.get_fdata(), np.indices(image.shape) + 2 * warp / warp.std(), order=1)
    visits = [(image, lesions), (nibabel.Nifti1Image(other, image.affine), lesions)]
    (change,) = followed(visits).changes
    assert (change.change, change.reason) == (
        "uncertain",
        "the heads do not match, which may mean another scanner or another person",
    )
    (change,) = followed(visits, tool=["tool", "tool"]).changes
    assert change.change == "uncertain" and "another scanner or another person" in change.reason


def test_a_track_gives_its_change_from_baseline_and_from_nadir():
    table = tracks_table(followed([whole_head([ball(ml)]) for ml in (20, 5, 10)]))
    assert table["baseline_change_percent"].tolist() == pytest.approx([np.nan, -75, -50], abs=3, nan_ok=True)
    assert table["nadir_change_percent"].tolist() == pytest.approx([np.nan, -75, 100], abs=8, nan_ok=True)


def test_a_lesion_that_the_model_loses_is_not_seen_and_is_no_nadir():
    found = followed([whole_head(own) for own in ([ball(10)], [], [ball(10)])])
    lost = found.tracks[1]
    assert (lost.reason, lost.volume_ml, lost.flagged) == ("not seen", None, True)
    assert [(one.change, one.crossed) for one in found.changes] == [("uncertain", "")] * 2
    assert found.changes[1].nadir_change == "within_noise" and "the nadir is 2024-01-01" in found.changes[1].reason


def test_small_lesions_grow_beyond_the_noise_of_their_voxels():
    found = followed([whole_head([ball(ml)]) for ml in (0.1, 0.55, 0.62)], tool=["tool"] * 3)
    assert [one.change for one in found.changes] == ["larger", "within_noise"]


def test_only_scans_of_one_sequence_are_compared():
    found = followed([whole_head([ball(ml)]) for ml in (10, 4, 10)], sequence=["contrast T1", "T1", "contrast T1"])
    assert [(one.earlier_study, one.later_study, one.change) for one in found.changes] == [("0", "2", "within_noise")]
    assert "differ in their sequence" in found.notes[0]


def test_lesions_that_merge_say_so():
    beside = (LEFT_FRONTAL[0], LEFT_FRONTAL[1] - 26, LEFT_FRONTAL[2])
    found = followed([whole_head([ball(size), ball(size / 2, beside)]) for size in (3, 20)])
    later = [(point.track, point.reason) for point in found.tracks if point.study == "1"]
    assert later == [(1, "lesion 2 has merged with it"), (2, "merged into lesion 1")]


def test_a_possible_tumor_has_no_volume_and_no_percentage():
    cells = {"is_measured": [True, False], "size_doubts": [[], ["it may show a tumor"]]}
    (change,) = followed([whole_head([ball(10)]), whole_head([])], **cells).changes
    assert np.isnan(change.later_ml) and (change.change_percent, change.change, change.crossed) == (
        None,
        "uncertain",
        "",
    )
