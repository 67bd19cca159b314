"""`audit`: checking one set, or one against a reference."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to, link_within, name_nearest
from calfuse.audit.problems import find_problems
from calfuse.audit.similarity import close_pairs
from calfuse.catalog import public
from calfuse.catalog.sources import find_labelled
from calfuse.checkpoints import find_checkpoints
from calfuse.datasets.loading import load_slices
from calfuse.report.audit import audit_findings, link_counts, write_audit_report
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, short
from calfuse.results.folder import check_unused, claim, write_unreadable
from calfuse.runs.checkpoint import read_description
from calfuse.runs.lineage import seen_by
from calfuse.settings.records import Auditing, Evaluating
from calfuse.tables import write_table

logger = logging.getLogger(__name__)

AUDIT = "audit.csv"
_COLUMNS = ["path", "label", "problem", "link", "nearest", "similarity", "patient", "group"]


@dataclass(frozen=True)
class Seen:
    """What a model has seen, as far as that is at hand. `searched` says in words which part of a reference that is."""

    images: Fingerprints | None
    complete: bool
    searched: str = ""

    def audit(self, images: Fingerprints) -> pd.DataFrame:
        """Each image's link to these, and its group."""
        links = pd.DataFrame({"link": ["unknown"] * len(images.table)})
        if self.images:
            links = name_nearest(link_to(images, self.images), self.images)
        if not self.complete:
            links["link"] = links["link"].replace("none", "unknown")
        return links.assign(group=find_groups(images))


def seen_in_training(chosen: Evaluating, evaluated: Collection[Path], bundle_root: Path) -> Seen:
    stored = [seen_by(path, read_description(path)) for path in find_checkpoints(chosen.checkpoint, bundle_root)]
    parts, searched = [seen for seen, _ in stored if seen], ""
    if chosen.reference_dir:
        reference, searched = _reference(chosen.reference_dir, chosen.reference_split, chosen.encoding, evaluated)
        parts.append(reference)
    complete = bool(chosen.reference_dir) or all(whole for _, whole in stored)
    if not complete:
        logger.warning("Not all of this model's fingerprints are beside it. Pass --reference_dir to audit for overlap.")
    return Seen(Fingerprints.join(parts) if parts else None, complete, searched)


def _reference(source: Path, split: str, encoding: str | None, evaluated: Collection[Path]) -> tuple[Fingerprints, str]:
    """By default all of it, less its own test split where that is what is being evaluated."""
    if split not in ("auto", "all"):
        return read_fingerprints(source, split, None, encoding)[0], f"The audit searched the reference's {split} split."
    entries = find_labelled(source, "any", labels_required=False, encoding=encoding)
    kept = [entry for entry in entries if not (entry.split == "test" and entry.path in evaluated)]
    splits = sorted({entry.split for entry in kept} - {""})
    searched = f"The audit searched these splits of the reference: {', '.join(splits)}." if splits else ""
    return Fingerprints.of(load_slices(kept or entries, size=1, whole_volumes=True)), searched


def audit(chosen: Auditing) -> None:
    folder, source, reference_dir = chosen.output_dir, chosen.dataset_dir, chosen.reference_dir
    check_unused(folder, (AUDIT, REPORT))
    if source is None:
        source = public.download(public.BT_MRI)
        reference_dir = reference_dir or public.download(public.BRISC, "reference_dir")
    split = chosen.split if chosen.split != "auto" else "test" if reference_dir else "all"
    images, unreadable = read_fingerprints(source, split, chosen.class_map, chosen.encoding)
    reference = None
    if reference_dir:
        reference_split = chosen.reference_split.replace("auto", "train")
        reference, unreadable_there = read_fingerprints(
            reference_dir, reference_split, chosen.class_map, chosen.encoding
        )

    pairs = close_pairs(images.thumbnails)
    links = link_to(images, reference) if reference else link_within(images, pairs)
    table = images.table.assign(
        **find_problems(images, pairs, reference, links),
        group=pd.array(find_groups(images, pairs), "Int64"),
        **name_nearest(links, reference or images),
    )
    table = pd.concat(
        [table, unreadable.assign(link="", nearest="", patient="", kinds="unreadable")], ignore_index=True
    )
    columns = [*_COLUMNS, "slice"] if table["slice"].notna().any() else _COLUMNS

    logger.info("%s\n%s", link_counts(table).to_string(index=False), "\n".join(audit_findings(table, bool(reference))))
    subtitle = short(str(source)) + (f" against {short(str(reference_dir))}" if reference else "")
    gallery, subtitle = (Gallery(), subtitle) if chosen.show_images else (None, "Without images or names.")
    with claim(folder, (AUDIT, REPORT)):
        write_table(table[columns], folder / AUDIT)
        if reference:
            write_unreadable(pd.concat([unreadable, unreadable_there]), folder)
        logger.info("Report: %s", write_audit_report(folder, table, bool(reference), subtitle, gallery))


def read_fingerprints(
    source: Path, split: str, class_map: Mapping[str, str] | None, encoding: str | None = None
) -> tuple[Fingerprints, pd.DataFrame]:
    """A set's fingerprints and its unreadable files. For `train`, that is all that a model would have seen."""
    entries = find_labelled(
        source, split, class_map, labels_required=False, with_held_out=["validation"], encoding=encoding
    )
    slices = load_slices(entries, size=1, whole_volumes=True)
    return Fingerprints.of(slices), slices.unreadable
