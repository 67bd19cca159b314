"""Time `predict` from a cold start on generated slices and volumes. Needs Linux or macOS."""

import argparse
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scale import measure

from calfuse.phantoms import phantom


def write_scans(folder: Path, count: int) -> Path:
    """Of 256 x 256 x 12 voxels, each with a tumor."""
    folder.mkdir()
    free, tumor = (phantom(label, 1, size=256).T.astype(np.int16) * 8 for label in ("no_tumor", "glioma"))
    image = nibabel.Nifti1Image(np.stack([free] * 5 + [tumor] * 3 + [free] * 4, -1), np.diag([-1, -1, 12.5, 1]))
    for number in range(count):
        nibabel.save(image, folder / f"{number}.nii.gz")
    return folder


def predict(source: Path, *settings: str) -> str:
    with tempfile.TemporaryDirectory() as output:
        return measure("predict", "--dataset_dir", source, "--output_dir", output, *settings)


def generated(work: Path) -> None:
    for package in ("torch", "monai"):
        print(f"import {package:12}", measure(program=("-c", f"import {package}")))
    Image.fromarray(phantom("glioma", 1, size=512)).save(work / "slice.png")
    print("one slice          ", predict(work / "slice.png"))
    few, many = write_scans(work / "few", 10), write_scans(work / "many", 100)
    print("10 scans           ", predict(few, "--runtime", "torch"), flush=True)
    print("100 scans          ", predict(many, "--runtime", "torch"), flush=True)
    print("100 scans, OpenVINO", predict(many, "--runtime", "openvino"))


def in_turns(study: Path, checkouts: list[Path], rounds: int) -> None:
    """A shared machine's speed drifts, so each round times every checkout."""
    for _ in range(rounds):
        for checkout in checkouts:
            os.environ["PYTHONPATH"] = str(checkout.resolve() / "custom")
            print(predict(study), checkout, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", type=Path, help="Time this study in place of the generated images.")
    parser.add_argument("--checkouts", type=Path, nargs="+", default=[Path(__file__).parents[1]], help="For a study.")
    parser.add_argument("--rounds", type=int, default=5, help="For a study.")
    arguments = parser.parse_args()
    if arguments.study:
        in_turns(arguments.study, arguments.checkouts, arguments.rounds)
        return
    with tempfile.TemporaryDirectory() as work:
        generated(Path(work))


if __name__ == "__main__":
    main()
