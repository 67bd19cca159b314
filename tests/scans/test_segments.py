"""Masks as tools save them, and what their values mean."""

import json

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from calfuse import CalfuseError
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.masks.external import with_external_masks
from calfuse.scans.masks.labels import checked_labels, readable_masks, role_of
from calfuse.scans.masks.mask import mask_for
from calfuse.scans.masks.pairing import MaskFinder
from calfuse.studies.results.dicom_images import read_source
from commands import calfuse
from generated import AFFINE, dicom, lesion_stack, save, write_nifti, write_series

VALUES = lesion_stack()[0]
# Three boxes, each inside the last.
WHOLE, CORE, DEAD = (np.zeros(VALUES.shape, bool) for _ in range(3))
WHOLE[2:9, 14:36, 10:30], CORE[3:8, 18:32, 14:26], DEAD[5, 22:28, 17:23] = True, True, True
ENHANCING = CORE & ~DEAD
EXPECTED = {"whole": WHOLE, "core": CORE, "enhancing": ENHANCING}


def graded(dead, edema, enhancing):
    return np.select([DEAD, CORE, WHOLE], [dead, enhancing, edema]).astype(np.uint8)


@pytest.fixture
def scan(tmp_path):
    return read_scan(write_nifti(tmp_path / "scan.nii", VALUES))


def outline(scan, path, labels=()):
    return scan.grid.stack(mask_for(scan, [path], checked_labels(labels, readable_masks([path]))).outline)


NNUNET = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": 3}
DECATHLON = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}


@pytest.mark.parametrize("meaning", EXPECTED)
@pytest.mark.parametrize(
    "name, values, legend",
    [
        ("Brats18_TCIA_1_1_seg", (1, 2, 4), None),
        ("BraTS-GLI-00001-000-seg", (1, 2, 3), None),
        ("BraTS-GLI-00001-000", (1, 2, 3), None),
        ("BraTS-GLI-00001-000", (2, 1, 3), NNUNET),
        ("case", (2, 1, 3), DECATHLON),
    ],
)
def test_a_meaning_is_resolved_for_each_source(tmp_path, scan, meaning, name, values, legend):
    if legend:
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": legend}))
    path = write_nifti(tmp_path / f"{name}.nii", graded(*values))
    np.testing.assert_array_equal(outline(scan, path, meaning), EXPECTED[meaning])


@pytest.mark.parametrize(
    "name, values, labels",
    [
        ("case", (1, 2, 3), "core"),
        ("BraTS-GLI-00001-000", (2, 1, 3), "core"),  # nnU-Net's numbers, under the case's own name.
        ("case", (1, 2, 3), (1, 4)),
        ("case", (2, 1, 3), (1, 4)),
    ],
)
def test_labels_that_would_be_a_guess_are_refused_with_the_values_found(tmp_path, scan, name, values, labels):
    with pytest.raises(CalfuseError, match="the values 1, 2, 3"):
        outline(scan, write_nifti(tmp_path / f"{name}.nii", graded(*values)), labels)


def test_one_mask_may_lack_a_value_that_another_of_its_source_has(tmp_path):
    paths = [write_nifti(tmp_path / f"{k}.nii", graded(1, 2, last)) for k, last in enumerate((1, 4))]
    assert checked_labels((4,), readable_masks(paths)) == (4,)


@pytest.mark.parametrize("white, labels", [(255, (1, 4)), (1, (2, 3)), (255, "core"), (1, "enhancing")])
def test_a_mask_of_yes_and_no_is_taken_as_it_is(tmp_path, scan, white, labels):
    np.testing.assert_array_equal(outline(scan, write_nifti(tmp_path / "m.nii", CORE * np.uint8(white)), labels), CORE)


def test_a_probability_map_in_bytes_is_refused(tmp_path, scan):
    shades = np.random.default_rng(0).integers(256, size=VALUES.shape, dtype=np.uint8)
    with pytest.raises(CalfuseError, match="map of probabilities"):
        outline(scan, write_nifti(tmp_path / "m.nii", shades))


@pytest.mark.parametrize("background", [[], [~WHOLE]])
def test_one_hot_channels_are_numbered_from_the_first_that_is_no_background(tmp_path, scan, background):
    channels = np.stack([*background, WHOLE & ~CORE, CORE])[..., ::-1, ::-1].T
    nibabel.save(nibabel.Nifti1Image(channels.astype("f4"), AFFINE), tmp_path / "m.nii")
    np.testing.assert_array_equal(outline(scan, tmp_path / "m.nii"), WHOLE)
    np.testing.assert_array_equal(outline(scan, tmp_path / "m.nii", (2,)), CORE)


