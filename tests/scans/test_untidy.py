"""Scans as scanners, converters and anonymisers leave them."""

import shutil
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from calfuse import CalfuseError
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from calfuse.scans.formats.dicom_series import find_series
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.sequences import sequence_from_name
from generated import AXIAL, asymmetric, dicom, enhanced, grey_slices, resize, save, write_nifti, write_series

STACK = [asymmetric(k) for k in range(4)]
GREY = STACK[0]
DEEP = GREY.astype(np.int16) * 13
RAS = np.stack(STACK)[:, ::-1, ::-1].T


def loaded(source, **options):
    return load_slices(find_unlabelled(source, **options), 64, whole_volumes=True)


def assert_is_stack(path):
    np.testing.assert_array_equal(list(grey_slices(path).values()), STACK)


@given(
    st.sampled_from(["EchoNumbers", "EchoTime", "TemporalPositionIdentifier", None]),
    st.booleans(),
    st.permutations(range(8)),
)
def test_echoes_and_time_points_make_a_volume_each(tmp_path, marker, interleaved, names):
    files = [[], []]
    for volume in (0, 1):
        for k in range(4):
            header = {"InstanceNumber": 2 * k + volume if interleaved else 4 * volume + k} | (
                {marker: volume + 1} if marker else {}
            )
            image = dicom(
                GREY, SeriesInstanceUID="1.2", ImageOrientationPatient=AXIAL, ImagePositionPatient=[0, 0, k], **header
            )
            files[volume].append(save(image, tmp_path / str(names[4 * volume + k])))
    assert sorted(list(one.files) for one in find_series(sorted(tmp_path.iterdir()))) == sorted(files)


def test_a_localizer_inside_a_series_and_a_second_copy_stay_out(tmp_path):
    files = write_series(tmp_path, STACK, SeriesInstanceUID="1.2")
    shutil.copy(files[1], tmp_path / "IM3 (copy)")
    side = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "ImagePositionPatient": [7, 0, 0]}
    save(dicom(GREY, SeriesInstanceUID="1.2", **side), tmp_path / "IM0")
    assert [list(one.files) for one in find_series(sorted(tmp_path.iterdir()))] == [[tmp_path / "IM0"], files]


