import json

import numpy as np
import pytest
from PIL import Image

from calfuse import CalfuseError
from calfuse.datasets.slices import load_slices
from calfuse.datasets.sources import find_labelled, find_unlabelled
from scans import head, lesion_stack, write_nifti, write_series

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
    assert "its mask" in slices.unreadable["problem"].item()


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
    assert len(loaded(tmp_path / "no_tumor").with_heads()) == 10
    with pytest.raises(CalfuseError, match="Give it a mask"):
        loaded(tmp_path / "glioma")


def test_one_nifti_mask_covers_a_dicom_series(tmp_path):
    values, masks = lesion_stack()
    write_series(tmp_path / "series", values)
    write_nifti(tmp_path / "outline.nii", masks)
    (tmp_path / "t.csv").write_text("path,label,mask\nseries,glioma,outline.nii")
    assert loaded(tmp_path / "t.csv").field("area").tolist() == masks.sum((1, 2)).tolist()
