"""Telling calfuse's own output from a user's data, so that it is never read as input."""

import os
import re
from pathlib import Path

# Every command leaves this file in its output folder.
MARKER = ".calfuse"
# Where results for each study go.
STUDY_FOLDERS = ("masks", "whole_masks", "dicom", "cases", "key_slices", "progress")
OUTPUT_NAMES = re.compile(
    "|".join([*STUDY_FOLDERS, r"figures|tables|tokens|cache|calfuse_classification.*|.*\.(pt|npz)|events\.out\..*"])
)


def is_output_folder(folder: Path) -> bool:
    """A folder with no marker is known by its report's last lines, or by a training run's files."""
    if os.path.exists(folder / MARKER) or all(os.path.exists(folder / name) for name in ("split.csv", "config.yaml")):
        return True
    report = folder / "report.html"
    return os.access(report, os.R_OK) and report.is_file() and b"Made by calfuse" in report.read_bytes()[-300:]