def test_a_mosaic_is_refused_by_name(tmp_path):
    with pytest.raises(CalfuseError, match="Siemens mosaic"):
        read_scan(save(dicom(GREY, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"]), tmp_path / "a"))


@pytest.mark.parametrize(
    "harm, message",
    [
        (lambda files: shutil.copy(files[0], files[0].with_name("copy")), None),
        (lambda files: files[0].write_bytes(files[0].read_bytes()[:-99]), None),
        (lambda files: files[0].write_bytes(files[0].read_bytes()[:200]), "IM4 is damaged"),
        (lambda files: files[0].write_bytes(b""), "IM4 is damaged"),
        (lambda files: files[1].unlink(), "a slice is missing"),
    ],
)
def test_a_slice_number_leads_to_its_image_or_to_a_message(tmp_path, harm, message):
    harm(write_series(tmp_path / "series", STACK))
    (tmp_path / "t.csv").write_text("path,label,slice\nseries,x,2")
    if message:
        with pytest.raises(CalfuseError, match=message):
            find_labelled(tmp_path / "t.csv", "all")
    else:
        np.testing.assert_array_equal(
            load_slices(find_labelled(tmp_path / "t.csv", "all"), 64).pixels([0])[0], resize(STACK[2], 64)
        )


def test_a_frame_of_4d_data_is_named_by_a_setting_or_a_column(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.stack([0 * RAS, RAS], -1), np.diag([1, 1, 5, 1])), tmp_path / "a.nii.gz")
    save(
        enhanced([one for grey in STACK for one in (0 * grey, grey)], np.repeat(range(4), 2).tolist()),
        tmp_path / "a.dcm",
    )
    (tmp_path / "t.csv").write_text("path,frame\na.nii.gz,1\na.nii.gz,0")
    expected = [resize(grey, 64) for grey in STACK]
    for name in ("a.nii.gz", "a.dcm"):
        np.testing.assert_array_equal(loaded(tmp_path / name, frame=1).pixels(range(4)), expected)
        with pytest.raises(CalfuseError, match="name one from 0 to 1"):
            loaded(tmp_path / name, frame=2)
    both = loaded(tmp_path / "t.csv")
    np.testing.assert_array_equal(both.pixels(range(8)), [*expected, *np.zeros_like(expected)])
    assert both.table["volume"].nunique() == 2


@pytest.mark.parametrize(
    "dataset",
    [
        dicom(4000 - DEEP, PresentationLUTShape="INVERSE"),
        dicom(4000 - DEEP, "MONOCHROME1", PresentationLUTShape="INVERSE"),
        dicom(
            np.where(GREY == 0, np.indices(GREY.shape)[0] % 2 * -2000, DEEP).astype(np.int16), PixelPaddingValue=-2000
        ),
    ],
    ids=["inverse", "inverse, said twice", "padding"],
)
def test_inversion_and_padding_give_the_clean_slice(tmp_path, dataset):
    np.testing.assert_array_equal(grey_slices(save(dataset, tmp_path / "a"))[0], GREY)


def test_an_empty_sform_gives_way_to_the_qform(tmp_path):
    header = nibabel.Nifti1Image(RAS, np.diag([1, 1, 5, 1])).as_reoriented([[2, 1], [1, -1], [0, 1]]).header.copy()
    image = nibabel.Nifti1Image(RAS[:, ::-1].T, None, header)
    image.header.set_qform(header.get_sform(), 1)
    image.header["srow_x"] = image.header["srow_y"] = image.header["srow_z"] = 0
    nibabel.save(image, tmp_path / "a.nii")
    assert_is_stack(tmp_path / "a.nii")


def test_a_volume_with_no_orientation_is_read_as_nifti_says_and_with_a_warning(tmp_path, caplog):
    image = nibabel.Nifti1Image(RAS, None)
    image.header.set_zooms((1, 1, 5))
    nibabel.save(image, tmp_path / "a.nii")
    assert_is_stack(tmp_path / "a.nii")
    loaded(tmp_path / "a.nii")
    assert "a.nii states no orientation" in caplog.text


def test_dim_info_names_the_slice_axis_for_the_scan_and_its_mask(tmp_path):
    image = nibabel.Nifti1Image(RAS, np.eye(4))
    nibabel.save(nibabel.Nifti1Image((RAS > 200).astype(np.uint8), np.eye(4)), tmp_path / "a_mask.nii")
    image.header.set_dim_info(slice=0)
    nibabel.save(image, tmp_path / "a.nii")
    slices = load_slices(find_labelled(tmp_path, "all"), 8, absent="no_tumor")
    assert slices.field("area").tolist() == (RAS > 200).sum((1, 2))[::-1].tolist()


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.hdr", "analyze.hdr"])
def test_other_volume_formats_give_the_same_slices(tmp_path, name):
    (folder := tmp_path / "in").mkdir()
    if name == "analyze.hdr":
        nibabel.AnalyzeImage(RAS[::-1], np.diag([-1, 1, 5, 1])).to_filename(folder / name)
    else:
        SimpleITK.WriteImage(SimpleITK.ReadImage(write_nifti(tmp_path / "a.nii", STACK)), folder / name)
    assert_is_stack(folder / name)
    assert [entry.path.name for entry in find_unlabelled(folder)] == [name]


def test_volumes_with_the_same_header_are_not_the_same_file(tmp_path):
    for k in (0, 1):
        nibabel.AnalyzeImage(RAS + k, np.eye(4)).to_filename(tmp_path / f"{k}.hdr")
    assert loaded(tmp_path).table["digest"].nunique() == 2


@pytest.mark.parametrize(
    "name, kind",
    [
        ("t1_mprage_sag_post", "contrast T1"),
        ("AX T1 FLAIR", "T1"),
        ("T1 pre-contrast", "T1"),
        ("BraTS_001_t1ce.nii.gz", "contrast T1"),
        ("t2_tirm_tra_dark-fluid", "FLAIR"),
        ("ep2d_diff_ADC", "diffusion"),
        ("sub-01_T2w.nii", "T2"),
        ("AAHead_Scout", "localizer"),
        ("project12_location.nii", ""),
        ("T1001.nii", ""),
    ],
)
def test_a_name_gives_the_kind(name, kind):
    assert sequence_from_name(name) == kind


def test_headers_and_pixels_give_the_sequence(tmp_path):
    save(dicom(GREY, Modality="CT"), tmp_path / "1")
    save(dicom(GREY, EchoTime=100, RepetitionTime=9000, InversionTime=2500), tmp_path / "2")
    save(dicom(GREY, EchoTime=10, RepetitionTime=500, ContrastBolusAgent="Gadovist"), tmp_path / "3")
    Image.fromarray(GREY > 100).save(tmp_path / "4.png")
    Image.fromarray(np.dstack([GREY, 0 * GREY, GREY])).save(tmp_path / "5.png")
    Image.fromarray(np.dstack([GREY] * 3)).save(tmp_path / "6.png")
    assert loaded(tmp_path).table["_sequence"].tolist() == ["CT", "FLAIR", "contrast T1", "mask", "screenshot", ""]


def test_every_sound_image_among_pydicoms_own_files_is_read():
    refused = set()
    with warnings.catch_warnings(action="ignore"):
        for path in sorted(Path(pydicom.__file__).with_name("data").glob("test_files/*.dcm")):
            header = pydicom.dcmread(path, force=True)
            if "PixelData" in header and "Rows" in header:
                try:
                    assert next(iter(read_scan(path).slices.values())).size == header.Rows * header.Columns
                except CalfuseError:
                    refused.add(path.name)
    # pydicom keeps these three for being broken: in the frame count, the code stream and the length.
    assert refused == {"badVR.dcm", "JPEG2000-embedded-sequence-delimiter.dcm", "MR_truncated.dcm"}
