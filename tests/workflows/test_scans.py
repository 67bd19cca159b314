"""From a folder of studies to verdicts and outlines."""

import itertools
import shutil
import subprocess

import highdicom
import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import LoadImage
from PIL import Image
from scipy.spatial.transform import Rotation

from calfuse import CalfuseError, Classifier
from calfuse.inference.predictor import Predictor
from calfuse.inference.torch_network import TorchNetwork
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.scans.formats import volumes
from commands import calfuse, refusal
from generated import AFFINE, VOXEL_ML, enhanced, lesion_stack, save, write_nifti, write_series, write_studies

VALUES, MASKS = lesion_stack()
RAS = VALUES[:, ::-1, ::-1].T
TILTS = st.tuples(*[st.floats(-15, 15)] * 3).map(lambda angles: Rotation.from_euler("xyz", angles, degrees=True))


def dice(one, other):
    return 2 * (one * other).sum() / (one.sum() + other.sum())


def run(outliner, source, folder, **settings):
    calfuse("predict", checkpoint=outliner, dataset_dir=source, output_dir=folder, show_images=False, **settings)
    return pd.read_csv(folder / "scans.csv", dtype={"patient": str}).fillna("")


@pytest.fixture(scope="module")
def classifier(outliner):
    return Classifier.load(outliner)


@pytest.fixture(scope="module")
def outline(classifier):
    """Of the plain scan, in the order of `RAS`."""
    return classifier.judge(nibabel.Nifti1Image(RAS, AFFINE)).mask


@pytest.fixture(scope="module")
def predicted(tmp_path_factory, outliner):
    folder = tmp_path_factory.mktemp("predicted")
    printed = calfuse(
        "predict", checkpoint=outliner, dataset_dir=write_studies(folder / "in"), output_dir=folder / "out"
    )
    (folder / "printed.txt").write_text(printed)
    return folder / "out"


def test_each_study_gets_one_verdict_and_a_damaged_scan_only_its_own_row(predicted):
    scans = pd.read_csv(predicted / "scans.csv", dtype={"patient": str}).fillna("")
    columns = "path patient series prediction confidence p_glioma p_no_tumor defer unfamiliar key_slice volume_ml mask"
    assert list(scans)[:12] == columns.split()
    assert scans[["patient", "series", "prediction"]].to_numpy().tolist() == [
        ["sub-02", "sub-02_ce-gad_T1w", "no_tumor"],
        ["", "", ""],
        ["007", "Ax T1 +C", "glioma"],
    ]
    assert scans["key_slice"][2] in range(4, 8) and "cannot be read" in scans["reason"][1]
    mask = nibabel.load(predicted / scans["mask"][2])
    assert scans["volume_ml"][2] == pytest.approx(mask.get_fdata().sum() * VOXEL_ML, abs=0.06)
    assert dice(mask.get_fdata(), MASKS.T) > 0.6


def test_what_was_passed_over_is_listed_with_its_reason_and_has_no_rows(predicted):
    passed = pd.read_csv(predicted / "passed_over.csv")
    assert dict(zip(passed["series"], passed["reason"], strict=True)) == {
        "sub-02_FLAIR": "it is FLAIR, and contrast T1 was preferred",
        "sub-02_T1w": "it is T1, and contrast T1 was preferred",
        "Ax T1 pre": "it is T1, and contrast T1 was preferred",
        "3 plane": "it is a localizer",
    }
    left_out = pd.read_csv(predicted / "predictions.csv")["left_out"].fillna("")
    assert left_out.value_counts().to_dict() == {"": 20, "no head": 2}


def test_the_terminal_ends_with_the_verdicts_and_the_two_paths(predicted):
    *_, free, lost, tumor, types, scans, report = (predicted.parent / "printed.txt").read_text().splitlines()
    assert "no tumor seen" in free and "007" in tumor and "1 lesion, right" in tumor and "not read" in lost
    assert "suggested type: glioma" in tumor and " ml" in tumor and types.endswith("may be of another: glioma.")
    assert (scans, report) == (f"Scans: {predicted / 'scans.csv'}", f"Report: {predicted / 'report.html'}")


def test_python_gives_the_commands_table(classifier, predicted):
    ours, theirs = classifier.predict_scans(predicted.parent / "in"), pd.read_csv(predicted / "scans.csv")
    assert list(ours) == list(theirs)
    numbers = ["confidence", "volume_ml", "lesions", "longest_diameter_mm", "key_slice"]
    np.testing.assert_allclose(ours[numbers].astype(float), theirs[numbers], atol=1e-5)


def test_judge_takes_a_path_or_an_image_in_memory_and_asks_an_array_for_its_geometry(tmp_path, classifier, outline):
    path = write_nifti(tmp_path / "a.nii", VALUES)
    images = [path, str(path), nibabel.load(path), SimpleITK.ReadImage(path), LoadImage()(path)]
    for image in [*images, LoadImage(ensure_channel_first=True)(path)]:
        finding = classifier.judge(image)
        assert (finding.prediction, len(finding.lesions), finding.lesions[0].side) == ("glioma", 1, "right")
        assert dice(finding.mask, outline) > 0.99
    for bare in (RAS, torch.zeros(4, 4, 4), MetaTensor(torch.zeros(4, 4, 4))):
        with pytest.raises(CalfuseError, match="has no geometry"):
            classifier.judge(bare)
    for image in (RAS, nibabel.load(path)):
        with pytest.raises(CalfuseError, match="Use judge"):
            classifier.predict(image)