def test_slicers_layers_may_overlap_and_are_known_by_name(tmp_path, scan):
    layers = [SimpleITK.ReadImage(write_nifti(tmp_path / "l.nii", one.astype("u1"))) for one in (WHOLE, CORE)]
    image = SimpleITK.Compose(layers)[20:50, 20:55, 1:10]  # Slicer crops to the segments.
    for number, name in enumerate(["Whole tumor", "Tumor core"]):
        for key, value in {"ID": f"s{number}", "Name": name, "Layer": number, "LabelValue": 1}.items():
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    SimpleITK.WriteImage(image, path := tmp_path / "scan.seg.nrrd")
    assert MaskFinder().mask_of(tmp_path / "scan.nii") == path
    for meaning in ("core", "whole"):
        np.testing.assert_array_equal(outline(scan, path, meaning), EXPECTED[meaning])


def write_seg(files, segments, path, coded=None):
    usual = codes.SCT.Tissue, codes.SCT.Neoplasm
    described = [
        highdicom.seg.SegmentDescription(k, name, *(coded or {}).get(name, usual), "MANUAL")
        for k, name in enumerate(segments, 1)
    ]
    made = [highdicom.UID(), 2, highdicom.UID(), 1, "lab", "tool", "1", "1"]
    pixels = np.stack([*segments.values()], -1)
    highdicom.seg.Segmentation([*map(read_source, files)], pixels, "BINARY", described, *made).save_as(path)
    return path


@pytest.mark.filterwarnings("ignore")
def test_a_dicom_seg_keeps_its_gaps_and_leaves_a_cavity_out(tmp_path):
    files = write_series(tmp_path / "series", VALUES)
    scan, apart = find_unlabelled(tmp_path / "series")[0].series.read(), ENHANCING.copy()
    apart[4:7] = False
    path = write_seg(files, {"Resection cavity": DEAD, "Enhancing tumor": apart}, tmp_path / "seg.dcm")
    mask = mask_for(scan, [path])
    np.testing.assert_array_equal(scan.grid.stack(mask.outline), apart)
    assert [(part.name, round(part.volume_ml / scan.grid.voxel_ml), part.counted) for part in mask.parts] == [
        ("Resection cavity", DEAD.sum(), False),
        ("Enhancing tumor", apart.sum(), True),
    ]
    np.testing.assert_array_equal(outline(scan, write_seg(files, {"Tumor": DEAD}, tmp_path / "one.dcm")), DEAD)


def test_an_rtstruct_gets_the_way_to_convert_it(tmp_path, scan):
    with pytest.raises(CalfuseError, match="RTSTRUCT.*plastimatch"):
        outline(scan, save(dicom(VALUES[0], Modality="RTSTRUCT"), tmp_path / "rt.dcm"))


def test_bids_names_a_tumors_mask_apart_from_the_brains(tmp_path):
    names = ["ce-gad_T1w", "label-tumor_mask", "desc-brain_mask", "space-MNI_label-tumor_mask"]
    paths = [write_nifti(tmp_path / f"sub-1_ses-2_{name}.nii", VALUES) for name in names]
    assert MaskFinder().mask_of(paths[0]) == paths[1]
    assert MaskFinder().mask_of(tmp_path / "sub-1_ses-3_T1w.nii") is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "names, expected",
    [
        (["Brain Mets"], DEAD),
        (["Metastasis in the brainstem"], DEAD),
        (["GTV", "Brainstem"], DEAD),
        (["Segment 1", "Segment 2"], CORE),
        (["Brainstem"], None),
        (["Resection cavity"], None),
        (["GTV", "Parotid"], None),
    ],
)
def test_a_name_leaves_a_label_out_only_if_all_of_it_means_something_else(tmp_path, names, expected):
    files = write_series(tmp_path / "series", VALUES)
    scan = find_unlabelled(tmp_path / "series")[0].series.read()
    path = write_seg(files, dict(zip(names, [DEAD, ENHANCING], strict=False)), tmp_path / "seg.dcm")
    if expected is None:
        with pytest.raises(CalfuseError, match=f"{names[-1]}.*--mask_labels"):
            outline(scan, path)
    np.testing.assert_array_equal(
        outline(scan, path, (1,) if expected is None else ()), DEAD if expected is None else expected
    )


