"""Which files are masks, and which image each belongs to."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calfuse.errors import CalfuseError
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import Scan

# By slice number.
Mask = dict[int, np.ndarray]

# The class of a slice whose mask is all that is known of it. class_map renames it.
OUTLINED = "tumor"
MASK_FOLDERS = {"images": "masks", "scans": "masks", "imagestr": "labelstr", "imagests": "labelsts"}
_ENDINGS = ("_mask", "_seg", "-mask", "-seg")


def binary(mask: np.ndarray) -> np.ndarray:
    """Any label but 0. A mask drawn in white may carry faint traces of JPEG compression, which do not count."""
    return mask > (15 if mask.max() > 127 else 0)


def read_masks(path: Path, scans: Sequence[Scan]) -> list[Mask]:
    """One file's mask, shared out over the files of a volume. Both list their slices by position."""
    try:
        mask = read_scan(path)
    except CalfuseError as error:
        raise CalfuseError(f"has a mask, {path}, that {error}") from error
    plane = scans[0].about.plane  # A mask seldom says how its scan was acquired.
    slices = list((mask.grid.recut(mask.slices, plane) if mask.grid and plane else mask.slices).values())
    ours, theirs = ((*one[0].shape, len(one)) for one in ([v for scan in scans for v in scan.slices.values()], slices))
    if ours != theirs:
        raise CalfuseError(f"has the size {ours}, and its mask {path} has {theirs}")
    planes = iter(binary(np.stack(slices)))
    return [{number: next(planes) for number in scan.slices} for scan in scans]


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


@dataclass
class MaskFinder:
    """It lists each folder once."""

    _listings: dict[Path, dict[str, Path]] = field(default_factory=dict)

    def is_mask(self, path: Path) -> bool:
        """A folder of masks beside its images, or a NAME_mask file beside NAME."""
        if os.path.isdir(path):
            siblings = self._listing(path.parent)
            if path.name == "segmentation_task":
                return "classification_task" in siblings
            return any(masks == path.name.casefold() and images in siblings for images, masks in MASK_FOLDERS.items())
        name = stem(path)
        return any(name.endswith(end) and name.removesuffix(end) in self._listing(path.parent) for end in _ENDINGS)

    def mask_of(self, image: Path) -> Path | None:
        name = stem(image)
        marked = [name + ending for ending in _ENDINGS]
        # nnU-Net numbers an image's channels, and not its mask.
        places = [(folder, [name, *marked, re.sub(r"_0000$", "", name)]) for folder in self._mask_folders(image)]
        for folder, names in [(image.parent, marked), *places]:
            if found := next(filter(None, map(self._listing(folder).get, names)), None):
                return found
        return None

    def _mask_folders(self, image: Path) -> list[Path]:
        for above in image.parents:
            if above.name == "classification_task":
                return [above.parent / "segmentation_task" / split / "masks" for split in ("train", "test")]
            if (name := MASK_FOLDERS.get(above.name.casefold())) and (masks := self._listing(above.parent).get(name)):
                return [masks / image.parent.relative_to(above), masks]
        return []

    def _listing(self, folder: Path) -> dict[str, Path]:
        """Files by their stem, and folders by their name in lower case."""
        if folder not in self._listings:
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            children = [child for child in sorted(folder.iterdir()) if child.suffix != ".json"] if readable else []
            self._listings[folder] = {c.name.casefold() if os.path.isdir(c) else stem(c): c for c in children}
        return self._listings[folder]
