import json

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from PIL import Image

from calfuse import CalfuseError
from calfuse.datasets.slices import for_fitting, load_slices
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from generated import head, lesion_stack, write_nifti, write_series

VALUES, MASK = head((24, 19))


def write(root, name, pixels):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(root / name)


def loaded(source):
    return load_slices(find_labelled(source, "all"), 64, masks=True, absent="no_tumor")


@pytest.mark.parametrize(
    "image, mask",
    [
        ("glioma/images/a.png", "glioma/masks/a.png"),
        ("images/glioma/a.jpg", "masks/glioma/a.png"),
        ("train/Images/glioma/a.png", "train/Masks/a_mask.png"),
        ("glioma/a.png", "glioma/a_mask.png"),
        ("set/classification_task/train/glioma/a.jpg", "set/segmentation_task/train/masks/a.png"),
    ],
)
def test_a_mask_goes_with_its_image_and_is_never_a_slice(tmp_path, image, mask):
    write(tmp_path, image, VALUES)
    write(tmp_path, mask, np.where(MASK, 250, 3).astype(np.uint8))  # With JPEG's traces, as BRISC's have.
    slices = loaded(tmp_path)
    assert slices.table[["label", "patient"]].to_numpy().tolist() == [["glioma", ""]]
    assert slices.field("area").tolist() == [MASK.sum()]
    assert [entry.path for entry in find_unlabelled(tmp_path)] == [tmp_path / image]


def test_a_table_names_masks_and_may_leave_some_out(tmp_path):
    for name, pixels in (
        ("a.png", VALUES),
        ("outline.png", MASK),
        ("small.png", MASK[1:]),
        ("b.png", VALUES),
        ("c.png", VALUES),
    ):
        write(tmp_path, name, pixels)
    (tmp_path / "t.csv").write_text("path,label,mask\na.png,glioma,outline.png\nb.png,glioma,\nc.png,glioma,small.png")
    slices = loaded(tmp_path / "t.csv")
    assert slices.field("area").tolist() == [MASK.sum(), 0] and set(slices.table["label"]) == {"glioma"}
    assert "has a mask" in slices.unreadable["problem"].item()


@pytest.mark.parametrize("listed", [False, True])
def test_a_decathlon_volume_takes_its_slices_labels_from_its_mask(tmp_path, listed):
    for folder, stack in zip(("imagesTr", "labelsTr"), lesion_stack(), strict=True):
        (tmp_path / folder).mkdir()
        write_nifti(tmp_path / folder / "brain_1.nii.gz", stack)
    pair = {"image": "./imagesTr/brain_1.nii.gz", "label": "./labelsTr/brain_1.nii.gz"}
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "background", "1": "edema"}, "training": [pair]})
    )
    labels = loaded(tmp_path / "dataset.json" if listed else tmp_path).table["label"]
    assert labels.tolist() == ["no_tumor"] * 4 + ["tumor"] * 4 + ["no_tumor"] * 3


def test_a_tumor_free_volume_needs_no_mask_and_a_tumor_does(tmp_path):
    for label in ("no_tumor", "glioma"):
        (tmp_path / label / label).mkdir(parents=True)
        write_nifti(tmp_path / label / label / "a.nii", lesion_stack()[0])
    assert len(for_fitting(loaded(tmp_path / "no_tumor"))) == 10
    with pytest.raises(CalfuseError, match="Give it a mask"):
        loaded(tmp_path / "glioma")


def test_one_nifti_mask_covers_a_dicom_series(tmp_path):
    values, masks = lesion_stack()
    write_series(tmp_path / "series", values)
    nibabel.save(nibabel.Nifti1Image(masks.T, np.diag([-3, -3, 15, 1])), tmp_path / "outline.nii")
    (tmp_path / "t.csv").write_text("path,label,mask\nseries,glioma,outline.nii")
    assert loaded(tmp_path / "t.csv").field("area").tolist() == masks.sum((1, 2)).tolist()


def areas(folder, mask, affine, **options):
    write_nifti(folder / "a.nii", lesion_stack()[0], np.diag([1, 1, 5, 1]))
    nibabel.save(nibabel.Nifti1Image(mask, affine), folder / "a_mask.nii")
    return load_slices(find_labelled(folder, "all", **options), 8, absent="no_tumor").field("area").tolist()


def test_every_value_of_a_mask_is_tumor_unless_labels_are_named(tmp_path):
    masks = lesion_stack()[1]
    stored, plain = (
        (masks * np.array([1] * 7 + [255] * 4, np.uint8)[:, None, None])[:, ::-1, ::-1].T,
        np.diag([1, 1, 5, 1]),
    )
    assert areas(tmp_path, stored, plain) == masks.sum((1, 2)).tolist()
    assert np.flatnonzero(areas(tmp_path, stored, plain, mask_labels=[255])).tolist() == [7]


def test_a_mask_lies_where_its_header_says_or_is_refused(tmp_path):
    masks = lesion_stack()[1]
    stored = masks[:, ::-1, ::-1].T
    assert np.flatnonzero(areas(tmp_path, stored, from_matvec(np.diag([1, 1, 5]), [0, 0, -10]))).tolist() == [
        2,
        3,
        4,
        5,
    ]
    finer = from_matvec(np.diag([0.5, 1, 5]), [-0.25, 0, 0])
    assert areas(tmp_path, stored.repeat(2, 0), finer) == masks.sum((1, 2)).tolist()
    with pytest.raises(CalfuseError, match="lies outside the scan"):
        areas(tmp_path, stored, from_matvec(np.diag([1, 1, 5]), [60, 0, 0]))


def test_a_row_names_its_own_core_and_two_maps_keep_the_rest_at_half(tmp_path):
    values, mask = head((24, 19))
    graded = mask * np.where(np.indices(mask.shape)[0] < 24, 1, 3).astype(np.uint8)
    Image.fromarray(values).save(tmp_path / "a.png")
    Image.fromarray(graded).save(tmp_path / "b.png")
    for cell in ("2 3", '"2,3"', "3.0"):
        (tmp_path / "t.csv").write_text(f"path,label,mask,mask_labels\na.png,glioma,b.png,{cell}\n")
        entries = find_labelled(tmp_path / "t.csv", "all", mask_labels=[1])
        one, two = (load_slices(entries, 64, masks=True, two_maps=both).field("mask")[0] for both in (False, True))
        assert (one[20, 22], one[28, 22], two[20, 22], two[28, 22]) == (0, 255, 128, 255)
    (tmp_path / "t.csv").write_text("path,label,mask,mask_labels\na.png,glioma,b.png,kernel\n")
    with pytest.raises(CalfuseError, match="line 2: mask_labels is 'kernel'"):
        find_labelled(tmp_path / "t.csv", "all")


def test_training_refuses_a_whole_tumor_scan_whose_mask_is_empty(tmp_path):
    values, masks = lesion_stack()
    write_nifti(tmp_path / "a.nii", values), write_nifti(tmp_path / "m.nii", 0 * masks)
    (tmp_path / "t.csv").write_text("path,label,mask\na.nii,glioma,m.nii")
    with pytest.raises(CalfuseError, match="labelled glioma, but its mask is empty"):
        loaded(tmp_path / "t.csv")
