"""No guess from a name loses a scan, or joins two people."""

import json
import os
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import Dataset

from calfuse import Classifier
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.dates import in_order
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from commands import refusal
from generated import AFFINE, enhanced, lesion_stack, save, write_nifti, write_series

(TUMOR, MASK), FREE = lesion_stack(), lesion_stack((), 1)[0]


@pytest.fixture(scope="module")
def verdicts(outliner):
    return Classifier.load(outliner).predict_scans


def write(folder, **stacks):
    for name, stack in stacks.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_nifti(folder / f"{name}.nii.gz", stack)
    return folder


def identities(source):
    return [study.acquisitions[0].identity for study in find_studies(find_unlabelled(source))]


@pytest.mark.parametrize(
    "free, tumor",
    [
        ("101_20230105_T1_post", "102_20230311_T1_post"),
        ("1_Aa_T1_gd", "2_Bb_T1_gd"),
        ("P01_T1_T1c", "P01_T2_T1c"),
        ("sub-1_visit1_T1c", "sub-1_visit2_T1c"),
        ("sub-1/before/sub-1_T1w", "sub-1/later/sub-1_T1w"),
        ("P01_t1c", "P02_seg_study_t1c"),
    ],
)
def test_scans_whose_names_differ_in_more_than_the_kind_each_get_a_verdict(tmp_path, verdicts, free, tumor):
    assert verdicts(write(tmp_path, **{free: FREE, tumor: TUMOR}))["prediction"].tolist() == ["no_tumor", "glioma"]


@pytest.mark.parametrize(
    "free, tumor",
    [
        ("sub-1_ce-native_T1w", "sub-1_ce-post_T1w"),
        ("sub-1_ce-a_T1w", "sub-1_ce-b_T1w"),
        ("sub-1_ce-gad_part-imag_T1w", "sub-1_ce-gad_part-mag_T1w"),
        ("sub-1_T1w", "sub-1_stealth"),
        ("P01_T1_post", "P01_T1_pre"),
    ],
)
def test_of_one_studys_files_the_one_that_shows_the_tumor_is_judged(tmp_path, verdicts, free, tumor):
    table = verdicts(write(tmp_path, **{free: FREE, tumor: TUMOR}))
    assert table[["series", "prediction"]].to_numpy().tolist() == [[tumor, "glioma"]]


@pytest.mark.parametrize("free, tumor", [("AX T1", "STEALTH"), ("t1_vibe_dixon_gd_F", "t1_vibe_dixon_gd_W")])
def test_of_one_studys_series_the_one_that_shows_the_tumor_is_judged(tmp_path, verdicts, free, tumor):
    write_series(tmp_path / "1", FREE, SeriesDescription=free)
    write_series(tmp_path / "2", TUMOR, SeriesDescription=tumor)
    assert verdicts(tmp_path)[["series", "prediction"]].to_numpy().tolist() == [[tumor, "glioma"]]


@pytest.mark.parametrize("lost, deferred", [("ce-gad_T1w", True), ("T2w", False)])
def test_a_dangling_link_defers_its_study_if_it_could_be_the_contrast_t1(tmp_path, verdicts, lost, deferred):
    (write(tmp_path, **{"sub-1_T1w": FREE}) / f"sub-1_{lost}.nii.gz").symlink_to(".git/annex/objects/gone")
    (row,) = verdicts(tmp_path).dropna(subset="prediction").itertuples()
    assert row.defer or not deferred
    assert ("could not be read" in row.reason) == deferred


def test_a_lost_dicom_series_defers_the_study_around_it(tmp_path, verdicts):
    write_series(tmp_path / "plain", FREE, SeriesDescription="T1")
    for path in write_series(tmp_path / "other", TUMOR[:2], SeriesDescription="T1 +C"):
        path.write_bytes(b"")
    (row,) = verdicts(tmp_path).dropna(subset="prediction").itertuples()
    assert row.defer and "could not be read" in row.reason


@pytest.mark.parametrize(
    "names, patients",
    [
        ("siteA/P01/t1c siteA/P02/t1c", ["P01", "P02"]),
        ("site1/P01/t1c site1/P02/t1c", ["site1/P01", "site1/P02"]),
        ("north/P01_t1c south/P01_t1c", ["north/P01", "south/P01"]),
        ("export/jones export/smith", ["export/jones", "export/smith"]),
        ("baseline/P01_t1c followup/P01_t1c", ["P01", "P01"]),
        ("P01/2023-01-05/t1c P01/2024-01-05/t1c", ["P01", "P01"]),
    ],
)
def test_a_guessed_patient_is_never_two_people(tmp_path, names, patients):
    found = [one.patient for one in identities(write(tmp_path, **dict.fromkeys(names.split(), FREE)))]
    assert [one.value for one in found] == patients and all(one.guessed for one in found)


