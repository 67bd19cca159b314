"""Time and peak memory of `audit`, and of `train` for one epoch, on ever larger sets of generated phantoms."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from calfuse.phantoms import CLASSES, phantom

# A real network at a small size, so that what grows with the data is not hidden behind the steps.
TRAIN = "--architecture fusion_cnn_only --pretrained false --image_size 64 --epochs 1"


def write_set(folder: Path, count: int) -> Path:
    """A table of the first `count` phantoms, ten to a patient."""
    rows = ["path,label,patient"]
    for k in range(count):
        label = CLASSES[k // 10 % 4]
        if not (folder / f"{k}.jpg").exists():
            Image.fromarray(phantom(label, k, size=128)).save(folder / f"{k}.jpg")
        rows.append(f"{k}.jpg,{label},P{k // 10}")
    (folder / f"{count}.csv").write_text("\n".join(rows))
    return folder / f"{count}.csv"


def measure(*words: object, program: tuple[str, str] = ("-m", "calfuse")) -> str:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *program, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {child.args!r}")
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:6.1f} s {busy:6.1f} s of CPU {usage.ru_maxrss * 1024 / 1e9:5.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audit", type=int, nargs="*", default=[7000, 70000], help="Sizes to audit.")
    parser.add_argument("--train", type=int, nargs="*", default=[6000, 60000], help="Sizes to train on.")
    parser.add_argument("--precision", default="float32", help="For training.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for command, settings in (("audit", ""), ("train", f"{TRAIN} --precision {arguments.precision}")):
            for count in getattr(arguments, command):
                data, output = write_set(Path(work), count), Path(work, f"{command}-{count}")
                result = measure(command, "--dataset_dir", data, "--output_dir", output, *settings.split())
                print(f"{command} {count:7,} slices {result}", flush=True)


if __name__ == "__main__":
    main()