def test_a_lone_picture_is_a_scan_of_one_slice(tmp_path, classifier):
    Image.fromarray(VALUES[5]).save(tmp_path / "a.png")
    finding, row = classifier.judge(tmp_path / "a.png"), classifier.predict(tmp_path / "a.png").iloc[0]
    assert finding.probabilities["glioma"] == pytest.approx(row["p_glioma"], abs=1e-5)
    assert dice(finding.mask[..., 0].T, MASKS[5]) > 0.6 and finding.volume_ml is None


def test_a_folder_of_pictures_takes_the_same_loop_in_batches_and_has_no_patient(
    tmp_path, outliner, classifier, monkeypatch
):
    (folder := tmp_path / "in" / "pictures").mkdir(parents=True)
    for number, values in enumerate(VALUES[:10]):
        Image.fromarray(values).save(folder / f"{number}.jpg", quality=95)
    sizes, outputs = [], Predictor.outputs
    monkeypatch.setattr(Predictor, "outputs", lambda self, grey: sizes.append(len(grey)) or outputs(self, grey))
    scans = run(outliner, tmp_path / "in", tmp_path / "out", batch_size=4)
    assert sizes == [4, 4, 2] and set(scans["patient"]) == {""}
    assert scans["prediction"].tolist() == ["glioma" if mask.any() else "no_tumor" for mask in MASKS[:10]]
    assert dice(np.asarray(Image.open(tmp_path / "out" / scans["mask"][5])), MASKS[5]) > 0.6


def test_a_picture_gets_one_answer_even_where_no_class_has_half_of_the_probability(tmp_path, trained):
    Image.fromarray(VALUES[5]).save(tmp_path / "a.png")
    model, shares = load_model(trained), np.array([0.05, 0.2, 0.4, 0.35])
    own = Classifier(TorchNetwork(model)).predict(tmp_path / "a.png").filter(regex="^p_").to_numpy()[0]
    shifted = model.with_description(class_shifts=np.log(shares / own).tolist())
    split = Classifier(TorchNetwork(shifted))
    finding, row = split.judge(tmp_path / "a.png"), split.predict(tmp_path / "a.png").iloc[0]
    assert (finding.prediction, finding.presence, row["prediction"]) == ("indeterminate", "possible", "no_tumor")
    assert list(finding.probabilities.values()) == pytest.approx(shares, abs=1e-4)


def test_each_lesion_has_its_row_its_number_and_its_segment(tmp_path, outliner):
    values = np.where(lesion_stack(range(2), place=(40, 36))[1], 230, VALUES).astype(np.uint8)
    write_series(tmp_path / "in", values)
    scan = run(outliner, tmp_path / "in", tmp_path / "out").iloc[0]
    lesions, mask = (
        pd.read_csv(tmp_path / "out" / "lesions.csv"),
        nibabel.load(tmp_path / "out" / scan["mask"]).get_fdata(),
    )
    assert lesions[["lesion", "side"]].to_numpy().tolist() == [[1, "right"], [2, "left"]] and scan["lesions"] == 2
    assert (mask[19, 24, 5], mask[36, 40, 1]) == (1, 2)
    assert lesions["volume_ml"].tolist() == pytest.approx([(mask == k).sum() * VOXEL_ML for k in (1, 2)], abs=0.006)
    assert scan["volume_ml"] == pytest.approx(lesions["volume_ml"].sum(), abs=0.011)
    assert highdicom.seg.segread(*tmp_path.glob("out/dicom/*seg.dcm")).number_of_segments == 2


def test_a_setting_chooses_the_series(tmp_path, outliner, classifier, predicted):
    studies = predicted.parent / "in"
    assert classifier.predict_scans(studies, series="flair")["series"].dropna().tolist() == ["sub-02_FLAIR"]
    every = classifier.predict_scans(studies, series="all").set_index("series")
    assert len(every) == 7 and every["unfamiliar"]["3 plane"] and "localizer" in every["reason"]["3 plane"]
    assert "No series matches" in refusal(
        "predict", checkpoint=outliner, dataset_dir=studies, output_dir=tmp_path, series="dwi"
    )


@pytest.mark.integration
@settings(max_examples=12)
@given(st.sampled_from(list(itertools.permutations(range(3)))), st.tuples(*[st.sampled_from([1, -1])] * 3), TILTS)
def test_a_nifti_outline_lands_on_the_same_voxels_however_it_is_stored(
    tmp_path, classifier, outline, order, flips, tilt
):
    affine = nibabel.affines.from_matvec(tilt.as_matrix() * (3, 3, 15), (3, -20, 7))
    scan, expected = (nibabel.Nifti1Image(one, affine).as_reoriented(np.c_[order, flips]) for one in (RAS, outline))
    nibabel.save(scan, tmp_path / "a.nii")
    assert outline.any() and dice(classifier.judge(tmp_path / "a.nii").mask, expected.get_fdata()) > 0.99


