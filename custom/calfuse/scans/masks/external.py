"""Which study each of another tool's masks outlines. A mask that could be of two is of neither."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError, IdentifyingText
from calfuse.scans.catalog.bids import bids_name, is_lesion_mask, outlines
from calfuse.scans.catalog.series_selection import select_series
from calfuse.scans.catalog.sources import with_mask_labels
from calfuse.scans.catalog.studies import Acquisition, Study
from calfuse.scans.formats.dicom_seg import outlined_series
from calfuse.scans.formats.reader import PICTURES, VOLUMES, file_format
from calfuse.scans.masks.labels import may_hold_tumor, readable_masks
from calfuse.scans.masks.mask_sets import NNUNET_FOLDER, CaseMask, case_name, listed_masks, mask_files, table_of
from calfuse.scans.masks.pairing import MASK_FOLDERS, MaskFinder
from calfuse.scans.sequences import NOT_SCANS, sequence_from_name

logger = logging.getLogger(__name__)

# As `outlined_by`.
OUTLINED_BY_MODEL, OUTLINED_BY_MASK = "calfuse", "the given mask"


def with_external_masks(
    studies: Sequence[Study], source: Path | bool, data: Path, labels: Sequence[int] | str | None, encoding: str | None
) -> list[Study]:
    """With a `source` of True, the masks are those that came with the scans in `data`."""
    apart = source if isinstance(source, Path) and source != data else None
    found = _in(apart, studies, encoding) if apart else _with_the_scans(studies, data)
    if not found:
        raise CalfuseError(
            f"No mask in {apart or data} could be matched with a scan. Name each mask as its "
            "scan is named, or give a table with the columns path and mask."
        )
    is_named = apart and apart.is_dir() and apart.name not in (OUTLINED_BY_MODEL, *MASK_FOLDERS.values())
    tool = apart.name if apart and is_named else OUTLINED_BY_MASK
    entries = []
    problems: dict[Acquisition, str] = {}
    for study in studies:
        cases = _of_judged_series(found.get(study, []), study)
        if len(cases) > 1:
            advice = "Give a table with the columns path and mask"
            problem = f"has two masks: {cases[0].mask} and {cases[1].mask}. {advice}"
            problems |= dict.fromkeys(_scans(study), IdentifyingText.of(problem, f"has two masks. {advice}"))
        given: dict[str, Any] = {"masks": (), "mask_labels": (), "outlined_by": OUTLINED_BY_MODEL}
        if len(cases) == 1:
            given = {"masks": (cases[0].mask,), "mask_labels": cases[0].labels, "outlined_by": tool}
        entries += [replace(one.entry, **given) for one in study.acquisitions]
    checked = iter(with_mask_labels(entries, labels))

    def with_mask(one: Acquisition) -> Acquisition:
        return replace(one, entry=next(checked), problem=problems.get(one, one.problem))

    return [replace(study, acquisitions=list(map(with_mask, study.acquisitions))) for study in studies]


def _with_the_scans(studies: Sequence[Study], data: Path) -> dict[Study, list[CaseMask]]:
    """A table's own column, a file beside the scan, a SEG in the study, or a BIDS set's derivatives."""
    finder, found = MaskFinder(), defaultdict(list)
    for study in studies:
        entries = [one.entry for one in _scans(study)]
        listed = [CaseMask(entry.masks[0], labels=entry.mask_labels) for entry in entries if entry.masks]
        found[study] = listed or [CaseMask(path) for entry in entries if (path := finder.mask_of(entry.path))]
    others = [one.entry.path for study in studies for one in study.acquisitions if one not in _scans(study)]
    others = [path for path in others if file_format(path) == "dicom" and outlined_series(path)]
    others += filter(is_lesion_mask, sorted(data.glob("derivatives/**/sub-*.nii*"))) if data.is_dir() else ()
    matched = _matched(others, data, studies)
    return {study: own for study in studies if (own := found[study] or matched.get(study))}


def _in(source: Path, studies: Sequence[Study], encoding: str | None) -> dict[Study, list[CaseMask]]:
    if table := table_of(source):
        found, index = defaultdict(list), _Index(studies)
        for name, case in listed_masks(table, "all", encoding):
            if case.mask and (study := index.by_path.get(case.scan) or index.named((name,))):
                found[study].append(case)
        return found
    whole = [study for study in studies if _scans(study) and not study.is_slice] or list(studies)
    if source.is_file() and len(whole) == 1:
        return {whole[0]: [CaseMask(source)]}
    scans = {path for study in studies for one in _scans(study) for path in one.entry.files}
    forms = VOLUMES + (PICTURES if any(study.is_slice for study in studies) else ())
    return _matched(mask_files(source, scans, forms), source if source.is_dir() else source.parent, studies)


def _matched(paths: Sequence[Path], folder: Path, studies: Sequence[Study]) -> dict[Study, list[CaseMask]]:
    found, index, strays = defaultdict(list), _Index(studies), []
    for path in paths:
        if study := index.outlined_by(path, folder):
            found[study].append(CaseMask(path))
        else:
            strays.append(path)
    if strays and found:
        logger.warning("Warning: %d masks belong to no one scan, and are left out, such as %s.", len(strays), strays[0])
    return found


class _Index:
    """The studies, by everything that a mask may name of them."""

    def __init__(self, studies: Sequence[Study]) -> None:
        self.by_path: dict[Path | None, Study] = {}
        self.by_name: dict[object, set[Study]] = defaultdict(set)
        for study in studies:
            for one in _scans(study):
                self.by_path[one.entry.path] = study
                for name in _names(one):
                    self.by_name[name].add(study)

    def named(self, name: object) -> Study | None:
        return next(iter(self.by_name[name])) if len(self.by_name[name]) == 1 else None

    def outlined_by(self, path: Path, folder: Path) -> Study | None:
        if file_format(path) == "dicom":
            study, series = outlined_series(path) or ("", set())
            return self.named(study) or next(filter(None, map(self.named, series)), None)
        if is_lesion_mask(path):
            visits = self.by_name[bids_name(path).patient]
            own = [study for study in visits if any(outlines(path, one.entry.path) for one in _scans(study))]
            return own[0] if len(own) == 1 else None
        folders = [name.casefold() for name in path.relative_to(folder).parts[:-1]]
        folders = [name for name in folders if name not in MASK_FOLDERS.values() and not NNUNET_FOLDER.fullmatch(name)]
        name = case_name(path)
        says_only_mask = sequence_from_name(name) == "mask" or re.fullmatch("pred(iction)?|labels?|tumor", name)
        return self.named(tuple(folders if says_only_mask else [*folders, name]))


def _names(one: Acquisition) -> set[object]:
    """Its UIDs, its subject and patient, and every run of the names along its path."""
    entry = one.entry
    last = (entry.case or case_name(entry.path)).casefold() if entry.path.is_file() else entry.path.name.casefold()
    parts = (*(name.casefold() for name in entry.path.parent.parts), last)
    names: set[object] = {parts[start:end] for end in range(len(parts) + 1) for start in range(max(0, end - 4), end)}
    names |= {bids_name(entry.path).patient, (one.identity.patient.value.casefold(),)}
    if one.series and one.series.dicom:
        names |= {one.series.metadata.study, one.series.metadata.series_uid}
    return names - {"", ("",)}


def _scans(study: Study) -> list[Acquisition]:
    return [one for one in study.acquisitions if one.sequence not in NOT_SCANS and not one.entry.exclusion]


def _of_judged_series(cases: list[CaseMask], study: Study) -> list[CaseMask]:
    """Of several SEGs, those with a tumor, and of these the ones that were drawn on the series to be judged."""
    by_path = {case.mask: case for case in cases if case.mask}
    paths = list(by_path)
    if len(paths) > 1 and all(file_format(path) == "dicom" for path in paths):
        judged = {one.series.metadata.series_uid for one in select_series(study.acquisitions).judged[:1] if one.series}
        paths = [one.path for one in readable_masks(paths) if one.path and may_hold_tumor(one)] or paths
        paths = [path for path in paths if (outlined_series(path) or ("", set()))[1] & judged] or paths
    return [by_path[path] for path in paths]
