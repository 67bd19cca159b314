"""From a folder of studies to verdicts and outlines."""

import itertools
import json
import shutil
import subprocess

import highdicom
import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from calfuse import Classifier
from calfuse.datasets import decoding
from calfuse.datasets.entries import Entry
from calfuse.datasets.sources import find_unlabelled
from calfuse.export.outlines import nifti_mask, write_outlines
from calfuse.inference.scans import assess
from calfuse.runs import load_model
from commands import calfuse, refusal
from scans import enhanced, lesion_stack, save, write_nifti, write_series, write_studies

VALUES, MASKS = lesion_stack()
RAS = VALUES[:, ::-1, ::-1].T
TILTS = st.tuples(*[st.floats(-15, 15)] * 3).map(lambda angles: Rotation.from_euler("xyz", angles, degrees=True))


def dice(one, other):
    return 2 * (one * other).sum() / (one.sum() + other.sum())


@pytest.fixture(scope="module")
def model(locator):
    return load_model(locator)


@pytest.fixture(scope="module")
def outline(tmp_path_factory, model):
    """Of the plain scan, in the order of `RAS`."""
    (case,) = assess(model, [Entry(write_nifti(tmp_path_factory.mktemp("plain") / "a.nii", VALUES))])[0].cases
    return np.asarray(nifti_mask(case).dataobj)


@pytest.fixture(scope="module")
def predicted(tmp_path_factory, locator):
    folder = tmp_path_factory.mktemp("predicted")
    calfuse("predict", checkpoint=locator, dataset_dir=write_studies(folder / "in"), output_dir=folder / "out")
    return folder / "out"


def test_each_study_gets_one_verdict_and_a_damaged_scan_only_its_own_row(predicted):
    scans = pd.read_csv(predicted / "scans.csv", dtype={"patient": str}).fillna("")
    columns = "path patient series prediction confidence p_glioma p_no_tumor defer unfamiliar key_slice volume_ml mask"
    assert list(scans)[:12] == columns.split()
    assert scans[["patient", "series", "prediction"]].to_numpy().tolist() == [
        ["sub-02", "sub-02_ce-gad_T1w", "no_tumor"],
        ["007", "Ax T1 +C", "glioma"],
        ["", "", ""],
    ]
    assert scans["key_slice"][1] in range(4, 8) and "cannot be read" in scans["reason"][2]
    mask = nibabel.load(predicted / scans["mask"][1])
    assert scans["volume_ml"][1] == pytest.approx(mask.get_fdata().sum() * 5 / 1000, abs=0.06)
    assert dice(mask.get_fdata(), MASKS.T) > 0.6


def test_what_was_passed_over_is_listed_and_keeps_its_rows(predicted):
    passed = pd.read_csv(predicted / "passed_over.csv")
    assert dict(zip(passed["series"], passed["kind"], strict=True)) == {
        "sub-02_FLAIR": "FLAIR",
        "sub-02_T1w": "T1",
        "Ax T1 pre": "T1",
        "3 plane": "localizer",
    }
    left_out = pd.read_csv(predicted / "predictions.csv")["left_out"].fillna("").str[:11]
    assert left_out.value_counts().to_dict() == {"passed over": 35, "": 20, "no head": 2}


def test_a_setting_chooses_the_series(tmp_path, locator, predicted):
    classifier, studies = Classifier.load(locator), predicted.parent / "in"
    assert classifier.predict_scans(studies, series="flair")["series"].dropna().tolist() == ["sub-02_FLAIR"]
    every = classifier.predict_scans(studies, series="all").set_index("series")
    assert len(every) == 7 and every["unfamiliar"]["3 plane"] and "localizer" in every["reason"]["3 plane"]
    assert "No series matches" in refusal(
        "predict", checkpoint=locator, dataset_dir=studies, output_dir=tmp_path, series="dwi"
    )


@settings(max_examples=12)
@given(st.sampled_from(list(itertools.permutations(range(3)))), st.tuples(*[st.sampled_from([1, -1])] * 3), TILTS)
def test_a_nifti_outline_lands_on_the_same_voxels_however_it_is_stored(tmp_path, model, outline, order, flips, tilt):
    affine = nibabel.affines.from_matvec(tilt.as_matrix() * (1, 1, 5), (3, -20, 7))
    scan, expected = (nibabel.Nifti1Image(one, affine).as_reoriented(np.c_[order, flips]) for one in (RAS, outline))
    nibabel.save(scan, tmp_path / "a.nii")
    found = nifti_mask(assess(model, [Entry(tmp_path / "a.nii")])[0].cases[0])
    assert outline.any() and dice(found.get_fdata(), expected.get_fdata()) > 0.99
    np.testing.assert_allclose(found.affine, scan.affine, atol=1e-4)