def test_a_public_sets_visits_are_one_patient_also_in_training(tmp_path):
    for case in ("BraTS-GLI-00005-100", "BraTS-GLI-00005-101"):
        write(tmp_path / case, **{f"{case}-t1c": TUMOR, f"{case}-seg": MASK})
    found = [(one.patient.value, one.patient.guessed, one.visit.value) for one in identities(tmp_path)]
    assert found == [("BraTS-GLI-00005", False, "100"), ("BraTS-GLI-00005", False, "101")]
    assert set(load_slices(find_labelled(tmp_path, "all"), 8, absent="no_tumor").table["patient"]) == {
        "BraTS-GLI-00005"
    }


@pytest.mark.parametrize("other, label", [("UPENN-GBM-00307_11", "glioma"), ("local7", "tumor")])
def test_cases_of_two_sets_in_one_folder_have_one_class(tmp_path, other, label):
    write(tmp_path, **{"BraTS2021_00001_t1ce": TUMOR, "BraTS2021_00001_seg": MASK})
    entries = find_labelled(write(tmp_path, **{f"{other}_T1GD": TUMOR, f"{other}_segm": MASK}), "all")
    assert [(entry.label, len(entry.masks)) for entry in entries] == [(label, 1)] * 2


@pytest.mark.parametrize("header", ["date", "Date", "Study Date"])
def test_a_tables_date_is_used_however_its_header_is_written(tmp_path, header):
    (write(tmp_path, a=FREE) / "t.csv").write_text(f"path,{header}\na.nii.gz,2023/01/05")
    assert identities(tmp_path / "t.csv")[0].date.value == "2023-01-05"


def test_a_side_file_outranks_a_files_name(tmp_path):
    (write(tmp_path, P01_pre_T2=FREE) / "P01_pre_T2.json").write_text(json.dumps({"SeriesDescription": "T1 gd"}))
    (kind,) = (one.sequence for one in identities(tmp_path))
    assert (kind.value, kind.guessed) == ("contrast T1", False)


@pytest.mark.parametrize(
    "dates, labels, order",
    [
        (["2024-02-01", "2023-12-01"], ["a", "b"], [1, 0]),
        (["", ""], ["week10", "week2"], [1, 0]),
        (["2024-02-01", "2024-02-01"], ["2", "1"], [1, 0]),
        (["", ""], ["6mo", "1yr"], None),
        (["", ""], ["1y6m", "2y0m"], None),
        (["01/02/2024", "02/01/2024"], ["", ""], None),
    ],
)
def test_visits_are_ordered_by_their_dates_or_by_one_number(dates, labels, order):
    assert in_order(dates, labels) == order


def test_of_magnitude_and_phase_frames_the_magnitude_is_judged(tmp_path, verdicts):
    dataset = enhanced([*FREE, *TUMOR], [*range(0, 165, 15)] * 2)
    for number, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame.MRImageFrameTypeSequence = [Dataset()]
        frame.MRImageFrameTypeSequence[0].ComplexImageComponent = "PHASE" if number < 11 else "MAGNITUDE"
    assert verdicts(save(dataset, tmp_path / "a.dcm"))["prediction"].tolist() == ["glioma"]


def test_a_bids_sets_derivatives_and_sources_are_no_studies_unless_they_are_named(tmp_path, verdicts):
    write(tmp_path, **{"sub-1/anat/sub-1_T1w": FREE, "derivatives/freesurfer/sub-1/mri/T1": FREE})
    write_series(tmp_path / "sourcedata" / "sub-1", FREE)
    assert verdicts(tmp_path)["series"].tolist() == ["sub-1_T1w"] and len(verdicts(tmp_path / "sourcedata")) == 1


def test_a_zipped_export_is_told_to_be_unzipped(tmp_path, outliner):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("IM1", "")
    assert "Unzip it" in refusal(
        "predict", checkpoint=outliner, dataset_dir=tmp_path / "export.zip", output_dir=tmp_path / "o"
    )


def test_a_nrrd_under_a_latin_1_name_costs_only_its_own_row(tmp_path, verdicts):
    SimpleITK.WriteImage(SimpleITK.ReadImage(write(tmp_path, a=TUMOR) / "a.nii.gz"), tmp_path / "b.nrrd")
    os.renames(tmp_path / "b.nrrd", tmp_path / os.fsdecode(b"donn\xe9es") / "b.nrrd")
    table = verdicts(tmp_path)
    assert table["prediction"][0] == "glioma" and "not UTF-8" in table["reason"][1]


@pytest.mark.parametrize("air", [np.nan, 0])
def test_blanked_air_is_the_darkest_value(tmp_path, air):
    head = TUMOR > 0
    scores = TUMOR if np.isnan(air) else (TUMOR - np.median(TUMOR[head]) + 0.5) / TUMOR[head].std()
    nibabel.save(nibabel.Nifti1Image(np.where(head, scores, air).T, AFFINE), tmp_path / "a.nii")
    voxels = read_scan(tmp_path / "a.nii").voxels.T
    assert (voxels[~head] == (0 if np.isnan(air) else voxels[head].min())).all()
