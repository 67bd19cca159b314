"""Exports with poor headers, stray files and tables that a spreadsheet has touched."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom.uid import generate_uid

from calfuse import CalfuseError, Classifier
from calfuse.scans.catalog.dates import in_order
from calfuse.scans.catalog.series_selection import select_series
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from commands import calfuse
from generated import dicom, enhanced, lesion_stack, save, write_nifti, write_series

TUMOR, FREE = lesion_stack()[0], lesion_stack((), 1)[0]


def studies(source):
    return find_studies(find_unlabelled(source))


def judged(source, wanted="auto"):
    selections = (select_series(study.acquisitions, wanted, ["T1"]) for study in studies(source))
    return [[one.name for one in selection.judged] for selection in selections]


def write_anonymised(folder, *names, **attributes):
    """Each series has a study UID of its own, and only its folder's name says what it is."""
    for name in names:
        write_series(folder / name, TUMOR, StudyInstanceUID=generate_uid(), **attributes)
    return folder


def test_one_patients_series_of_one_day_are_one_study_and_their_folders_give_the_sequences(tmp_path):
    write_anonymised(tmp_path, "FLR_2020-01-07", "T1C_2020-01-07", "T1w_2020-01-07", "T1C_2020-02-14", "T2w_2020-02-14")
    write_anonymised(tmp_path, "plan_2020-01-10", Modality="CT")
    assert judged(tmp_path) == [["T1C_2020-01-07"], ["T1C_2020-02-14"], []]
    assert judged(tmp_path, "FLAIR") == [["FLR_2020-01-07"], [], []]
    assert judged(tmp_path, "ct")[2] == ["plan_2020-01-10"]


def test_visits_that_an_anonymiser_gave_one_date_stay_apart(tmp_path):
    write_anonymised(tmp_path, "a", "b", StudyDate="19000101", SeriesDescription="T1 post contrast")
    assert len(studies(tmp_path)) == 2


@pytest.mark.parametrize(
    "folder, attributes, sequence",
    [
        ("T1C", {"SeriesDescription": "T2 tse"}, "T2"),
        ("T1C", {"EchoTime": 100, "RepetitionTime": 4000}, "T2"),
        ("T1C", {"EchoTime": 10, "RepetitionTime": 500}, "contrast T1"),
        ("T1C", {"SeriesDescription": "T1 pre contrast"}, "T1"),
        ("CT_001", {}, ""),
        ("a", {"ScanningSequence": "GR", "SequenceVariant": "MP", "ImageType": ["DERIVED", "PROJECTION IMAGE"]}, "T1"),
    ],
)
def test_a_folders_name_fills_in_only_what_the_header_leaves_open(tmp_path, folder, attributes, sequence):
    (study,) = studies(write_anonymised(tmp_path, folder, **attributes))
    assert study.acquisitions[0].sequence == sequence


def test_files_with_a_study_uid_each_are_one_series_and_get_a_segmentation(tmp_path, outliner):
    for path in write_series(tmp_path / "in", TUMOR):
        dataset = pydicom.dcmread(path)
        dataset.StudyInstanceUID = generate_uid()
        dataset.save_as(path)
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    assert len(pd.read_csv(tmp_path / "out" / "scans.csv")) == 1 and list(tmp_path.glob("out/dicom/*-seg.dcm"))


def test_a_mask_is_never_judged_but_a_scan_that_is_named_like_one_is(tmp_path):
    write_nifti(tmp_path / "a1_tumor_mask.nii", (TUMOR > 200).astype(np.uint8))
    write_nifti(tmp_path / "b2_mask_applied.nii", TUMOR)
    assert judged(tmp_path) == [[], ["b2_mask_applied"]]


def test_a_layouts_name_is_no_patient(tmp_path):
    (folder := tmp_path / "BraTS" / "baseline").mkdir(parents=True)
    for name in ("fla", "t1c"):
        write_nifti(folder / f"{name}.nii", TUMOR)
    (study,) = studies(tmp_path)
    assert [(one.sequence, one.identity.patient.value) for one in study.acquisitions] == [
        ("FLAIR", ""),
        ("contrast T1", ""),
    ]


def test_an_enhanced_series_in_two_files_is_one_volume(tmp_path):
    heights, series = 15 * np.arange(len(TUMOR)), generate_uid()
    for name, part in (("a", np.s_[6:]), ("b", np.s_[:6])):
        dataset = enhanced(TUMOR[part], heights[part].tolist())
        dataset.SeriesInstanceUID = series
        save(dataset, tmp_path / "parts" / name)
    whole = read_scan(save(enhanced(TUMOR, heights.tolist()), tmp_path / "whole"))
    (study,) = studies(tmp_path / "parts")
    (joined,) = (one.series.read() for one in study.acquisitions)
    assert np.array_equal(joined.voxels, whole.voxels) and np.allclose(joined.grid.affine, whole.grid.affine)


