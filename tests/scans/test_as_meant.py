"""Folders, names and tables as their owners meant them."""

import shutil

import pandas as pd
import pytest
from PIL import Image

from calfuse import CalfuseError, Classifier
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.masks.mask_sets import find_masks
from calfuse.scans.tables import read_table
from commands import TINY, calfuse
from generated import AXIAL, VOXEL_ML, dicom, head, lesion_stack, save, write_nifti, write_series

VALUES, MASK = lesion_stack()
PHILIPS = ["T1W_3D_TFE_Gd_801", "T1W_3D_TFE_301", "T2W_TSE_401", "FLAIR_longTR_501"]


def write_scans(folder, names, values=VALUES):
    folder.mkdir(parents=True, exist_ok=True)
    return [write_nifti(folder / f"{name}.nii", values) for name in names]


def write_classes(folder, count=4):
    for k in range(count):
        (own := folder / ("yes" if k % 2 else "no")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(head((24, 19) if k % 2 else None, k)[0]).save(own / f"{k}.png")
    return folder


def listed(source, folder):
    calfuse("list", dataset_dir=source, output_dir=folder)
    return pd.read_csv(folder / "studies.csv")


def test_a_model_with_no_class_for_nothing_gives_only_its_classes(tmp_path):
    data = write_classes(tmp_path / "set", 20)
    assert "--absent_class" in calfuse("train", **TINY, dataset_dir=data, split_by="image", output_dir=tmp_path / "run")
    write_series(data / "no" / "series", VALUES)
    said = calfuse("predict", checkpoint=tmp_path / "run", dataset_dir=data / "no", output_dir=tmp_path / "out")
    scans = pd.read_csv(tmp_path / "out" / "scans.csv")
    assert scans[["presence", "tumor_probability", "type_confidence"]].isna().all(axis=None) and len(scans) == 11
    assert (scans["prediction"] == scans[["p_no", "p_yes"]].idxmax(axis=1).str[2:]).all()
    assert not [line for line in said.splitlines() if ".png" in line and "tumor" in line]
    assert "with a tumor" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert (
        list(tmp_path.glob("out/dicom/*verdict*"))
        and Classifier.load(tmp_path / "run").judge(data / "no/0.png").presence == ""
    )


def test_a_copy_of_the_set_inside_it_is_no_class(tmp_path):
    write_classes(write_classes(tmp_path) / "archive" / "dataset")
    assert [entry.label for entry in find_labelled(tmp_path, "all")] == ["no", "no", "yes", "yes"]
    write_classes(tmp_path / "archive" / "dataset", 6)
    with pytest.raises(CalfuseError, match="archive holds the class folders again"):
        find_labelled(tmp_path, "all")


@pytest.mark.parametrize("more", [[], ["T1W_3D_TFE_Gd_801_ph", "T1W_3D_TFE_Gd_801_Eq_1"]])
def test_series_numbers_and_a_converters_endings_name_nobody(tmp_path, more):
    for patient in ("patient01", "patient02"):
        write_scans(tmp_path / "in" / patient, PHILIPS + more)
    table = listed(tmp_path / "in", tmp_path / "out")
    assert table.groupby("patient")["study"].nunique().to_dict() == {"patient01": 1, "patient02": 1}
    assert set(table["series"][table["judged"]]) == {PHILIPS[0], *more[1:]}


@pytest.mark.parametrize(
    "names", [["t1c_001", "t1c_002"], ["t1c_001", "flair_001", "t1c_002"], ["p01_t1c_5", "p02_t2_6"]]
)
def test_numbers_that_may_count_patients_keep_them_apart(tmp_path, names):
    write_scans(tmp_path / "in" / "site1", names)
    assert listed(tmp_path / "in", tmp_path / "out")["patient"].nunique() == 2


def test_a_tables_patient_and_date_make_one_study(tmp_path):
    write_scans(tmp_path, ["a_t1c", "b_flair", "c_t1c"])
    rows = "a_t1c.nii,p,2024-01-31\nb_flair.nii,p,2024-01-31\nc_t1c.nii,p,2024-06-01\n"
    (tmp_path / "t.csv").write_text(f"path,patient,date\n{rows}")
    assert [len(study.acquisitions) for study in find_studies(find_unlabelled(tmp_path / "t.csv"))] == [2, 1]


@pytest.mark.parametrize("marked", [True, False])
def test_a_perfusion_run_and_mosaics_are_a_row_each_and_a_licence_is_none(tmp_path, marked):
    write_series(tmp_path / "in" / "t1", VALUES, SeriesDescription="t1 post")
    place = {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": [0, 0, 0]}
    for time in range(4):
        mosaic = dicom(VALUES[0], SeriesInstanceUID="1.7", ImageType=["ORIGINAL", "DIFFUSION", "MOSAIC"], **place)
        save(mosaic, tmp_path / "in" / "dti" / f"{time}.dcm")
        for k in range(3):
            image = dicom(VALUES[k], SeriesInstanceUID="1.8", InstanceNumber=3 * time + k, **place)
            image.update({"ImagePositionPatient": [0, 0, k]} | ({"TemporalPositionIdentifier": time} if marked else {}))
            save(image, tmp_path / "in" / "bolus" / f"{time}-{k}.dcm")
    (tmp_path / "in" / "LICENSE").write_text("CC BY 4.0")
    table = listed(tmp_path / "in", tmp_path / "out")
    reasons = ["it is a series with repeated positions", "it is a Siemens mosaic", "it is a contrast T1"]
    assert table["reason"].str.partition(": ")[2].tolist() == reasons and table["study"].nunique() == 1
    assert listed(tmp_path / "out" / "studies.csv", tmp_path / "again")["judged"].tolist() == [False, False, True]


def test_a_last_batch_of_one_slice_does_not_stop_training(tmp_path, phantoms):
    rows = pd.read_csv(phantoms).assign(path=lambda rows: [phantoms.parent / path for path in rows["path"]])
    rows.head(25).assign(split=["train"] * 17 + ["validation"] * 8).to_csv(tmp_path / "t.csv")
    settings = TINY | {"architecture": "mobilenetv4_conv_small", "dataset_dir": tmp_path / "t.csv"}
    assert "Finished epoch 1" in calfuse("train", **settings, output_dir=tmp_path / "run")


@pytest.mark.parametrize(
    "scans, mask, masks",
    [
        (["p1"], "predictions/p1", "predictions"),
        (["p1"], "masks/p1", None),
        (["p1/t1c", "p1/flair"], "p1/segmentation", None),
        (["p1"], "../results/nnUNetTrainer__nnUNetPlans__3d_fullres/fold_0/validation/p1", "../results"),
    ],
)
def test_masks_are_found_where_people_keep_them(tmp_path, trained, scans, mask, masks):
    for name, values in {
        **dict.fromkeys(scans, VALUES),
        mask: MASK,
        "../results/gt_segmentations/p1": 0 * MASK,
    }.items():
        write_scans((tmp_path / "in" / name).parent.resolve(), [name.rpartition("/")[2]], values)
    given = (tmp_path / "in" / masks).resolve() if masks else True
    calfuse("predict", checkpoint=trained, dataset_dir=tmp_path / "in", masks=given, output_dir=tmp_path / "out")
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["volume_ml"].tolist() == [round(MASK.sum() * VOXEL_ML, 2)]


def test_nnunets_copy_of_the_reference_is_never_its_prediction(tmp_path):
    write_scans(tmp_path / "gt_segmentations", ["p1"], MASK)
    with pytest.raises(CalfuseError, match="holds no masks"):
        find_masks(tmp_path)
    assert list(find_masks(tmp_path / "gt_segmentations")) == ["p1"]


def test_a_tables_ids_find_their_files_if_each_has_one(tmp_path):
    write_classes(tmp_path / "images")
    (tmp_path / "t.csv").write_text("image_id,label\n0,no\n1,yes\n")
    found = [entry.path for entry in find_labelled(tmp_path / "t.csv", "all")]
    assert found == [tmp_path / "images/no/0.png", tmp_path / "images/yes/1.png"]
    shutil.copy(found[0], tmp_path / "0.png")
    with pytest.raises(CalfuseError, match="line 2: 0 could be"):
        find_labelled(tmp_path / "t.csv", "all")


def test_a_quoted_cell_may_have_two_lines(tmp_path):
    (tmp_path / "t.csv").write_text('path,reason\na.png,"first\nsecond"\nb.png,\n')
    assert read_table(tmp_path / "t.csv", ["path"], ["reason"])["reason"].tolist() == ["first\nsecond", ""]
    (tmp_path / "t.csv").write_text('path,note\na.png,"open\nb.png,"closed"\n')
    with pytest.raises(CalfuseError, match="line 2 opens a quotation mark"):
        read_table(tmp_path / "t.csv", ["path"])
