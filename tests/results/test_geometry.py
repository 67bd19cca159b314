"""A mask lies on its scan in nibabel, SimpleITK and dcmqi alike, and has the same size however the scan is stored."""

import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation

from calfuse import CalfuseError, Classifier
from calfuse.inference.torch_network import TorchNetwork
from calfuse.runs import load_model
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from calfuse.studies.pages.prediction import describe_answer
from calfuse.studies.results.records import records
from calfuse.studies.results.tables import scans_table
from calfuse.studies.results.writing import nifti_mask, write_findings
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import judge_studies
from generated import AXIAL, dicom, enhanced, lesion_stack, save, write_nifti

VALUES, MASKS = lesion_stack()
TURNS = st.tuples(*[st.floats(-20, 20)] * 3).map(
    lambda angles: Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
)
SPACINGS = st.tuples(st.floats(2.7, 3.3), st.floats(2.7, 3.3), st.floats(12, 21))
UNITS = {"mm": 1, "meter": 1000, "micron": 0.001}


@pytest.fixture(scope="module")
def predictor(outliner):
    return ScanPredictor(TorchNetwork(load_model(outliner)))


def predicted(source, predictor, folder):
    """The scan's row, and its mask's path."""
    (study,) = find_studies(find_unlabelled(source))
    scans = write_findings(*judge_studies([study], predictor), predictor.description, folder).scans
    (row,) = records(scans_table(scans, predictor.description.classes))
    return row, folder / row["mask"]


def in_itk(path):
    """The centre of a mask in DICOM's millimetres, and its volume in ml."""
    shapes = SimpleITK.LabelShapeStatisticsImageFilter()
    shapes.Execute(SimpleITK.ReadImage(path) > 0)
    return np.array(shapes.GetCentroid(1)), shapes.GetPhysicalSize(1) / 1000


def in_nibabel(path):
    image = nibabel.load(path)
    return apply_affine(image.affine, np.argwhere(image.get_fdata()).mean(0)) * [-1, -1, 1]


def dcmqi(program, *arguments):
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)


def write_placed(folder, positions, turn=None, spacing=(3, 3), stack=VALUES, **attributes):
    cosines = AXIAL if turn is None else turn[:, :2].T.ravel().round(8).tolist()
    common = {
        "SeriesInstanceUID": generate_uid(),
        "ImageOrientationPatient": cosines,
        "PixelSpacing": np.round(spacing, 6).tolist(),
    }
    for k, position in positions.items():
        dataset = dicom(stack[k], ImagePositionPatient=np.round(position, 5).tolist(), **common | attributes)
        if dataset.SliceThickness is None:
            del dataset.SliceThickness
        save(dataset, folder / str(k))
    return folder


@settings(max_examples=15, phases=[Phase.generate])
@given(
    TURNS,
    SPACINGS,
    st.sampled_from(list(UNITS)),
    st.sampled_from(list(itertools.permutations(range(3)))),
    st.sampled_from([0, 25]),
)
def test_a_nifti_mask_lies_on_its_scan(tmp_path, predictor, turn, spacing, unit, order, qform_apart):
    affine, scale = from_matvec(turn * spacing, (30, -20, 7)), np.diag([*[1 / UNITS[unit]] * 3, 1])
    for name, stack in (("scan", VALUES), ("truth", MASKS)):
        image = nibabel.Nifti1Image(stack[:, ::-1, ::-1].T, scale @ affine).as_reoriented(np.c_[order, (1, -1, 1)])
        image.header.set_qform(from_matvec(np.eye(3), (qform_apart / UNITS[unit], 0, 0)) @ image.affine, 1)
        image.header.set_xyzt_units(unit)
        nibabel.save(image, tmp_path / f"{name}.nii")
    row, mask = predicted(tmp_path / "scan.nii", predictor, tmp_path / "out")
    (centre, millilitres), (true_centre, true_millilitres) = in_itk(mask), in_itk(tmp_path / "truth.nii")
    assert row["prediction"] == "glioma" and row["volume_ml"] == pytest.approx(millilitres, abs=0.01)
    assert np.linalg.norm(centre - true_centre) < 12 and 0.5 < millilitres / true_millilitres < 3
    assert np.linalg.norm(in_nibabel(mask) - in_nibabel(tmp_path / "truth.nii")) * UNITS[unit] < 12


