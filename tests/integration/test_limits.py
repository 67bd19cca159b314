"""Each limit, in a process whose memory is capped at 4 GB."""

import sys

import nibabel
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from commands import flags, python
from generated import lesion_stack, write_nifti

pytestmark = [pytest.mark.integration, pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")]

READ = """
import resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
from calfuse import CalfuseError
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from calfuse.scans.preprocessing.pipeline import CropToHead, Stretch, Window
from calfuse.scans.preprocessing.pipeline import Pipeline
for path in map(Path, sys.argv[1:]):
    try:
        if path.suffix in (".csv", ".xlsx"):
            print(len(find_labelled(path, "all")))
        else:
            sizes = (64, Pipeline([Window(), CropToHead(), Stretch(64)], 64))[: 1 + (path.suffix != ".nii")]
            print(*{len(load_slices(find_unlabelled(path), size, whole_volumes=True)) for size in sizes})
    except CalfuseError as error:
        print(error)
"""


def read(*paths):
    return python("-c", READ, *paths).stdout.splitlines()


def test_a_slice(tmp_path):
    (tmp_path / "four").mkdir()
    deep = np.add.outer(np.arange(5001), np.arange(5000)).astype(np.uint16)
    Image.fromarray(deep).save(tmp_path / "over.png", compress_level=1)
    for k in range(4):
        Image.fromarray(deep[1:]).save(tmp_path / "four" / f"{k}.tif")
    under, over = read(tmp_path / "four", tmp_path / "over.png")
    assert under == "4" and "limit of 25 megapixels" in over


def test_a_volume(tmp_path):
    def empty(name, depth, dtype):
        header = nibabel.Nifti1Image(np.zeros((1, 1, 1), dtype), np.diag([1, 1, 5, 1])).header
        header.set_data_shape((1000, 1000, depth))
        header.set_data_offset(352)
        with (tmp_path / name).open("wb") as file:
            file.write(header.binaryblock)
            file.truncate(352 + 10**6 * depth * np.dtype(dtype).itemsize)
        return tmp_path / name

    under, long, wide = read(empty("a.nii", 400, "f4"), empty("b.nii", 401, "u1"), empty("c.nii", 201, "f8"))
    assert under == "400" and "400 million voxels" in long and "1.6 GB" in wide


def test_a_table(tmp_path):
    rows = [f"{'scans/' * 9}{k:06}.png,glioma,patient{k // 9:06},north" for k in range(500_000)]
    (tmp_path / "under.csv").write_text("\n".join(["path,label,patient,site", *rows]))
    (tmp_path / "long.csv").write_text("path,label\n" + "a,b\n" * 500_001)
    (tmp_path / "large.csv").write_text("path,label\n" + "a" * 50_000_000)
    book = openpyxl.Workbook()
    book.active.append(["path", "label"])
    book.active["XFD1048576"] = "stray"
    book.save(tmp_path / "stray.xlsx")
    assert (tmp_path / "under.csv").stat().st_size > 45e6
    under, long, large, stray = read(
        *(tmp_path / name for name in ("under.csv", "long.csv", "large.csv", "stray.xlsx"))
    )
    assert under == "500000" and "500,000 rows" in long and "50 MB" in large and "XFD1048576" in stray


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (6_000_000 * 1024,) * 2)
from calfuse.cli import main
sys.exit(main(sys.argv[1:]))
"""


def test_a_scan_too_large_for_the_memory_costs_only_its_own_row(tmp_path):
    (folder := tmp_path / "in").mkdir()
    large = np.zeros((700, 700, 700), np.int16)
    large[100:600, 100:600, 100:600] = np.arange(500, 1000)
    nibabel.save(nibabel.Nifti1Image(large, np.diag([0.3, 0.3, 0.3, 1])), folder / "a_large.nii")
    write_nifti(folder / "b_small.nii", lesion_stack()[0])
    python("-c", CAPPED, "predict", *flags(dataset_dir=folder, output_dir=tmp_path / "out", runtime="torch"))
    large, small = pd.read_csv(tmp_path / "out" / "scans.csv").itertuples()
    assert "needs more memory" in large.reason and small.confidence > 0
