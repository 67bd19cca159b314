"""From whatever `dataset_dir` names to the entries that a command should use."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.classes import class_names
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.folders import files_in, labelled_files_in
from calfuse.scans.catalog.lists import IN_CONFIG, listed_files, listed_items
from calfuse.scans.catalog.public import public_case, with_channels
from calfuse.scans.formats.reader import file_format
from calfuse.scans.formats.sidecars import read_json
from calfuse.scans.masks.labels import Labels, as_labels, checked_labels, readable_masks
from calfuse.scans.masks.pairing import UNTYPED_TUMOR, MaskFinder
from calfuse.scans.tables import TABLE_SUFFIXES, encoding_hint

logger = logging.getLogger(__name__)


def find_unlabelled(
    source: Path, must_exist: bool = True, encoding: str | None = None, frame: int | None = None, data: object = None
) -> list[Entry]:
    """One file, a folder's files or a table's rows; or a config's `data`, whose paths start at `source`."""
    source = _existing(source) if must_exist else source.absolute()
    entries = _found(source, files_in, False, encoding) if data is None else listed_items({"": data}, source)
    return with_channels([replace(one, label="", frame=frame if one.frame is None else one.frame) for one in entries])


def find_labelled(
    source: Path,
    split: str,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
    labels_required: bool = True,
    held_out: Collection[str] = (),
    encoding: str | None = None,
    mask_labels: Sequence[int] | str | None = None,
    data: Mapping[str, object] | None = None,
) -> list[Entry]:
    """The labelled entries of a set. Where it has splits, `split` picks one, `all` pools them, and `any` keeps them.

    `train` brings along the splits in `held_out`, though never a download's test folder. A config's `data` has
    a list for each split, whose paths start at `source`.
    """
    if data:
        entries = listed_items(data, source)
    else:
        source = _labelled_set(_existing(source))
        entries = _of_split(_found(source, labelled_files_in, labels_required, encoding), split, held_out, source)
    entries = with_mask_labels([one for one in _with_masks(with_channels(entries)) if not one.exclusion], mask_labels)
    if labels_required:
        entries = _with_labels(entries, IN_CONFIG if data else source)
    names = class_names((entry.label for entry in entries if entry.label), class_map, classes)
    return [replace(entry, label=names.get(entry.label, "")) for entry in entries]


def _labelled_set(source: Path) -> Path:
    """A run's folder stands for its split. nnU-Net's dataset.json names the channels, and lists no files."""
    if (source / "split.csv").is_file() and (source / "config.yaml").is_file():
        return source / "split.csv"
    lists_nothing = source.name == "dataset.json" and "training" not in read_json(source)
    return source.parent if lists_nothing and (source.parent / "imagesTr").is_dir() else source


def _found(source: Path, walk: Callable[[Path], list[Entry]], labelled: bool, encoding: str | None) -> list[Entry]:
    if source.is_file() and source.suffix.lower() in (*TABLE_SUFFIXES, ".json") and not file_format(source):
        return listed_files(source, labelled and source.suffix.lower() != ".json", encoding)
    if not (entries := walk(source) if source.is_dir() else [Entry(source)]):
        raise CalfuseError(f"{source} holds no image files.")
    return entries


def with_mask_labels(entries: Sequence[Entry], given: Sequence[int] | str | None) -> list[Entry]:
    """Rows that name no labels get the `given` ones. Labels that cannot be meant for their masks are refused."""
    asked = [entry.mask_labels or as_labels(given) for entry in entries]
    paths: dict[Labels, dict[Path, None]] = defaultdict(dict)
    for entry, labels in zip(entries, asked, strict=True):
        paths[labels] |= dict.fromkeys(filter(None, entry.masks))
    checked = {labels: checked_labels(labels, readable_masks(own)) for labels, own in paths.items()}
    return [replace(entry, mask_labels=checked[labels]) for entry, labels in zip(entries, asked, strict=True)]


def _existing(source: Path) -> Path:
    source = Path(source).expanduser().absolute()
    if not source.exists():
        raise CalfuseError(f"{source} does not exist. Name a folder, a table or an image file.")
    return source


def _of_split(entries: list[Entry], split: str, held_out: Collection[str], source: Path) -> list[Entry]:
    found = sorted({entry.split for entry in entries} - {""})
    if split == "any":
        return entries
    if split == "all" or not found:
        return [replace(entry, split="") for entry in entries]
    if split not in found:
        raise CalfuseError(f"{source} has no {split} split, only {', '.join(found)}. Choose with --split, or pass all.")
    if unassigned := [entry for entry in entries if not entry.split]:
        raise CalfuseError(f"{source} gives no split for {unassigned[0].path}. Fill it in, or pass --split all.")
    wanted = {split, *held_out} - ({"test"} if source.is_dir() else set()) if split == "train" else {split}
    logger.info("Using the %s split of %s.", " and ".join(name for name in found if name in wanted), source)
    return [entry if split == "train" else replace(entry, split="") for entry in entries if entry.split in wanted]


def _with_masks(entries: list[Entry]) -> list[Entry]:
    """In a set with no labels at all, a mask says where there is a tumor."""
    finder = MaskFinder()
    found = (entry.masks or tuple(map(finder.mask_of, entry.files)) for entry in entries)
    entries = [replace(entry, masks=own) if any(own) else entry for entry, own in zip(entries, found, strict=True)]
    if any(entry.label for entry in entries):
        return entries
    # Beside cases of unknown type, a type would be a second class for what may be the same tumor.
    typed = all(public_case(entry.path).label for entry in entries if entry.masks)
    labels = [public_case(entry.path).label if typed else UNTYPED_TUMOR for entry in entries]
    pairs = zip(entries, labels, strict=True)
    return [replace(entry, label=label, label_from_mask=True) if entry.masks else entry for entry, label in pairs]


def _with_labels(entries: list[Entry], source: Path | str) -> list[Entry]:
    labelled = [entry for entry in entries if entry.label]
    if not labelled:
        raise CalfuseError(f"{source} has no labels. Put each class in a folder, or give a table of path and label.")
    if loose := [entry for entry in entries if not entry.label]:
        logger.warning("Leaving out %d files that have no class, such as %s.", len(loose), loose[0].path)
    return labelled


def check_some_read(problems: Mapping[str, str]) -> None:
    """For a set of which nothing could be read. `problems` has the cause for each path."""
    for path, problem in problems.items():
        raise CalfuseError(f"No image could be read ({len(problems)} tried): {_worded(path, problem)}")


def log_unreadable(problems: Mapping[str, str]) -> None:
    for path, problem in problems.items():
        # A name that is not UTF-8 cannot be logged.
        logger.warning("Left out: %s", _worded(path, problem).encode(errors="backslashreplace").decode())


def _worded(path: str, problem: str) -> str:
    return f"{path} {problem}." + (encoding_hint(path) if problem == "does not exist" else "")
