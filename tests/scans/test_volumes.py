import itertools

import imagecodecs
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000Lossless, JPEGExtended12Bit, JPEGLosslessSV1, JPEGLSLossless, RLELossless
from scipy.spatial.transform import Rotation

from calfuse import CalfuseError
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.sources import find_unlabelled
from generated import asymmetric, dicom, enhanced, grey_slices, save, write_nifti, write_series

GREY = asymmetric()
DEEP = GREY.astype(np.uint16) * 13 + 100
STACK = [asymmetric(k) for k in range(3)]


def compressed(syntax):
    dataset = dicom(DEEP)
    dataset.compress(syntax)
    return dataset


def jpeg(values, syntax, encode):
    dataset = dicom(values)
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([encode(values.view(np.uint16))]), syntax
    return dataset


DICOMS = {
    "lossless jpeg": lambda: jpeg(DEEP, JPEGLosslessSV1, imagecodecs.ljpeg_encode),
    "signed jpeg-ls": lambda: jpeg(DEEP.astype(np.int16) - 2000, JPEGLSLossless, imagecodecs.jpegls_encode),
    "8-bit": lambda: dicom(GREY),
    "16-bit": lambda: dicom(DEEP),
    "8-bit inverted": lambda: dicom(255 - GREY, "MONOCHROME1"),
    "16-bit inverted": lambda: dicom(4095 - DEEP, "MONOCHROME1"),
    "signed": lambda: dicom(DEEP.astype(np.int16) - 2000),
    "rescaled": lambda: dicom(DEEP, RescaleSlope=2.5, RescaleIntercept=-1024),
    "negative slope": lambda: dicom(4095 - DEEP, RescaleSlope=-1, RescaleIntercept=4095),
    "rgb": lambda: dicom(np.dstack([GREY] * 3), "RGB"),
    "rle": lambda: compressed(RLELossless),
    "jpeg 2000": lambda: compressed(JPEG2000Lossless),
}


@pytest.mark.parametrize("form", DICOMS)
def test_every_dicom_form_gives_the_same_slice(tmp_path, form):
    np.testing.assert_array_equal(grey_slices(save(DICOMS[form](), tmp_path / "a"))[0], GREY)


def test_12_bit_jpeg_is_read(tmp_path):
    dataset = jpeg(DEEP, JPEGExtended12Bit, lambda values: imagecodecs.jpeg8_encode(values, 100, bitspersample=12))
    np.testing.assert_allclose(grey_slices(save(dataset, tmp_path / "a"))[0].astype(int), GREY, atol=1)


# Down and right on a radiologist's screen, with x to the patient's left, y to the back and z to the top.
VIEWS = [([0, 1, 0], [1, 0, 0]), ([0, 0, -1], [1, 0, 0]), ([0, 0, -1], [0, 1, 0])]
TILTS = st.tuples(*[st.floats(-15, 15)] * 3).map(lambda angles: Rotation.from_euler("xyz", angles, degrees=True))


@given(st.sampled_from(VIEWS), st.booleans(), st.sampled_from([1, -1]), st.sampled_from([1, -1]), TILTS)
def test_a_dicom_slice_is_upright_however_it_is_stored(tmp_path, view, swap, vertical, horizontal, tilt):
    values, down, right = (
        GREY[::vertical, ::horizontal],
        vertical * tilt.apply(view[0]),
        horizontal * tilt.apply(view[1]),
    )
    if swap:
        values, down, right = values.T, right, down
    path = save(dicom(values, ImageOrientationPatient=[round(x, 6) for x in (*right, *down)]), tmp_path / "a")
    np.testing.assert_array_equal(grey_slices(path)[0], GREY)


@given(
    st.sampled_from(list(itertools.permutations(range(3)))),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.sampled_from([(5, 1, 1), (1, 5, 1), (1, 1, 5), (1, 1, 1), (1.03, 1, 1)]),
    TILTS,
)
def test_nifti_slices_are_upright_however_the_axes_are_stored(tmp_path, order, flips, spacing, tilt):
    ras = np.random.default_rng(0).integers(256, size=(4, 5, 6), dtype=np.uint8)
    affine = nibabel.affines.from_matvec(tilt.as_matrix() * spacing)
    nibabel.save(nibabel.Nifti1Image(ras, affine).as_reoriented(np.c_[order, flips]), tmp_path / "a.nii")
    lpi = ras[::-1, ::-1, ::-1]
    expected = {0: lpi.transpose(0, 2, 1), 1: lpi.transpose(1, 2, 0), 2: lpi.T[::-1]}[
        spacing.index(5) if 5 in spacing else 2
    ]
    np.testing.assert_array_equal(list(grey_slices(tmp_path / "a.nii").values()), expected)


def test_a_nifti_slice_keeps_its_index_in_the_file(tmp_path):
    stored = np.arange(3, dtype=np.uint8) * np.ones((4, 4, 1), np.uint8)
    nibabel.save(nibabel.Nifti2Image(stored, np.diag([1, 1, -5, 1])), tmp_path / "a.nii.gz")
    slices = grey_slices((tmp_path / "a.nii.gz").rename(tmp_path / "renamed"))
    assert [(number, values[0, 0]) for number, values in slices.items()] == [(2, 2), (1, 1), (0, 0)]


def test_each_slice_of_a_deep_volume_is_scaled_alone(tmp_path):
    slices = grey_slices(write_nifti(tmp_path / "a.nii.gz", [DEEP.astype(np.float32), DEEP * np.float32(4)]))
    np.testing.assert_array_equal(list(slices.values()), [GREY, GREY])


def test_a_series_a_multi_frame_file_and_nifti_agree(tmp_path):
    write_series(tmp_path / "series", STACK)
    save(enhanced(STACK[::-1], heights=[10, 5, 0]), tmp_path / "frames.dcm")
    write_nifti(tmp_path / "a.nii", STACK)
    series, frames, nifti = (
        load_slices(find_unlabelled(tmp_path / name), 64, whole_volumes=True)
        for name in ("series", "frames.dcm", "a.nii")
    )
    assert series.table["slice"].tolist() == nifti.table["slice"].tolist() == [0, 1, 2]
    assert series.table["patient"].tolist() == ["007"] * 3
    np.testing.assert_array_equal(series.pixels([0, 1, 2]), nifti.pixels([0, 1, 2]))
    np.testing.assert_array_equal(frames.pixels([0, 1, 2]), nifti.pixels([0, 1, 2]))


def test_4d_files_are_refused_but_a_single_volume_is_not(tmp_path):
    for volumes in (1, 2):
        nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 3, volumes)), np.eye(4)), tmp_path / f"{volumes}.nii")
    assert len(grey_slices(tmp_path / "1.nii")) == 3
    for path in (tmp_path / "2.nii", save(enhanced(STACK, heights=[0, 5, 0]), tmp_path / "a.dcm")):
        with pytest.raises(CalfuseError, match="is 4D"):
            grey_slices(path)


def test_oversized_volumes_are_refused_from_their_headers(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 600))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    for path in (
        tmp_path / "a.nii",
        save(dicom(GREY, Rows=2000, Columns=2000, NumberOfFrames=600), tmp_path / "a.dcm"),
    ):
        with pytest.raises(CalfuseError, match="400 million voxels"):
            grey_slices(path)


def test_the_clinical_scans_load(real_data):
    found = load_slices(find_unlabelled(real_data / "clinical"), 64, whole_volumes=True)
    assert found.table.groupby("volume", sort=False)["slice"].agg(list).tolist() == [list(range(16)), list(range(25))]
