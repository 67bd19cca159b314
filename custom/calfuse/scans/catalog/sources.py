"""From whatever `dataset_dir` names to the entries that a command should use."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.classes import class_names
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.folders import files_in, labelled_files_in
from calfuse.scans.catalog.layouts import public_case, with_channels
from calfuse.scans.catalog.lists import IN_CONFIG, listed_files, listed_items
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
    if data is not None:
        entries = listed_items({"": data}, source)
    elif _is_list(source):
        entries = listed_files(source, False, encoding)
    else:
        entries = files_in(source) if source.is_dir() else [Entry(source)]
    framed = [replace(one, label="", frame=frame if one.frame is None else one.frame) for one in _some(entries, source)]
    return with_channels(framed)


def find_labelled(
    source: Path,
    split: str,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
    labels_required: bool = True,
    with_held_out: Collection[str] = (),
    encoding: str | None = None,
    mask_labels: Sequence[int] | str | None = None,
) -> list[Entry]:
    """The labelled entries of a set. Where it has splits, `split` picks one, `all` pools them, and `any` keeps them.

    `train` brings along the splits in `with_held_out`, though never a download's test folder.
    """
    source = _existing(source)
    if (source / "split.csv").is_file() and (source / "config.yaml").is_file():
        source /= "split.csv"
    if source.name == "dataset.json" and "training" not in read_json(source) and (source.parent / "imagesTr").is_dir():
        source = source.parent  # nnU-Net's names the channels, and lists no files.
    if _is_list(source):
        entries = listed_files(source, labels_required and source.suffix.lower() != ".json", encoding)
    else:
        entries = labelled_files_in(source) if source.is_dir() else [Entry(source)]
    entries = _of_split(_some(entries, source), split, with_held_out, source)
    return _labelled(entries, source, class_map, classes, labels_required, mask_labels)


def find_listed(
    lists: Mapping[str, object],
    base: Path,
    class_map: Mapping[str, str] | None,
    mask_labels: Sequence[int] | str | None,
) -> list[Entry]:
    """The labelled entries of a config's `data` lists, by split."""
    return _labelled(listed_items(lists, base), IN_CONFIG, class_map, None, True, mask_labels)


def _labelled(
    entries: list[Entry],
    source: Path | str,
    class_map: Mapping[str, str] | None,
    classes: Sequence[str] | None,
    labels_required: bool,
    mask_labels: Sequence[int] | str | None,
) -> list[Entry]:
    entries = with_mask_labels(
        [entry for entry in _with_masks(with_channels(entries)) if not entry.exclusion], mask_labels
    )
    if labels_required:
        entries = _with_labels(entries, source)
    names = class_names((entry.label for entry in entries if entry.label), class_map, classes)
    return [replace(entry, label=names.get(entry.label, "")) for entry in entries]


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


def _is_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in (*TABLE_SUFFIXES, ".json") and not file_format(source)


def _some(entries: list[Entry], source: Path) -> list[Entry]:
    if not entries:
        raise CalfuseError(f"{source} holds no image files.")
    return entries


def _of_split(entries: list[Entry], split: str, with_held_out: Collection[str], source: Path) -> list[Entry]:
    found = sorted({entry.split for entry in entries} - {""})
    if split == "any":
        return entries
    if split == "all" or not found:
        return [replace(entry, split="") for entry in entries]
    if split not in found:
        raise CalfuseError(f"{source} has no {split} split, only {', '.join(found)}. Choose with --split, or pass all.")
    if unassigned := [entry for entry in entries if not entry.split]:
        raise CalfuseError(f"{source} gives no split for {unassigned[0].path}. Fill it in, or pass --split all.")
    wanted = {split, *with_held_out} - ({"test"} if source.is_dir() else set()) if split == "train" else {split}
    logger.info("Using the %s split of %s.", " and ".join(name for name in found if name in wanted), source)
    return [entry if split == "train" else replace(entry, split="") for entry in entries if entry.split in wanted]


def _with_masks(entries: list[Entry]) -> list[Entry]:
    """In a set with no labels at all, a mask says where there is a tumor."""
    finder = MaskFinder()
    entries = [replace(entry, masks=entry.masks or _masks_of(entry, finder)) for entry in entries]
    if any(entry.label for entry in entries):
        return entries
    # Beside cases of unknown type, a type would be a second class for what may be the same tumor.
    typed = all(public_case(entry.path).label for entry in entries if entry.masks)
    labels = [public_case(entry.path).label if typed else UNTYPED_TUMOR for entry in entries]
    pairs = zip(entries, labels, strict=True)
    return [replace(entry, label=label, label_from_mask=True) if entry.masks else entry for entry, label in pairs]


def _masks_of(entry: Entry, finder: MaskFinder) -> tuple[Path | None, ...]:
    found = tuple(map(finder.mask_of, entry.files))
    return found if any(found) else ()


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
        raise CalfuseError(f"No image could be read ({len(problems)} tried): {path} {problem}.{_hint(path, problem)}")


def log_unreadable(problems: Mapping[str, str]) -> None:
    for path, problem in problems.items():
        loggable = path.encode(errors="backslashreplace").decode()  # A name that is not UTF-8 cannot be logged.
        logger.warning("Left out: %s %s.%s", loggable, problem, _hint(path, problem))


def _hint(path: str, problem: str) -> str:
    return encoding_hint(path) if problem == "does not exist" else ""
