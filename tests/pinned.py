"""The drawn inputs whose probabilities runs/format_2_probabilities.csv holds, as release 0.2.0 gave them."""

import numpy as np
from PIL import Image

from calfuse.scans.phantoms import CLASSES, phantom
from generated import write_nifti, write_series


def write_pinned_inputs(folder):
    for patient, label in enumerate(CLASSES):
        Image.fromarray(phantom(label, patient)).save(folder / f"{label}.png")
    stack = [phantom("glioma" if 2 <= k < 5 else "no_tumor", 7, k)[:, 8:] for k in range(7)]
    write_nifti(folder / "volume.nii.gz", stack, np.diag([1, 1, 5, 1]))
    write_series(
        folder / "series",
        [values[::-1].astype(np.uint16) * 11 for values in stack],
        range(0, 35, 5),
        PixelSpacing=[1, 1.2],
    )
    return folder
