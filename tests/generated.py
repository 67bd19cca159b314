"""Generated files in the medical formats."""

import nibabel
import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage, generate_uid

from calfuse.scans.formats.reader import read_scan
from calfuse.scans.phantoms import phantom
from calfuse.scans.scan import to_8_bit

AXIAL = [1, 0, 0, 0, 1, 0]
# Voxels of 3 x 3 x 15 mm give the drawn heads a real head's size.
AFFINE, VOXEL_ML = np.diag([3, 3, 15, 1]), 0.135


def asymmetric(number=0):
    """A non-square slice that spans 0..255 and has no symmetry."""
    values = phantom("meningioma", 5, number)[:, 16:112].copy()
    values[0, 0], values[5:15, 70:90] = 0, 255
    return values


def grey_slices(path):
    return {number: to_8_bit(values) for number, values in read_scan(path).slices.items()}


def dicom(values, photometric="MONOCHROME2", **attributes):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.PatientID = MRImageStorage, "MR", "007"
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = "1.2.3", generate_uid()
    dataset.FrameOfReferenceUID, dataset.PixelSpacing, dataset.SliceThickness = "1.2.4", [3, 3], 15
    dataset.set_pixel_data(np.ascontiguousarray(values), photometric, 8 * values.itemsize)
    dataset.update(attributes)
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, slices, heights=None, **attributes):
    """The files' names run against their positions. Returns the files from the lowest slice up."""
    common = {"SeriesInstanceUID": generate_uid(), "ImageOrientationPatient": AXIAL, **attributes}
    return [
        save(
            dicom(values, ImagePositionPatient=[0, 0, heights[k] if heights else 15 * k], **common),
            folder / f"IM{len(slices) - k}",
        )
        for k, values in enumerate(slices)
    ]


def enhanced(frames, heights, orientation=AXIAL):
    def item(**attributes):
        dataset = Dataset()
        dataset.update(attributes)
        return dataset

    return dicom(
        np.stack(frames),
        SOPClassUID=EnhancedMRImageStorage,
        SharedFunctionalGroupsSequence=[
            item(
                PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)],
                PixelMeasuresSequence=[item(PixelSpacing=[3, 3], SliceThickness=15)],
            )
        ],
        PerFrameFunctionalGroupsSequence=[
            item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])]) for height in heights
        ],
    )


def write_nifti(path, slices, affine=AFFINE):
    """Axial slices, as a radiologist sees them, stored right-anterior-superior."""
    nibabel.save(nibabel.Nifti1Image(np.stack(slices)[:, ::-1, ::-1].T, affine), path)
    return path


def head(lesion=None, seed=0, shape=(64, 56)):
    """A slice, and the mask of the bright disc at `lesion` (row, column) if it has one."""
    rows, columns = np.indices(shape)
    random = np.random.default_rng(seed)
    radius = np.hypot((rows - shape[0] / 2) / (0.44 * shape[0]), (columns - shape[1] / 2) / (0.42 * shape[1]))
    values = (radius < 1) * np.where(radius > 0.88, 200, random.normal(90, 8, shape))
    mask = np.hypot(rows - lesion[0], columns - lesion[1]) < 7 if lesion else np.zeros(shape, bool)
    return np.where(mask, random.normal(230, 8, shape), values).clip(0, 255).astype(np.uint8), mask


def lesion_stack(slices=range(4, 8), seed=0, place=(24, 19)):
    """Eleven slices, the last of air, with a lesion towards the front on the patient's right. Also their masks."""
    pairs = [head(place if k in slices else None, 100 * seed + k) for k in range(10)]
    values, masks = (np.stack([*part, 0 * part[0]]) for part in zip(*pairs, strict=True))
    return values, masks.astype(np.uint8)


def write_heads(folder, count, seed=0):
    """Class folders under images/, with masks/ beside them. Every other head has a lesion."""
    random = np.random.default_rng(seed)
    for k in range(count):
        values, mask = head(tuple(random.integers((20, 18), (44, 38))) if k % 2 else None, 1000 * seed + k)
        for kind, pixels in (("images", values), ("masks", mask)):
            place = folder / kind / ("glioma" if k % 2 else "no_tumor") / f"p{seed}{k:03}"
            place.mkdir(parents=True)
            Image.fromarray(pixels).save(place / "slice.png")
    return folder


def write_studies(folder):
    """A hospital export with a tumor, a BIDS subject with none, and a damaged file."""
    tumor, healthy = lesion_stack()[0], lesion_stack((), 1)[0]
    write_series(
        folder / "export" / "1",
        healthy[:2],
        SeriesDescription="3 plane",
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
    )
    write_series(folder / "export" / "2", healthy, SeriesDescription="Ax T1 pre")
    write_series(folder / "export" / "3", tumor, SeriesDescription="Ax T1 +C")
    (anat := folder / "bids" / "sub-02" / "anat").mkdir(parents=True)
    for name, stack in (("FLAIR", tumor), ("T1w", tumor), ("ce-gad_T1w", healthy)):
        write_nifti(anat / f"sub-02_{name}.nii.gz", stack)
    (folder / "cut.nii.gz").write_bytes((anat / "sub-02_T1w.nii.gz").read_bytes()[:2000])
    return folder


def write_visits(folder, visits):
    """One BIDS subject. `visits` gives each session the slices that hold its lesion."""
    for session, lesion in visits.items():
        (anat := folder / "sub-01" / f"ses-{session}" / "anat").mkdir(parents=True)
        write_nifti(anat / f"sub-01_ses-{session}_ce-gad_T1w.nii.gz", lesion_stack(lesion)[0])
    return folder


def resize(grey, size):
    return np.array(Image.fromarray(grey).resize((size, size), Image.Resampling.BILINEAR))