@pytest.mark.parametrize("meaning", EXPECTED)
@pytest.mark.parametrize("folder, values", [("labelsTr", (1, 2, 4)), ("fold_0/validation", (2, 1, 3))])
def test_nnunets_predictions_have_the_values_of_regions_class_order(tmp_path, scan, meaning, folder, values):
    labels = {"background": 0, "whole tumor": [1, 2, 4], "tumor core": [1, 4], "enhancing tumor": 4}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels, "regions_class_order": [1, 2, 3]}))
    (tmp_path / folder).mkdir(parents=True)
    path = write_nifti(tmp_path / folder / "BraTS-GLI-00001-000.nii", graded(*values))
    np.testing.assert_array_equal(outline(scan, path, meaning), EXPECTED[meaning])


def test_bids_names_the_values_of_a_dseg_in_a_table(tmp_path, scan):
    (folder := tmp_path / "sub-1" / "anat").mkdir(parents=True)
    (tmp_path / "dseg.tsv").write_text("index\tname\n5\tNecrosis\n6\tWhite matter\n7\tEnhancing tumor\n")
    path = write_nifti(folder / "sub-1_dseg.nii", graded(5, 6, 7))
    assert MaskFinder().mask_of(write_nifti(folder / "sub-1_T1w.nii", VALUES)) == path
    np.testing.assert_array_equal(outline(scan, path), CORE)


def test_a_name_that_ends_in_gtv_is_a_mask(tmp_path):
    image, mask = write_nifti(tmp_path / "p1_t1c.nii", VALUES), write_nifti(tmp_path / "p1_gtv.nii", CORE.astype("u1"))
    assert [entry.path for entry in find_unlabelled(tmp_path)] == [image] and MaskFinder().mask_of(image) == mask


@pytest.mark.filterwarnings("ignore")
def test_a_dicom_seg_is_placed_by_its_positions_and_only_in_its_own_frame_of_reference(tmp_path):
    values, apart = np.tile(VALUES, (3, 1, 1)), np.zeros((33, *VALUES.shape[1:]), bool)
    apart[[1, 2, 20, 21, 22, 30], 20:30, 20:30] = True
    files = write_series(tmp_path / "series", values, [3.2 * k for k in range(33)], SliceThickness=3)
    scan, path = (
        find_unlabelled(tmp_path / "series")[0].series.read(),
        write_seg(files, {"Tumor": apart}, tmp_path / "s"),
    )
    seg = pydicom.dcmread(path)
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 3
    seg.save_as(path)
    np.testing.assert_array_equal(outline(scan, path), apart)
    seg.FrameOfReferenceUID = "1.2.5"
    seg.save_as(path)
    with pytest.raises(CalfuseError, match="FrameOfReferenceUID"):
        outline(scan, path)


def test_slicers_cropped_mask_may_have_one_slice(tmp_path, scan):
    image = SimpleITK.ReadImage(write_nifti(tmp_path / "l.nii", DEAD.astype("u1")))[20:50, 20:55, 5:6]
    for key, value in {"ID": "s", "Name": "Tumor", "LabelValue": "1"}.items():
        image.SetMetaData(f"Segment0_{key}", value)
    SimpleITK.WriteImage(image, path := tmp_path / "scan.seg.nrrd")
    np.testing.assert_array_equal(outline(scan, path), DEAD)


@pytest.mark.parametrize(
    "name, role",
    [
        ("enhancing core", "enhancing"),
        ("GD-enhancing tumor (ET)", "enhancing"),
        ("non-contrast-enhancing tumor", "necrosis"),
        ("necrotic and non-enhancing tumor core", "necrosis"),
        ("non-enhancing T2 abnormality", "edema"),
        ("surrounding non-enhancing FLAIR hyperintensity", "edema"),
        ("Tumor_Core", "core"),
        ("left frontal glioma 2", "tumor"),
        ("whole brain", "not tumor"),
        ("tumor bed", "unclear"),
        ("core and edema", "unclear"),
        ("Segment_1", ""),
    ],
)
def test_a_name_is_understood_as_a_whole(name, role):
    assert role_of(name) == role


