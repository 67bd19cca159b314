"""Any tool's masks, or the reference ones, by the name of their case."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from calfuse.errors import CalfuseError, explained
from calfuse.scans.catalog.bids import is_lesion_mask
from calfuse.scans.catalog.classes import class_key
from calfuse.scans.catalog.columns import own_cells
from calfuse.scans.catalog.entries import split_named
from calfuse.scans.catalog.lists import labels_in, locate
from calfuse.scans.formats.dicom_seg import outlined_series
from calfuse.scans.formats.reader import VOLUMES, file_format
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.masks.labels import Labels
from calfuse.scans.masks.pairing import MASK_FOLDERS, case_of
from calfuse.scans.sequences import sequence_from_name, words_of
from calfuse.scans.tables import read_table

_ENDING = re.compile(r"[_.-](mask|seg|segm|segmentation|labels?|pred|prediction|gtv?)$", re.IGNORECASE)
NNUNET_FOLDER = re.compile(r"dataset\d{3}_.*|nnunettrainer.*|fold_\w+|validation\w*")
_COLUMNS = ["case", "path", "patient", "label", "split", "mask_labels"]


@dataclass(frozen=True)
class CaseMask:
    """A case that a table calls tumor-free needs no `mask`. The rest are a table's cells."""

    mask: Path | None
    patient: str = ""
    extra: tuple[tuple[str, str], ...] = ()
    scan: Path | None = None
    label: str = ""
    labels: Labels = ()


def case_name(path: Path) -> str:
    """Without the endings that BraTS, nnU-Net and most tools give a scan and its mask."""
    if is_lesion_mask(path):
        return re.sub(r"_(label|desc|seg|space)-[^_]+|_[a-z]+$", "", stem(path)).casefold()
    return case_of(_ENDING.sub("", stem(path))).casefold()


def table_of(source: Path) -> Path | None:
    """The table that `source` is, or that the output of `predict` holds."""
    if not source.exists():
        raise CalfuseError(f"{source} does not exist. Name a folder of masks, or a table with a mask column.")
    if source.is_file():
        return None if file_format(source) else source
    own = [folder / "scans.csv" for folder in (source, source.parent if source.name == "masks" else source)]
    return next((path for path in own if path.is_file()), None)


def find_masks(source: Path, split: str = "all", encoding: str | None = None) -> dict[str, CaseMask]:
    """From a folder, a table with a `mask` column, or the output of `predict`, whose scans.csv says which is whose."""
    if table := table_of(source):
        found = listed_masks(table, split, encoding)
    else:
        found = [(case_name(path), CaseMask(path)) for path in mask_files(source)]
    if not found:
        raise CalfuseError(f"{source} holds no masks" + ("." if split == "all" else f" of the {split} split."))
    cases: dict[str, CaseMask] = {}
    for name, case in found:
        if name in cases and cases[name].mask != case.mask:
            raise CalfuseError(
                f"{source} has two masks for the case {name!r}: {cases[name].mask} and {case.mask}. "
                "Give a table with the columns case and mask."
            )
        cases[name] = case
    return cases


def mask_files(source: Path, scans: Collection[Path] = (), forms: Collection[str] = VOLUMES) -> list[Path]:
    """Where scans lie among the masks, as in BraTS and nnU-Net, those that are filed as masks, or are not scans."""
    if source.is_file():
        return [source]
    every = {path: file_format(path) for path in sorted(source.rglob("[!.]*")) if path not in scans}
    # nnU-Net keeps a copy of the reference beside its predictions.
    every = {path: form for path, form in every.items() if "gt_segmentations" not in path.relative_to(source).parts}
    outlined = [path for path, form in every.items() if form == "dicom" and outlined_series(path) is not None]
    files = [path for path, form in every.items() if form in forms]
    if of_bids := list(filter(is_lesion_mask, files)):
        return outlined + of_bids
    files = [path for path in files if "brain" not in words_of(stem(path)).split()[-2:]]
    filed = [path for path in files if path.parent != source and path.parent.name.casefold() in MASK_FOLDERS.values()]
    marked = [path for path in files if _ENDING.search(stem(path)) or sequence_from_name(stem(path)) == "mask"]
    cases = {case_name(path) for path in marked}
    plain = [path for path in files if case_name(path) not in cases and not sequence_from_name(stem(path))]
    return outlined + (filed or (marked + plain if marked else files))


def listed_masks(path: Path, split: str, encoding: str | None) -> list[tuple[str, CaseMask]]:
    table, cases = read_table(path, ["mask"], _COLUMNS, encoding), []
    for line, row in table.to_dict("index").items():
        if split != "all" and row.get("split") and split_named(row["split"]) != split:
            continue
        if not row["mask"] and "prediction" in row:  # A scan that `predict` could not read.
            continue
        if not row["mask"] and class_key(row.get("label", "")) != "no_tumor":
            raise CalfuseError(f"{path}, line {line}: the mask is empty. Name one, or give the label no_tumor.")
        named = row.get("case", "").casefold() or case_name(Path((row.get("path") or row["mask"]).replace("\\", "/")))
        if not (named := named or row.get("patient", "").casefold()):
            raise CalfuseError(f"{path}, line {line}: nothing names the case. Add a case column.")
        mask = locate(row["mask"], path.parent) if row["mask"] else None
        scan = locate(row["path"], path.parent) if row.get("path") else None
        extra = own_cells(row, ["mask", "case", "path", "patient", "mask_labels"])
        with explained(f"{path}, line {line}:"):
            labels = labels_in(row)
        cases.append((named, CaseMask(mask, row.get("patient", ""), extra, scan, row.get("label", ""), labels)))
    return cases