@pytest.mark.parametrize("stored", ["turned series", "multi-frame"])
def test_a_dicom_outline_lands_on_the_same_places(tmp_path, outliner, outline, stored):
    upright = outline.T[:, ::-1, ::-1]
    if stored == "multi-frame":
        dataset = enhanced(VALUES[::-1], heights=range(150, -1, -15))
        files, expected = [save(dataset, tmp_path / "in" / "a.dcm")], upright[::-1]
    else:  # Rows run to the patient's right, and columns to the back.
        files = write_series(tmp_path / "in", VALUES.mT[:, ::-1], ImageOrientationPatient=[0, 1, 0, -1, 0, 0])
        expected = upright.mT[:, ::-1]
    mask = tmp_path / run(outliner, tmp_path / "in", tmp_path)["mask"][0]
    np.testing.assert_array_equal(nibabel.as_closest_canonical(nibabel.load(mask)).dataobj, outline)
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
@pytest.mark.parametrize("kind", ["seg", "sr", "verdict"])
def test_an_independent_validator_finds_no_error(predicted, kind):
    (file,) = predicted.glob(f"dicom/*-{kind}.dcm")
    said = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace").stderr
    assert ("Segmentation" if kind == "seg" else "ComprehensiveSR") in said.splitlines()
    assert [line for line in said.splitlines() if line.startswith("Error")] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_de_identified_and_japanese_headers_get_their_objects(tmp_path, outliner):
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
    run(outliner, tmp_path / "in", tmp_path)
    written = [pydicom.dcmread(file) for file in tmp_path.glob("dicom/*")]
    assert [(one.PatientName, one.StudyDescription, one.StudyDate, one.PatientSex) for one in written] == [
        (name, "頭部", "", "")
    ] * 3


def test_only_the_chosen_series_is_decoded_and_only_once(tmp_path, outliner, monkeypatch):
    reads, read = [], volumes._read_nibabel
    monkeypatch.setattr(volumes, "_read_nibabel", lambda path, *rest: reads.append(path) or read(path, *rest))
    (folder := tmp_path / "in").mkdir()
    for name in ("t1c", "t2", "flair"):
        write_nifti(folder / f"p1_{name}.nii", VALUES)
    calfuse("predict", checkpoint=outliner, dataset_dir=folder, output_dir=tmp_path / "out")
    assert [path.name for path in reads if path.parent == folder] == ["p1_t1c.nii"]


@pytest.mark.parametrize("show", [True, False])
def test_names_reach_no_file_name_and_no_page_without_images(tmp_path, outliner, show):
    write_series(tmp_path / "MRN4711" / "a", VALUES, SeriesDescription="MRN4711 T1 \x1b[2J+C", PatientID="MRN4711")
    write_series(tmp_path / "MRN4711" / "b", VALUES, SeriesDescription="MRN4711 T2 \x1b[2J", PatientID="MRN4711")
    (tmp_path / "MRN4711" / "MRN4711_broken.nii").write_text("broken")
    printed = calfuse(
        "predict", checkpoint=outliner, dataset_dir=tmp_path / "MRN4711", output_dir=tmp_path / "out", show_images=show
    )
    files = list((tmp_path / "out").rglob("*.*"))
    pages = "".join(file.read_text() for file in files if file.suffix in (".html", ".js", ".tex"))
    assert (
        ("MRN4711" in pages)
        == (tmp_path / "out" / "cases").exists()
        == (tmp_path / "out" / "key_slices").exists()
        == show
    )
    assert "is not a JPEG" in pages and not any("MRN" in file.name for file in files)
    assert "\x1b" not in printed and "T2 \\x1b[2J" in printed


def test_a_possible_tumor_is_listed_with_where_to_look(tmp_path, outliner):
    model = load_model(outliner)
    strict = model.describe().rule | {"weights": {"bias": -1, "peak": 0.03}}
    save_model(model.with_description(rule=strict), tmp_path / "model.pt")
    scan, out = write_nifti(tmp_path / "a.nii", lesion_stack()[0]), tmp_path / "out"
    assert "possible tumor" in calfuse("predict", checkpoint=tmp_path / "model.pt", dataset_dir=scan, output_dir=out)
    row, first = (pd.read_csv(out / name).iloc[0] for name in ("scans.csv", "candidates.csv"))
    assert (row["presence"], row["prediction"], row["defer"], row["lesions"]) == ("possible", "indeterminate", True, 0)
    assert row[["volume_ml", "whole_ml", "confidence"]].isna().all() and first["probably"] == "glioma"
    assert f"slice {row['key_slice']}, right" in row["reason"] and "%" in row["reason"]
    assert (first["side"], first["key_slice"]) == ("right", row["key_slice"]) and row["key_slice"] in range(4, 8)
    assert (out / "key_slices" / f"{row['study']}-1.png").exists() and "Candidate: right" in (
        out / "report.html"
    ).read_text()