@pytest.mark.parametrize("attributes", [{}, {"SpacingBetweenSlices": 1}, {"SliceThickness": None}])
@settings(max_examples=2)
@given(TURNS, SPACINGS)
def test_a_dicom_mask_lies_on_its_scan(tmp_path_factory, predictor, attributes, turn, spacing):
    folder, origin = tmp_path_factory.mktemp("placed"), np.array([-30, 12, 40])
    write_placed(
        folder / "in", {k: origin + k * spacing[2] * turn[:, 2] for k in range(11)}, turn, spacing[:2], **attributes
    )
    row, mask = predicted(folder / "in", predictor, folder)
    dcmqi(
        "segimage2itkimage",
        "--inputDICOM",
        *folder.glob("dicom/*seg.dcm"),
        "--outputDirectory",
        folder,
        "--prefix",
        "seg",
    )
    (centre, millilitres), (seg_centre, seg_millilitres) = in_itk(mask), in_itk(*folder.glob("seg*.nrrd"))
    assert np.linalg.norm(centre - origin - turn @ ([19 * spacing[1], 24 * spacing[0], 5.5 * spacing[2]])) < 12
    np.testing.assert_allclose([seg_centre, in_nibabel(mask)], [centre, centre], atol=0.05)
    assert [millilitres, seg_millilitres] == pytest.approx([row["volume_ml"]] * 2, abs=0.01)


def test_dcmqi_reads_each_lesions_measures_and_its_segment_from_the_report(tmp_path, predictor):
    row = predicted(write_placed(tmp_path / "in", {k: (0, 0, 15 * k) for k in range(11)}), predictor, tmp_path)[0]
    dcmqi("tid1500reader", "--inputDICOM", *tmp_path.glob("dicom/*sr.dcm"), "--outputMetadata", tmp_path / "sr.json")
    report = json.loads((tmp_path / "sr.json").read_text())
    (group,) = report["Measurements"]  # 3D Slicer expects a segment in every group.
    assert group["Laterality"]["CodeMeaning"].lower() == row["side"] == "right" and group["FindingSite"]
    assert group["segmentationSOPInstanceUID"] == pydicom.dcmread(*tmp_path.glob("dicom/*seg.dcm")).SOPInstanceUID
    values = {item["quantity"]["CodeMeaning"].lower(): float(item["value"]) for item in group["measurementItems"]}
    assert (group["ReferencedSegment"], values["volume"]) == (1, row["volume_ml"])
    assert values["long axis"] == pytest.approx(row["longest_diameter_mm"], abs=0.06)


def test_the_verdict_is_a_report_of_its_own_with_no_place_and_the_flag_is_in_the_segments_name(tmp_path, predictor):
    gapped = write_placed(tmp_path / "in", {k: (0, 0, 15 * k) for k in [0, *range(3, 11)]})
    row = predicted(gapped, predictor, tmp_path)[0]
    seg, verdict = (pydicom.dcmread(*tmp_path.glob(f"dicom/*-{kind}.dcm")) for kind in ("seg", "verdict"))
    items = {one.ConceptNameCodeSequence[0].CodeValue: one for one in verdict.ContentSequence[0].ContentSequence}
    said = [items[name].ConceptCodeSequence[0].CodeMeaning for name in ("PRESENCE", "PREDICTION", "DEFER")]
    assert said == ["tumor", "glioma", "Yes"] and "needs review" in seg.SegmentSequence[0].SegmentLabel
    assert items["P_TUMOR"].MeasuredValueSequence[0].NumericValue == pytest.approx(row["tumor_probability"])
    assert not {"SCOORD", "IMAGE"} & {one.value for one in verdict.iterall() if one.keyword == "ValueType"}


def test_missing_slices_leave_the_mask_in_place_and_are_reported(tmp_path, predictor):
    whole, gapped = (
        predicted(write_placed(tmp_path / name, {k: (0, 0, 15 * k) for k in kept}), predictor, tmp_path / "out")
        for name, kept in (("whole", range(11)), ("gapped", [0, 3, 4, 5, 6, 7, 8, 9, 10]))
    )
    assert gapped[0]["defer"] and "gap of 45 mm" in gapped[0]["reason"] and "gap" not in whole[0]["reason"]
    assert in_itk(gapped[1])[0] == pytest.approx([57, 72, 82.5], abs=9)


def test_unevenly_spaced_slices_keep_their_places(tmp_path):
    heights = [0, 2.5, 5, 9, 13, 17, 21, 25, 29, 33, 37]
    (entry,) = find_unlabelled(write_placed(tmp_path, {k: (0, 0, height) for k, height in enumerate(heights)}))
    scan = entry.series.read()
    places = [apply_affine(scan.grid.affine, [0, 0, k])[2] for k, source in enumerate(scan.sources) if source]
    assert places == pytest.approx(heights, abs=1.25)


def test_a_gantry_tilt_or_a_shear_keeps_the_volume_and_opens_in_itk(tmp_path, predictor):
    plain = predicted(write_nifti(tmp_path / "plain.nii", VALUES), predictor, tmp_path)[0]["volume_ml"]
    write_placed(tmp_path / "tilted", {k: (0, 15 * k * np.tan(np.radians(20)), 15 * k) for k in range(11)})
    sheared = from_matvec([[3, 0, 0], [0, 3, 15 * np.tan(np.radians(25))], [0, 0, 15]])
    nibabel.save(nibabel.Nifti1Image(VALUES[:, ::-1, ::-1].T, sheared), tmp_path / "sheared.nii")
    for name in ("tilted", "sheared.nii"):
        row, mask = predicted(tmp_path / name, predictor, tmp_path)
        assert [row["volume_ml"], in_itk(mask)[1]] == pytest.approx([plain] * 2, abs=0.01)
    np.testing.assert_allclose(nibabel.load(mask).affine, sheared, atol=1e-5)


