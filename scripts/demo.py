"""`make demo`: train and evaluate on generated phantoms, with no download."""

import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from calfuse.cli import main
from calfuse.scans.phantoms import write_phantoms

NOTE = "Demonstration on generated phantoms, not MRI. These figures say nothing about real scans."


def demo() -> int:
    print(NOTE)
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    source = write_phantoms(folder / "phantoms" / "source", range(160))
    target = write_phantoms(folder / "phantoms" / "target", range(160, 220)).parent
    # Leak some mirrored training images into the test set, as the public sets do, for the audit to find.
    for path in sorted(source.parent.glob("*/phantom_00*_0.png")):
        ImageOps.mirror(Image.open(path)).save(target / path.parent.name / f"{path.stem}_mirrored.jpg")
    settings = {"pretrained": False, "image_size": 64, "epochs": 5, "validation_fraction": 0.2, "learning_rate": 3e-4}
    recipe = [f"--{name}={value}" for name, value in settings.items()]
    run, results = str(folder / "run"), str(folder / "evaluation")
    return main(["train", "--dataset_dir", str(source), "--output_dir", run, "--note", NOTE, *recipe]) or main(
        ["evaluate", "--checkpoint", run, "--dataset_dir", str(target), "--output_dir", results]
    )


if __name__ == "__main__":
    raise SystemExit(demo())
