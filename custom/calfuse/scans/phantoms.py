"""Drawn heads with drawn lesions, for the demo, the tests and export checks. They are not MRI."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter

from calfuse.scans.tables import write_table

CLASSES = ("glioma", "meningioma", "no_tumor", "pituitary")


def phantom(label: str, patient: int, number: int = 0, size: int = 128) -> np.ndarray:
    """An 8-bit slice. One patient's slices share their outline and lesion, and differ in texture."""
    own, this = np.random.default_rng([1, patient]), np.random.default_rng([2, patient, number])
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    outline = sum(own.normal(0, 0.025) * np.cos(k * np.arctan2(y, x) + own.uniform(0, 7)) for k in (2, 3, 4))
    radius = np.hypot(x / own.uniform(0.65, 0.8), y / own.uniform(0.8, 0.9)) + outline
    texture = gaussian_filter(this.normal(size=(size, size)), size / 50)
    image = (radius < 0.9) * (0.33 + 0.07 * texture / texture.std()) + 0.45 * ((radius > 0.93) & (radius < 1))

    angle, reach = own.uniform(0, 2 * np.pi), {"glioma": 0.25, "meningioma": 0.45}.get(label, 0.03)
    apart = np.hypot(x - reach * np.cos(angle), y - reach * np.sin(angle)) / own.uniform(0.9, 1.15)
    if label == "glioma":
        image = np.where(apart < 0.2, 0.05, np.where(apart < 0.27, 0.8, image))
    elif label != "no_tumor":
        image = np.where(apart < (0.24 if label == "meningioma" else 0.11), 0.75 if label == "meningioma" else 1, image)
    return (255 * (gaussian_filter(image, size / 150) + this.normal(0, 0.01, image.shape)).clip(0, 1)).astype(np.uint8)


def write_phantoms(folder: Path, patients: range, slices: int = 2) -> Path:
    """Write class folders, with the classes taking turns by patient, and a table of them. Returns the table's path."""
    rows = []
    for patient in patients:
        label = CLASSES[patient % len(CLASSES)]
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(slices):
            path = f"{label}/phantom_{patient:03}_{number}.png"
            Image.fromarray(phantom(label, patient, number)).save(folder / path)
            rows.append((path, label, f"phantom {patient}"))
    write_table(pd.DataFrame(rows, columns=["path", "label", "patient"]), folder / "phantoms.csv")
    return folder / "phantoms.csv"
