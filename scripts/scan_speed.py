"""Time `predict` from a cold start on generated slices and volumes. Needs Linux or macOS."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scale import measure

from calfuse.datasets.phantoms import phantom


def write_scans(folder: Path, count: int, side: int, depth: int) -> Path:
    folder.mkdir()
    kinds = [phantom(label, 1, size=side).T.astype(np.int16) * 8 for label in ("no_tumor", "glioma")]
    volume = np.stack([kinds[abs(k - depth / 2) < depth / 8] for k in range(depth)], -1)
    for number in range(count):
        nibabel.save(
            nibabel.Nifti1Image(volume, np.diag([-1, -1, max(1, 150 / depth), 1])), folder / f"{number}.nii.gz"
        )
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        Image.fromarray(phantom("glioma", 1, size=512)).save(work / "slice.png")
        for package in ("torch", "monai"):
            print(f"import {package:15}", measure(program=("-c", f"import {package}")))
        print(
            "one slice             ",
            measure("predict", "--dataset_dir", work / "slice.png", "--output_dir", work / "one"),
        )
        for number, (count, side, depth) in enumerate([(10, 256, 12), (100, 256, 12)]):
            scans = write_scans(work / str(number), count, side, depth)
            print(
                f"{count:3} of {side} x {side} x {depth:3}",
                measure("predict", "--dataset_dir", scans, "--output_dir", work / f"out{number}"),
                flush=True,
            )


if __name__ == "__main__":
    main()