@pytest.mark.parametrize("stored", ["turned series", "multi-frame"])
def test_a_dicom_outline_lands_on_the_same_places(tmp_path, model, outline, stored):
    upright = outline.T[:, ::-1, ::-1]
    if stored == "multi-frame":
        dataset = enhanced(VALUES[::-1], heights=range(50, -1, -5))
        files, expected = [save(dataset, tmp_path / "in" / "a.dcm")], upright[::-1]
    else:  # Rows run to the patient's right, and columns to the back.
        files = write_series(tmp_path / "in", VALUES.mT[:, ::-1], ImageOrientationPatient=[0, 1, 0, -1, 0, 0])
        expected = upright.mT[:, ::-1]
    cases = assess(model, find_unlabelled(tmp_path / "in"))[0].cases
    write_outlines(cases, ["glioma", "no_tumor"], tmp_path)
    np.testing.assert_array_equal(
        nibabel.as_closest_canonical(nibabel.load(tmp_path / cases[0].answer["mask"])).dataobj, outline
    )
    seg, uids = (
        highdicom.seg.segread(*tmp_path.glob("dicom/*seg.dcm")),
        [pydicom.dcmread(one).SOPInstanceUID for one in files],
    )
    options = {"combine_segments": True, "ignore_spatial_locations": True, "assert_missing_frames_are_empty": True}
    if stored == "multi-frame":
        found = seg.get_pixels_by_source_frame(uids[0], range(1, 12), **options)
    else:
        found = seg.get_pixels_by_source_instance(uids, **options)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("kind", ["seg", "sr"])
def test_an_independent_validator_finds_no_error(predicted, kind):
    (file,) = predicted.glob(f"dicom/*-{kind}.dcm")
    said = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace").stderr
    assert {"seg": "Segmentation", "sr": "ComprehensiveSR"}[kind] in said.splitlines()
    assert [line for line in said.splitlines() if line.startswith("Error")] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_de_identified_and_japanese_headers_get_their_objects(tmp_path, model):
    odd = {"StudyDate": "***", "PatientBirthDate": "00000000", "PatientSex": "U", "StudyTime": "***"}
    name = "Yamada^Tarou=山田^太郎"
    write_series(
        tmp_path / "in",
        VALUES,
        SpecificCharacterSet=["", "ISO 2022 IR 87"],
        PatientName=name,
        StudyDescription="頭部",
        **odd,
    )
    write_outlines(assess(model, find_unlabelled(tmp_path / "in"))[0].cases, ["glioma", "no_tumor"], tmp_path)
    written = [pydicom.dcmread(file) for file in tmp_path.glob("dicom/*")]
    assert [(one.PatientName, one.StudyDescription, one.StudyDate, one.PatientSex) for one in written] == [
        (name, "頭部", "", "")
    ] * 2


def test_evaluate_scores_by_scan_and_takes_slice_labels_from_the_mask(tmp_path, locator):
    for name, stack in (
        ("a", VALUES),
        ("outline", MASKS),
        ("b", lesion_stack((), 1)[0]),
        ("c", lesion_stack([3], 2)[0]),
    ):
        write_nifti(tmp_path / f"{name}.nii", stack)
    (tmp_path / "t.csv").write_text("path,label,mask\na.nii,glioma,outline.nii\nb.nii,no_tumor,\nc.nii,no_tumor,")
    calfuse("evaluate", checkpoint=locator, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    counts = {name: (one["hits"], one["n"]) for name, one in metrics["by_scan"].items() if name != "dice"}
    assert [counts[name] for name in ("right", "found", "key_slice_in_mask", "false_alarms")] == [
        (3, 3),
        (1, 1),
        (1, 1),
        (0, 2),
    ]
    assert metrics["by_scan"]["dice"] > 0.6 and metrics["peak_in_mask"] == {"n": 4, "share": 1}
    assert metrics["confusion"] == [[4, 0], [1, 28]]


def test_a_volume_is_decoded_once_and_a_page_without_images_names_nobody(tmp_path, locator, monkeypatch):
    reads, read_scan = [], decoding.read_scan
    for module in ("datasets.decoding", "report.pictures"):
        monkeypatch.setattr(f"calfuse.{module}.read_scan", lambda *path: reads.append(path) or read_scan(*path))
    (folder := tmp_path / "MRN4711").mkdir()
    write_nifti(folder / "MRN4711_t1c.nii", VALUES)
    (folder / "MRN4711_broken.nii").write_text("broken")
    for show in (True, False):
        calfuse(
            "predict",
            checkpoint=locator,
            dataset_dir=tmp_path / "MRN4711",
            output_dir=tmp_path / str(show),
            show_images=show,
        )
        texts = [
            file.read_text() for file in (tmp_path / str(show)).rglob("*.*") if file.suffix in (".html", ".js", ".tex")
        ]
        assert any("MRN4711" in text for text in texts) == (tmp_path / str(show) / "cases").exists() == show
    assert len(reads) == 2 * 2