@pytest.mark.parametrize("form", ["dicom", "nifti"])
def test_padding_outside_the_field_of_view_is_air(tmp_path, outliner, form):
    def volume_ml(name, values):
        path = tmp_path / name if form == "dicom" else tmp_path / f"{name}.nii"
        (write_series if form == "dicom" else write_nifti)(path, values)
        return Classifier.load(outliner).judge(path).volume_ml

    clean = np.pad(TUMOR, ((0, 0), (12, 12), (12, 12))).astype(np.int16)
    padded = np.pad(TUMOR.astype(np.int16), ((0, 0), (12, 12), (12, 12)), constant_values=-32768)
    assert volume_ml("padded", padded) == pytest.approx(volume_ml("clean", clean), rel=0.02)


def test_a_stray_image_in_a_series_folder_adds_no_verdict(tmp_path):
    write_series(tmp_path, TUMOR)
    Image.fromarray(TUMOR[5]).save(tmp_path / "key.jpg")
    save(dicom(TUMOR[5, ::2, ::2]), tmp_path / "capture")
    save(dicom(TUMOR[5], PatientID="another"), tmp_path / "stranger")
    assert sorted(sum(judged(tmp_path), [])) == sorted([tmp_path.name, "stranger"])


@pytest.mark.parametrize("form", ["dicom", "nifti"])
def test_a_study_with_an_archive_beside_it_is_not_negative(tmp_path, outliner, form):
    write_series(tmp_path / "t1", FREE) if form == "dicom" else write_nifti(tmp_path / "p1_t1.nii", FREE)
    classifier = Classifier.load(outliner)
    assert "could not be read" not in classifier.predict_scans(tmp_path)["reason"][0]
    shutil.make_archive(tmp_path / "export", "zip", write_series(tmp_path.parent / f"{form}-zipped", TUMOR)[0].parent)
    (row,) = classifier.predict_scans(tmp_path).dropna(subset="presence").itertuples()
    assert row.defer and "could not be read" in row.reason


@pytest.fixture
def edited(tmp_path):
    """What is judged once some cells of studies.csv are changed."""
    for name in ("t1", "t1 post contrast", "t2"):
        write_series(tmp_path / "in" / name, TUMOR, SeriesDescription=name)
    calfuse("list", dataset_dir=tmp_path / "in", output_dir=tmp_path)

    def judged_after(**columns):
        pd.read_csv(tmp_path / "studies.csv", dtype=str).assign(**columns).to_csv(tmp_path / "edited.csv", index=False)
        return sum(judged(tmp_path / "edited.csv"), [])

    return judged_after


def test_the_users_table_is_final(edited):
    assert edited() == ["t1 post contrast"]
    assert edited(judged=False) == []
    assert edited(judged=[False, False, True]) == ["t2"]
    assert edited(sequence=["T1", "FLAIR", "T2"]) == ["t1"]
    assert edited(sequence=["T1", "FLAIR", "T2"], judged=False) == []


@pytest.mark.parametrize(
    "cells",
    [
        ["1/7/2020", "2/14/2020"],
        ["07/01/2020", "14/02/2020"],
        ["1/7/20", "2/14/20 0:00"],
        ["07.01.2020", "2020-02-14"],
        ["7-Jan-20", "14-Feb-20"],
    ],
)
def test_dates_are_read_where_their_column_allows_one_reading(tmp_path, cells):
    pd.DataFrame({"path": ["a.nii", "b.nii"], "date": cells}).to_csv(tmp_path / "visits.csv")
    assert [entry.stated.date for entry in find_unlabelled(tmp_path / "visits.csv")] == ["2020-01-07", "2020-02-14"]


def test_dates_with_two_readings_get_a_message(tmp_path, caplog):
    table = pd.DataFrame({"path": ["a.nii", "b.nii"], "date": ["1/7/2020", "2/3/2020"]})
    table.to_csv(tmp_path / "own.csv")
    assert find_unlabelled(tmp_path / "own.csv")[0].stated.date == "1/7/2020" and "day or with the month" in caplog.text
    table.assign(judged=True).to_csv(tmp_path / "studies.csv")
    with pytest.raises(CalfuseError, match="day or with the month"):
        find_unlabelled(tmp_path / "studies.csv")


def test_the_baseline_comes_before_the_numbered_visits():
    assert in_order([""] * 3, ["fu2", "baseline", "fu1"]) == [1, 2, 0]
    assert in_order([""] * 2, ["fu1", "baseline"]) == [1, 0]
    assert in_order([""] * 2, ["preop", "baseline"]) is None
