"""`predict --masks`: another tool's outlines, measured and checked."""

import json

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest

from calfuse import Classifier
from commands import calfuse, refusal
from generated import VOXEL_ML, lesion_stack, write_nifti, write_series

VALUES, MASK = lesion_stack()
ELSEWHERE = lesion_stack(place=(44, 38))[1]


def write_cases(folder, masks, values=VALUES):
    for part in ("in", "tool"):
        (folder / part).mkdir()
    for name, mask in masks.items():
        write_nifti(folder / "in" / f"{name}_t1c.nii", values)
        if mask is not None:
            write_nifti(folder / "tool" / f"{name}.nii", mask)
    return {"dataset_dir": folder / "in", "masks": folder / "tool", "output_dir": folder / "out"}


def table(folder, name="scans.csv"):
    return pd.read_csv(folder / "out" / name)


def test_each_mask_is_the_outline_and_the_model_disputes_the_wrong_ones(tmp_path, outliner):
    masks = {"a1": MASK, "a2": ELSEWHERE, "a3": 0 * MASK, "a4": None, "a5": MASK | ELSEWHERE}
    calfuse("predict", checkpoint=outliner, **write_cases(tmp_path, masks))
    scans = table(tmp_path)
    assert scans["outlined_by"].tolist() == ["tool", "tool", "tool", "calfuse", "tool"]
    assert scans["presence"].tolist() == ["tumor", "tumor", "possible", "tumor", "tumor"]
    assert scans["disputed"][:3].tolist() == [False, True, True]
    assert scans["agreement"][0] > 0.55 and scans["agreement"][1] == 0 and pd.isna(scans["agreement"][3])
    given = [MASK.sum(), ELSEWHERE.sum(), 0]
    assert scans["volume_ml"][:3].tolist() == pytest.approx(np.multiply(given, VOXEL_ML), abs=0.01)
    assert scans["side"][:2].tolist() == ["right", "left"] and scans["lesions"][4] == 2
    assert "has no mask" in scans["reason"][3] and "mask lacks" in scans["reason"][1]
    assert table(tmp_path, "candidates.csv")["key_slice"].between(4, 7).tolist() == [True, True]
    written, theirs = (
        nibabel.load(path).get_fdata() for path in (tmp_path / "out" / scans["mask"][1], tmp_path / "tool" / "a2.nii")
    )
    np.testing.assert_array_equal(written, theirs)


def test_each_label_has_its_volume_by_name_and_a_changed_mask_is_judged_again(tmp_path, outliner):
    graded = MASK * np.where(np.arange(11) < 6, 1, 2).astype("u1")[:, None, None]
    settings = write_cases(tmp_path, {"a1": graded}) | {"mask_labels": "core", "resume": True, "show_images": False}
    (tmp_path / "tool" / "dataset.json").write_text(json.dumps({"labels": {"edema": 1, "enhancing tumor": 2}}))
    calfuse("predict", checkpoint=outliner, **settings)
    half, labels = MASK.sum() * VOXEL_ML / 2, table(tmp_path, "label_volumes.csv")
    assert labels[["name", "counted"]].to_numpy().tolist() == [["edema", False], ["enhancing tumor", True]]
    assert [*labels["volume_ml"], *table(tmp_path).loc[0, ["volume_ml", "whole_ml"]]] == pytest.approx(
        [half] * 3 + [2 * half], abs=0.01
    )
    write_nifti(tmp_path / "tool" / "a1.nii", MASK)
    calfuse("predict", checkpoint=outliner, **settings)
    assert table(tmp_path).loc[0, ["presence", "volume_ml", "whole_ml"]].tolist() == [
        "tumor",
        0,
        pytest.approx(2 * half, abs=0.01),
    ]


def test_a_tables_masks_count_only_when_asked_for(tmp_path, outliner):
    write_cases(tmp_path, {"a1": ELSEWHERE})
    (tmp_path / "t.csv").write_text("path,mask\nin/a1_t1c.nii,tool/a1.nii\n")
    settings = {"checkpoint": outliner, "dataset_dir": tmp_path / "t.csv", "show_images": False}
    assert "add --masks" in calfuse("predict", **settings, output_dir=tmp_path / "plain")
    calfuse("predict", **settings, masks=True, output_dir=tmp_path / "out")
    assert table(tmp_path)["side"].tolist() == ["left"]


def test_a_mask_goes_to_no_scan_that_it_only_might_be_of(tmp_path, outliner):
    for folder, values in {"in/P1/v1/t1c": VALUES, "in/P2/v1/t1c": VALUES, "tool/v1/seg": MASK}.items():
        (tmp_path / folder).parent.mkdir(parents=True)
        write_nifti(tmp_path / f"{folder}.nii", values)
    settings = {
        "checkpoint": outliner,
        "dataset_dir": tmp_path / "in",
        "masks": tmp_path / "tool",
        "show_images": False,
    }
    assert "could be matched" in refusal("predict", **settings, output_dir=tmp_path / "out")
    (tmp_path / "tool" / "P2").mkdir()
    (tmp_path / "tool" / "v1").rename(tmp_path / "tool" / "P2" / "v1")
    calfuse("predict", **settings, output_dir=tmp_path / "out")
    assert table(tmp_path)["outlined_by"].tolist() == ["calfuse", "tool"]