@pytest.mark.parametrize(
    "labels, meaning, expected",
    [
        ({"whole tumor": [1, 2, 3], "edema": 1}, "core", CORE),
        ({"whole tumor": [1, 2, 3], "tumor core": [2, 3]}, "core", CORE),
        ({"whole tumor": [1, 2, 3], "tumor core": [2, 3]}, "enhancing", None),
        ({"whole tumor": [1, 2, 3], "enhancing tumor": 3}, "core", None),
        ({"edema": 1, "tumor bed": 2, "enhancing core": 3}, "whole", None),
    ],
)
def test_a_part_that_the_names_leave_open_gets_a_question(tmp_path, scan, labels, meaning, expected):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    path = write_nifti(tmp_path / "case.nii", graded(2, 1, 3))
    if expected is None:
        with pytest.raises(CalfuseError, match="--mask_labels"):
            outline(scan, path, meaning)
    else:
        np.testing.assert_array_equal(outline(scan, path, meaning), expected)


def test_a_value_of_4_is_a_cavity_only_where_the_case_can_have_one(tmp_path, scan):
    untreated, own, by_a_tool = (
        write_nifti(tmp_path / f"BraTS-GLI-00001-{name}.nii", graded(1, 2, 4)) for name in ("000_seg", "100-seg", "100")
    )
    np.testing.assert_array_equal(outline(scan, untreated, "core"), CORE)
    np.testing.assert_array_equal(outline(scan, own, "core"), DEAD)
    with pytest.raises(CalfuseError, match="enhancing tumor or cavity"):
        outline(scan, by_a_tool, "core")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "code",
    [
        (codes.SCT.AnatomicalStructure, Code("45289007", "SCT", "Parotid gland")),
        (codes.SCT.MorphologicallyAbnormalStructure, Code("2483006", "SCT", "Cavity")),
    ],
)
def test_a_segments_code_leaves_it_out(tmp_path, code):
    files = write_series(tmp_path / "series", VALUES)
    path = write_seg(files, {"Segment 1": DEAD, "Segment 2": ENHANCING}, tmp_path / "seg.dcm", {"Segment 1": code})
    np.testing.assert_array_equal(outline(find_unlabelled(tmp_path / "series")[0].series.read(), path), ENHANCING)


def test_a_tumor_that_monai_label_files_under_anatomy_still_counts(tmp_path):
    files = write_series(tmp_path / "series", VALUES)
    code = codes.SCT.AnatomicalStructure, Code("78961009", "SCT", "glioma")
    path = write_seg(files, {"glioma": ENHANCING}, tmp_path / "seg.dcm", {"glioma": code})
    np.testing.assert_array_equal(outline(find_unlabelled(tmp_path / "series")[0].series.read(), path), ENHANCING)


@pytest.mark.filterwarnings("ignore")
def test_a_label_maps_background_is_its_padding_value(tmp_path):
    files = write_series(tmp_path / "series", VALUES)
    described = [
        highdicom.seg.SegmentDescription(k, "Tumor", codes.SCT.Tissue, codes.SCT.Neoplasm, "MANUAL") for k in (1, 9)
    ]
    made = [highdicom.UID(), 2, highdicom.UID(), 1, "lab", "tool", "1", "1"]
    pixels = np.where(CORE, 1, 9).astype(np.uint8)
    seg = highdicom.seg.Segmentation([*map(read_source, files)], pixels, "LABELMAP", described, *made)
    seg.PixelPaddingValue = 9
    seg.save_as(path := tmp_path / "seg.dcm")
    np.testing.assert_array_equal(outline(find_unlabelled(tmp_path / "series")[0].series.read(), path), CORE)


@pytest.mark.filterwarnings("ignore")
def test_a_tumors_seg_on_another_series_is_taken_and_is_written_back_as_manual(tmp_path, trained):
    for name, description, segments in (("a", "T1 post", {"Ventricles": WHOLE & ~CORE}), ("b", "T2", {"Tumor": CORE})):
        files = write_series(tmp_path / "in" / name, VALUES, SeriesDescription=description)
        write_seg(files, segments, tmp_path / "in" / f"{name}.dcm")
    (study,) = with_external_masks(find_studies(find_unlabelled(tmp_path / "in")), True, tmp_path / "in", None, None)
    assert {one.entry.masks for one in study.acquisitions} == {(tmp_path / "in" / "b.dcm",)}
    calfuse("predict", checkpoint=trained, dataset_dir=tmp_path / "in", masks=True, output_dir=tmp_path / "out")
    (segment,) = pydicom.dcmread(next(tmp_path.glob("out/dicom/*-seg.dcm"))).SegmentSequence
    assert segment.SegmentAlgorithmType == "MANUAL" and len(segment.RecommendedDisplayCIELabValue) == 3
