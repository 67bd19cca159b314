"""Generated files in the medical formats."""

import nibabel
import numpy as np
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage, generate_uid

from calfuse.datasets.phantoms import phantom
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import to_8_bit

AXIAL = [1, 0, 0, 0, 1, 0]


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
    dataset.set_pixel_data(np.ascontiguousarray(values), photometric, 8 * values.itemsize)
    dataset.update(attributes)
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, slices, **attributes):
    """The files' names run against their positions. Returns the files from the lowest slice up."""
    common = {"SeriesInstanceUID": generate_uid(), "ImageOrientationPatient": AXIAL, **attributes}
    return [
        save(dicom(values, ImagePositionPatient=[0, 0, 5 * k], **common), folder / f"IM{len(slices) - k}")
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
        SharedFunctionalGroupsSequence=[item(PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)])],
        PerFrameFunctionalGroupsSequence=[
            item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])]) for height in heights
        ],
    )


def write_nifti(path, slices):
    """Axial slices, as a radiologist sees them, stored right-anterior-superior."""
    nibabel.save(nibabel.Nifti1Image(np.stack(slices)[:, ::-1, ::-1].T, np.diag([1, 1, 5, 1])), path)
    return path
