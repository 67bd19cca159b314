"""Images in folders: loose, in class folders, or in the split folders of a download."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.bids import holds_copies
from calfuse.scans.catalog.entries import Entry, join_series, split_named
from calfuse.scans.catalog.names import with_likely_patients
from calfuse.scans.formats.reader import file_format, voxel_files
from calfuse.scans.masks.pairing import MASK_FOLDERS, MaskFinder

logger = logging.getLogger(__name__)

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir", "icon\r", "$recycle.bin"}
# These endings, and names such as LICENSE.
_SIDE_FILES = re.compile(r"(?i:.*\.(txt|md|csv|tsv|xlsx|json|xml|yaml|pdf|html|bval|bvec))|[A-Z_]+")

# Every command leaves this file in its output folder.
MARKER = ".calfuse"
# Where results for each study go.
STUDY_FOLDERS = ("masks", "whole_masks", "dicom", "cases", "key_slices", "progress")
_OTHER_OUTPUTS = r"figures|tables|tokens|cache|calfuse_classification.*|.*\.(pt|onnx|npz)|events\.out\..*"
OUTPUT_NAMES = re.compile("|".join([*STUDY_FOLDERS, _OTHER_OUTPUTS]))


def files_in(folder: Path) -> list[Entry]:
    """Every file below a folder but the masks, with no labels."""
    paths = list(_walk(folder, (), MaskFinder()))
    entries = with_likely_patients({path: path.relative_to(folder).parts for path in paths}, in_class=False)
    copies = "it holds a BIDS set's own sources or derivatives"
    return join_series([replace(entry, exclusion=copies) if holds_copies(entry.path) else entry for entry in entries])


def labelled_files_in(folder: Path) -> list[Entry]:
    """Files labelled by their class folder, which may lie in a split folder. Files outside any have no label."""
    if splits := _split_folders(folder):
        return [replace(entry, split=split_named(split.name)) for split in splits for entry in _by_class(split)]
    return _by_class(folder)


def _by_class(folder: Path) -> list[Entry]:
    finder, below, labels = MaskFinder(), {}, {}
    for path in _walk(folder, (), finder):
        if holds_copies(path):
            continue
        parts = [part for part in path.relative_to(folder).parts if part.casefold() not in MASK_FOLDERS]
        # BraTS gives each case a folder, whose name its files repeat.
        of_case = len(parts) == 2 and parts[1].startswith(parts[0]) and re.search(r"\d", parts[0])
        labels[path] = parts[0] if len(parts) > 1 and not (of_case and finder.mask_of(path)) else ""
        below[path] = parts[1:] if labels[path] else parts
    below = _without_copies_of_the_set(folder, below, labels)
    entries = with_likely_patients(below, in_class=any(labels.values()))
    entries = [replace(entry, label=labels[entry.path]) for entry in entries]
    # DICOM files put straight into a class folder were chosen one by one; a folder of them is a whole volume.
    runs = groupby(entries, lambda entry: (entry.label, bool(entry.label) and len(below[entry.path]) == 1))
    return [entry for (_, chosen), run in runs for entry in (run if chosen else join_series(list(run)))]


def _without_copies_of_the_set(
    folder: Path, below: dict[Path, list[str]], labels: dict[Path, str]
) -> dict[Path, list[str]]:
    """A folder that holds the other class folders again is no class."""
    classes, filed = set(labels.values()), {(label, path.name) for path, label in labels.items()}
    for label in classes - {""}:
        own = [path for path in below if labels[path] == label]
        inner = {(next((one for one in below[path][:-1] if one in classes - {label}), ""), path.name) for path in own}
        if len(names := {name for name, _ in inner}) > 1 and "" not in names:
            if not inner <= filed:
                raise CalfuseError(
                    f"{folder / label} holds the class folders again, with other files. Move it, or merge them."
                )
            logger.warning("Warning: leaving out %s, which holds a copy of the class folders.", folder / label)
            below = {path: parts for path, parts in below.items() if labels[path] != label}
    return below


def _split_folders(folder: Path) -> list[Path]:
    """The train, validation and test folders, however deep an archive has wrapped them."""
    children = {child.name.casefold(): child for child in _children(folder) if child.is_dir()}
    children = {name: child for name, child in children.items() if name != "masks" or "images" not in children}
    if splits := [child for name, child in children.items() if split_named(name)]:
        for other in (child for child in children.values() if child not in splits):
            logger.warning("Warning: leaving out %s, which is not named as a train, validation or test folder.", other)
        return splits
    if "classification_task" in children:
        return _split_folders(children["classification_task"])
    return _split_folders(*children.values()) if len(children) == 1 else []


def _children(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise CalfuseError(f"Cannot list {folder}: {error.strerror}.") from error
    return [folder / name for name in names if not name.startswith((".", "~$")) and name.casefold() not in _LITTER]


def _walk(folder: Path, above: tuple[Path, ...], masks: MaskFinder) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return
    children = _children(folder)
    if is_output_folder(folder):
        logger.info("Leaving out what calfuse wrote into %s.", folder)
        children = [child for child in children if not OUTPUT_NAMES.fullmatch(child.name)]
    voxels = {path for child in children for path in voxel_files(child)}
    for child in children:
        if child in voxels or masks.is_mask(child):
            continue
        if child.is_dir() and not holds_copies(child):
            yield from _walk(child, (*above, real), masks)
        elif not _SIDE_FILES.fullmatch(child.name) or file_format(child):
            yield child


def is_output_folder(folder: Path) -> bool:
    """A folder with no marker is known by its report's last lines, or by a training run's files."""
    if os.path.exists(folder / MARKER) or all(os.path.exists(folder / name) for name in ("split.csv", "config.yaml")):
        return True
    report = folder / "report.html"
    return os.access(report, os.R_OK) and report.is_file() and b"Made by calfuse" in report.read_bytes()[-300:]
