"""Make the README's picture: the report of `calfuse predict` on generated volumes. It needs Chromium."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from paper import calfuse

from calfuse.datasets.phantoms import phantom


def write_scan(path: Path, label: str, patient: int) -> None:
    """24 slices, with the lesion on the middle eight."""
    slices = [phantom(label if 8 <= k < 16 else "no_tumor", patient, k, size=256).T for k in range(24)]
    nibabel.save(nibabel.Nifti1Image(np.stack(slices, -1), np.diag([-0.9, -0.9, 5, 1])), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--png", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    png = parser.parse_args().png
    with tempfile.TemporaryDirectory() as name:
        scans, output = Path(name, "generated", "phantoms"), Path(name, "output")
        scans.mkdir(parents=True)
        for patient, label in enumerate(("glioma", "meningioma", "no_tumor"), 1):
            write_scan(scans / f"P{patient}.nii.gz", label, patient)
        calfuse("predict", "--dataset_dir", scans, "--output_dir", output)
        flags = ["--headless", "--disable-background-networking", "--hide-scrollbars", "--window-size=1200,1100"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        subprocess.run(["chromium", *flags, f"--screenshot={png}", (output / "report.html").as_uri()], check=True)


if __name__ == "__main__":
    main()
