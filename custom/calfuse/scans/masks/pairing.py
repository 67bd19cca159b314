"""Which files are masks, and which image each belongs to."""

import os
import re
from functools import cache
from pathlib import Path

from calfuse.scans.catalog.bids import is_lesion_mask, outlines
from calfuse.scans.formats.reader import file_format
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.sequences import sequence_from_name

# The class of a slice whose mask is all that is known of it. class_map renames it.
UNTYPED_TUMOR = "tumor"
MASK_FOLDERS = {"images": "masks", "scans": "masks", "imagestr": "labelstr", "imagests": "labelsts"}
_MASK_WORDS = ("mask", "seg", "segm", "segmentation", "tumor_segmentation", "gtv", "GTV")
_ENDINGS = tuple(joint + word for word in _MASK_WORDS for joint in "_-.")


def case_of(name: str) -> str:
    """A file's name without the sequence or the channel that ends it, as in BraTS and nnU-Net. All share one mask."""
    found = re.fullmatch(r"(.+)[_-]([^_-]+)", name)
    return found[1] if found and (sequence_from_name(found[2]) or re.fullmatch(r"000\d", found[2])) else name


class MaskFinder:
    """It lists each folder once."""

    def __init__(self) -> None:
        self._listing = cache(_listing)
        self._outlined = cache(lambda folder: _outlined(self._listing(folder)))
        self._bids_masks = cache(lambda folder: list(filter(is_lesion_mask, self._listing(folder).values())))

    def is_mask(self, path: Path) -> bool:
        """A folder of masks beside its images, or a NAME_mask file beside NAME or NAME_t1ce."""
        if os.path.isdir(path):
            siblings = self._listing(path.parent)
            if path.name == "segmentation_task":
                return "classification_task" in siblings
            if path.name.casefold() == "masks" and any(map(self.mask_of, filter(Path.is_file, siblings.values()))):
                return True
            return any(masks == path.name.casefold() and images in siblings for images, masks in MASK_FOLDERS.items())
        name = stem(path)
        if is_lesion_mask(path):
            return any(outlines(path, other) for other in self._listing(path.parent).values())
        if path == self._shared_mask(path.parent):
            return True
        return any(name.endswith(end) and name.removesuffix(end) in self._outlined(path.parent) for end in _ENDINGS)

    def mask_of(self, image: Path) -> Path | None:
        plain = list(dict.fromkeys([stem(image), case_of(stem(image))]))
        marked = [name + ending for name in plain for ending in _ENDINGS]
        places = [(folder, [plain[0], *marked, plain[-1]]) for folder in self._mask_folders(image)]
        for folder, names in [(image.parent, marked), *places]:
            if found := next(filter(None, map(self._listing(folder).get, names)), None):
                return found
        beside = [one for one in self._bids_masks(image.parent) if outlines(one, image)]
        return beside[0] if len(beside) == 1 else self._shared_mask(image.parent)

    def _shared_mask(self, folder: Path) -> Path | None:
        """A file that is called only `segmentation` outlines the scans beside it, if those can be one study."""
        listing = self._listing(folder)
        if not (mask := next(filter(None, map(listing.get, ("segmentation", "seg", "tumor_segmentation"))), None)):
            return None
        sequences = [sequence_from_name(name) for name, path in listing.items() if path != mask and file_format(path)]
        return mask if file_format(mask) and 0 < len(sequences) == len(set(sequences)) else None

    def _mask_folders(self, image: Path) -> list[Path]:
        for above in image.parents:
            if above.name == "classification_task":
                return [above.parent / "segmentation_task" / split / "masks" for split in ("train", "test")]
            if (name := MASK_FOLDERS.get(above.name.casefold())) and (masks := self._listing(above.parent).get(name)):
                return [masks / image.parent.relative_to(above), masks]
        return [image.parent / "masks"]


def _outlined(listing: dict[str, Path]) -> set[str]:
    """The names that a mask in this folder could belong to."""
    images = [name for name in listing if not name.endswith(_ENDINGS)]
    return {*images, *map(case_of, images)}


def _listing(folder: Path) -> dict[str, Path]:
    """Files by their stem, and folders by their name in lower case."""
    readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
    children = [child for child in sorted(folder.iterdir()) if child.suffix != ".json"] if readable else []
    return {child.name.casefold() if os.path.isdir(child) else stem(child): child for child in children}