def test_calfuses_own_seg_of_two_lesions_comes_back_and_its_flag_is_in_the_names(tmp_path, outliner):
    write_series(tmp_path / "in", np.where(lesion_stack(range(2), place=(40, 36))[1], 230, VALUES).astype("u1"))
    calfuse(
        "predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "first", show_images=False
    )
    (seg,) = tmp_path.glob("first/dicom/*-seg.dcm")
    seg.rename(tmp_path / "in" / "seg.dcm")
    calfuse(
        "predict",
        checkpoint=outliner,
        dataset_dir=tmp_path / "in",
        masks=True,
        output_dir=tmp_path / "out",
        show_images=False,
    )
    first, again = pd.read_csv(tmp_path / "first" / "lesions.csv"), table(tmp_path, "lesions.csv")
    assert len(first) == 2 and again["volume_ml"].equals(first["volume_ml"]) and table(tmp_path)["agreement"][0] == 1

    write_nifti(tmp_path / "m.nii", MASK, np.diag([3, 3, 15, 1]) + np.outer([-165, -189, 0, 0], [0, 0, 0, 1]))
    settings = {"dataset_dir": tmp_path / "in", "masks": tmp_path / "m.nii", "output_dir": tmp_path / "half"}
    calfuse("predict", checkpoint=outliner, **settings, show_images=False)
    (segment,) = pydicom.dcmread(*tmp_path.glob("half/dicom/*-seg.dcm")).SegmentSequence
    assert "(disputed, needs review" in segment.SegmentLabel


def test_classifier_takes_a_mask_as_a_file_or_an_image(tmp_path, outliner):
    scan, mask = write_nifti(tmp_path / "a.nii", VALUES), write_nifti(tmp_path / "m.nii", ELSEWHERE)
    for given in ((scan, mask), (nibabel.load(scan), nibabel.load(mask))):
        finding = Classifier.load(outliner).judge(given[0], mask=given[1])
        assert finding.volume_ml == pytest.approx(ELSEWHERE.sum() * VOXEL_ML) and finding.opinion.disputed


def test_a_tumor_with_an_empty_mask_is_refused_and_what_is_ignored_is_not_scored(tmp_path, outliner):
    ignored = np.where(np.arange(11)[:, None, None] < 6, MASK, 2).astype("u1")
    write_cases(tmp_path, {"a1": ignored, "a2": 0 * MASK})
    (tmp_path / "tool" / "dataset.json").write_text(json.dumps({"labels": {"tumor": 1, "ignore": 2}}))
    (tmp_path / "t.csv").write_text(
        "path,mask,label\nin/a1_t1c.nii,tool/a1.nii,glioma\nin/a2_t1c.nii,tool/a2.nii,glioma\n"
    )
    calfuse(
        "evaluate", checkpoint=outliner, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out", show_images=False
    )
    scans = table(tmp_path)
    assert "its mask is empty" in scans["reason"][1] and pd.isna(scans["prediction"][1])
    assert scans["reference_ml"][0] == pytest.approx(MASK[:6].sum() * VOXEL_ML, abs=0.01)
    own = nibabel.load(tmp_path / "out" / scans["mask"][0]).get_fdata()[::-1, ::-1, :6].T > 0
    assert scans["dice"][0] == pytest.approx(2 * (own & MASK[:6]).sum() / (own.sum() + MASK[:6].sum()), abs=1e-3)


def test_each_tool_has_its_own_labels_side_and_diameter_against_a_calfuse_run(tmp_path, outliner):
    write_cases(tmp_path, {"a1": np.where(ELSEWHERE, 7, MASK).astype("u1")})
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "run", show_images=False)
    calfuse(
        "report", masks=tmp_path / "tool", reference=tmp_path / "run", tool_labels="tool=7", output_dir=tmp_path / "out"
    )
    (case,), (own,) = (
        table(tmp_path, "cases.csv").itertuples(),
        pd.read_csv(tmp_path / "run" / "scans.csv").itertuples(),
    )
    assert (own.side, case.side, case.dice) == ("right", "left", 0) and not hasattr(case, "region")
    assert case.longest_diameter_mm == pytest.approx(42, abs=2.5)


def test_a_lesion_that_the_model_does_not_see_is_not_disputed_and_gets_no_type(tmp_path, outliner):
    said = calfuse("predict", checkpoint=outliner, **write_cases(tmp_path, {"a1": MASK}, lesion_stack(())[0]))
    (scan,), (lesion,) = table(tmp_path).itertuples(), table(tmp_path, "lesions.csv").itertuples()
    assert (scan.presence, scan.prediction, lesion.prediction) == ("tumor",) * 3 and pd.isna(scan.type_confidence)
    assert not scan.disputed and not scan.confirmed and "not confirmed" in scan.reason and "glioma" not in said


def test_a_tumor_outside_the_mask_keeps_its_probability(tmp_path, outliner):
    calfuse("predict", checkpoint=outliner, **write_cases(tmp_path, {"a1": ELSEWHERE}))
    assert table(tmp_path)["tumor_probability"][0] > 0.8 > 0.5 > table(tmp_path, "lesions.csv")["tumor_probability"][0]


def test_two_masks_of_one_scan_cost_only_that_study(tmp_path, outliner):
    settings = write_cases(tmp_path, {"a1": MASK, "a2": MASK})
    write_nifti(tmp_path / "tool" / "a2_seg.nii", MASK), write_nifti(tmp_path / "tool" / "a2_mask.nii", MASK)
    calfuse("predict", checkpoint=outliner, **settings)
    assert table(tmp_path)["presence"].notna().tolist() == [True, False] and "two masks" in table(tmp_path)["reason"][1]