def test_nrrd_in_centimetres_gives_the_same_size_and_a_mask_that_itk_lays_on_it(tmp_path, outliner):
    image = SimpleITK.ReadImage(write_nifti(tmp_path / "mm.nii", VALUES))
    image.SetSpacing([0.3, 0.3, 1.5])
    SimpleITK.WriteImage(image, path := tmp_path / "cm.nrrd")
    path.write_bytes(
        path.read_bytes().replace(b"\nspace directions", b'\nspace units: "cm" "cm" "cm"\nspace directions', 1)
    )
    plain, finding = (Classifier.load(outliner).judge(one) for one in (tmp_path / "mm.nii", path))
    nibabel.save(nifti_mask(finding.mask, read_scan(path)), tmp_path / "mask.nii")
    assert finding.volume_ml == pytest.approx(plain.volume_ml)
    assert SimpleITK.ReadImage(tmp_path / "mask.nii").GetSpacing() == pytest.approx(image.GetSpacing())


def test_a_size_that_no_unit_explains_is_refused(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, np.diag([0.001, 0.001, 0.005, 1])), tmp_path / "a.nii")
    with pytest.raises(CalfuseError, match="0.064 mm across"):
        read_scan(tmp_path / "a.nii")


def test_enhanced_mr_with_one_sagittal_frame_gives_the_axial_stack_and_its_seg(tmp_path, predictor):
    dataset = enhanced([VALUES[0], *VALUES], heights=[0, *range(0, 165, 15)])
    axial = dataset.SharedFunctionalGroupsSequence[0].pop("PlaneOrientationSequence").value
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        frame.PlaneOrientationSequence = copy.deepcopy(axial)
    sagittal = dataset.PerFrameFunctionalGroupsSequence[0].PlaneOrientationSequence[0]
    sagittal.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
    row, mask = predicted(save(dataset, tmp_path / "in" / "frames.dcm"), predictor, tmp_path)
    assert nibabel.load(mask).shape[2] == 11 and "SEG" not in row["reason"], row["reason"]
    dcmqi("segimage2itkimage", "--inputDICOM", *tmp_path.glob("dicom/*seg.dcm"), "--outputDirectory", tmp_path)
    (centre, millilitres), (seg_centre, seg_millilitres) = in_itk(mask), in_itk(*tmp_path.glob("*.nrrd"))
    np.testing.assert_allclose([*seg_centre, seg_millilitres], [*centre, millilitres], atol=0.05)


def test_a_rescale_slope_is_applied_to_each_slice(tmp_path):
    for k in range(11):
        write_placed(
            tmp_path,
            {k: (0, 0, 15 * k)},
            stack=VALUES.astype("u2") * (1 + k % 2),
            RescaleSlope=1 / (1 + k % 2),
            RescaleIntercept=0,
            SeriesInstanceUID="1.2.9",
        )
    (entry,) = find_unlabelled(tmp_path)
    np.testing.assert_array_equal(entry.series.read().stack, VALUES)


@pytest.mark.parametrize("kind", ["dicom", "nrrd"])
def test_a_scan_with_no_pixel_spacing_gets_no_millilitres_and_the_reason(tmp_path, predictor, kind):
    if kind == "dicom":
        write_placed(tmp_path / "in", {k: (0, 0, 15 * k) for k in range(11)}, PixelSpacing=None)
    else:
        (tmp_path / "in").mkdir()
        header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 56 64 11\nencoding: raw\n\n"
        (tmp_path / "in" / "a.nrrd").write_bytes(header.encode() + VALUES.tobytes())
    (study,) = find_studies(find_unlabelled(tmp_path / "in"))
    (scan,) = write_findings(*judge_studies([study], predictor), predictor.description, tmp_path).scans
    assert scan.verdict.volume_ml is None and scan.verdict.defer and "spacing" in scan.reason()
    assert "ml" not in describe_answer(scan).split()


def test_images_in_memory_get_rows_among_paths_and_a_mask_with_their_geometry(tmp_path, outliner):
    classifier, path = Classifier.load(outliner), write_nifti(tmp_path / "scan.nii", VALUES)
    table = classifier.predict_scans([nibabel.load(path), path, SimpleITK.ReadImage(path)])
    assert table["study"][[0, 2]].tolist() == ["image 0", "image 2"] and table["volume_ml"].nunique() == 1
    assert len(classifier.predict_scans(SimpleITK.ReadImage(path))) == 1
    nibabel.save(classifier.judge(nibabel.load(path)).mask_image, tmp_path / "mask.nii")
    assert in_itk(tmp_path / "mask.nii")[1] == pytest.approx(table["volume_ml"][0], abs=0.01)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii").affine, nibabel.load(path).affine)
