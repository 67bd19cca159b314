"""Following lesions through several visits, from rows and masks whose sizes are known."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from calfuse.measuring.pieces import numbered
from calfuse.report.changes import changes_section
from calfuse.results.rows import Rows
from calfuse.workflows.follow_up import Margins, follow_up
from heads import LEFT_FRONTAL, RIGHT_PARIETAL, as_scan, whole_head

WIDE = Margins(0.45)


def followed(folder, visits, margins=WIDE, **more):
    """Each visit is an image with its lesions. `more` has further cells, with a value for each visit."""
    rows = Rows()
    (folder / "masks").mkdir()
    for k, (image, lesions) in enumerate(visits):
        grid = as_scan(lesions, image.affine).grid
        numbers = numbered(lesions > 0, lesions > 0, grid)[0]
        nibabel.save(image, path := folder / f"{k}.nii")
        nibabel.save(nibabel.Nifti1Image(numbers, image.affine), folder / "masks" / path.name)
        known = {"patient": "P", "study": str(k), "path": str(path), "series": str(k)}
        sizes = np.bincount(numbers.ravel())[1:] * grid.voxel_ml
        row = {"date": f"2024-0{k + 1}-01", "mask": f"masks/{path.name}", "defer": False, "unfamiliar": False}
        row |= {"volume_ml": sizes.sum(), "lesions": len(sizes)} | {name: cells[k] for name, cells in more.items()}
        rows.scans.append(known | row)
        rows.lesions.extend(known | {"lesion": number, "volume_ml": ml} for number, ml in enumerate(sizes, 1))
    return follow_up(rows, [], margins, folder)


def ball(ml, place=LEFT_FRONTAL):
    return place, (750 * ml / np.pi) ** (1 / 3)


def test_slow_growth_shows_against_the_first_and_the_smallest(tmp_path):
    found = followed(tmp_path, [whole_head([ball(ml)]) for ml in (10, 13.5, 18.2, 24.6)])
    assert [one.change for one in found.changes] == ["within_noise"] * 3
    assert [one.nadir_change for one in found.changes] == ["within_noise", "larger", "larger"]
    assert [one.baseline_change_percent for one in found.changes] == pytest.approx([35, 82, 146], abs=10)
    assert [one.crossed for one in found.changes] == ["", *["40% above the smallest"] * 2]
    section = changes_section(found, named=True)
    assert "no response category" in section.text
    days, volumes = section.plots[0].figure.axes[0].lines[0].get_data()
    assert list(days) == [0, 31, 60, 91] and list(volumes) == pytest.approx([10, 13.5, 18.2, 24.6], rel=0.04)


def test_a_lesion_keeps_its_track_when_it_shrinks_vanishes_and_returns(tmp_path):
    lesions = [[ball(20)], [ball(1.5), ball(3, RIGHT_PARIETAL)], [ball(3, RIGHT_PARIETAL)], [ball(8)]]
    visits = [whole_head(own, turn=(3 * k, 0, 0), shift=(9 * k, 0, 0)) for k, own in enumerate(lesions)]
    found = followed(tmp_path, visits)
    tracks = found.tracks_table().pivot(index="track", columns="study", values="volume_ml")
    np.testing.assert_allclose(tracks, [[20, 1.5, 0, 8], [np.nan, 3, 3, 0]], rtol=0.08)
    assert [one.new_lesions for one in found.changes] == [1, 0, 1]
    assert [one.crossed for one in found.changes] == [*["65% below the first"] * 2, "40% above the smallest"]


@pytest.mark.parametrize("blanked", [False, True])
def test_a_scan_cut_through_the_tumor_shows_no_shrinking(tmp_path, blanked):
    image, lesions = whole_head([ball(14, RIGHT_PARIETAL)])
    kept = np.arange(lesions.shape[2]) < ndimage.center_of_mass(lesions)[2]
    cut = [values * kept if blanked else values[..., kept] for values in (image.get_fdata(), lesions)]
    (change,) = followed(tmp_path, [(image, lesions), (nibabel.Nifti1Image(cut[0], image.affine), cut[1])]).changes
    assert change.change == "uncertain" and "of the other's tumor" in change.reason and not change.crossed
    assert abs(change.change_percent) < 25  # It was -50 by the whole masks.


@pytest.mark.parametrize(
    "cells, margins, change, words",
    [
        ({"defer": [False, True]}, Margins(0.4), "uncertain", "later scan is flagged"),
        ({"outlined_by": ["tool", "calfuse"]}, Margins(0.4, 0.1), "uncertain", "different tools"),
        ({"outlined_by": ["tool", "tool"]}, Margins(0.4), "", "--change_margin"),
        ({"outlined_by": ["tool", "tool"]}, Margins(0.4, 0.1), "larger", ""),
    ],
)
def test_only_a_change_that_was_seen_is_called(tmp_path, cells, margins, change, words):
    (found,) = followed(tmp_path, [whole_head([ball(ml)]) for ml in (10, 13)], margins, **cells).changes
    assert found.change == change and words in found.reason


def test_a_stated_patients_unlike_heads_make_the_change_uncertain(tmp_path):
    image, lesions = whole_head([ball(10)])
    warp = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *image.shape)), (0, 4, 4, 4))
    other = ndimage.map_coordinates(image.get_fdata(), np.indices(image.shape) + 2 * warp / warp.std(), order=1)
    (change,) = followed(tmp_path, [(image, lesions), (nibabel.Nifti1Image(other, image.affine), lesions)]).changes
    assert (change.change, change.reason) == ("uncertain", "the heads do not match")
