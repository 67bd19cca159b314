"""The report on an audit table."""

from pathlib import Path

import pandas as pd

from calfuse.report.evaluation import describe_link, linked_examples
from calfuse.report.page import MAX_ROWS, Section, write_report
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, image_name, short_path
from calfuse.report.slice_conclusions import LINK_NAMES
from calfuse.scans.catalog.columns import LINKS

_MAX_PICTURED = 24


def link_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Readable images by link and label."""
    readable = table[table["link"] != ""]
    counts = pd.crosstab(readable["link"], readable["label"].replace("", "no label")).reindex(LINKS[:4], fill_value=0)
    counts.insert(len(counts.columns), "All", counts.sum(axis=1), allow_duplicates=True)
    counts.insert(0, "Link", counts.index.map(LINK_NAMES), allow_duplicates=True)
    return counts.rename_axis(columns=None)


def audit_findings(table: pd.DataFrame, has_reference: bool) -> list[str]:
    readable = table[table["link"] != ""]
    copies, patients, similar = ((readable["link"] == link).sum() for link in LINKS[:3])
    others = "the reference" if has_reference else "the rest of the set"
    duplicates, conflicts = (readable["kinds"].str.contains(kind).sum() for kind in ("duplicate", "label"))
    return [
        f"{copies + patients + similar:,} of {count(len(readable), 'image')} are linked to {others}: {copies:,} are "
        f"copies, {patients:,} more share a patient, and {similar:,} more look nearly the same as one there.",
        f"The images form {count(readable['group'].nunique(), 'independent group')}. Duplicates of an earlier image: "
        f"{duplicates:,}. Copies with conflicting labels: {conflicts:,}. "
        f"Unreadable files: {len(table) - len(readable)}.",
        f"For {count((readable['patient'] == '').sum(), 'image')} with no patient number, only pixels were compared. "
        "No link found does not prove that an image is new.",
    ]


def write_audit_report(
    folder: Path, table: pd.DataFrame, has_reference: bool, subtitle: str, gallery: Gallery | None
) -> Path:
    """With no `gallery`, images are named by their row of audit.csv, and problems only by their kind."""
    table = table.reset_index(drop=True)
    names = (
        table.apply(lambda row: short_path(image_name(row)), axis=1)
        if gallery
        else "Row " + (table.index + 1).astype(str)
    )
    table = table.assign(name=list(names))
    problems = table[table["problem"] != ""]
    # Duplicates are often the bulk, and the least urgent.
    problems = problems.sort_values("problem", key=lambda text: text.str.startswith("duplicate"), kind="stable")
    said = problems["problem"] if gallery else problems["kinds"]
    listed = pd.DataFrame({"Image": problems["name"], "Label": problems["label"], "Problem": said}).head(MAX_ROWS // 4)
    text = (
        f"These are {len(listed):,} of {len(problems):,}, and audit.csv has them all."
        if len(listed) < len(problems)
        else ""
    )
    sections = [
        Section("Links", "Each image counts once, under its strongest link.", [link_counts(table)]),
        Section("Problems", text, [listed]) if len(problems) else None,
        *_pairs(table[table["link"].isin(LINKS[:3])].sort_values("similarity", ascending=False), gallery),
    ]
    return write_report(folder, "Audit", subtitle, audit_findings(table, has_reference), sections)


def _pairs(linked: pd.DataFrame, gallery: Gallery | None) -> list[Section | None]:
    if not len(linked):
        return []
    listed = pd.DataFrame({"Image": linked["name"], "Link": linked["link"].map(LINK_NAMES)})
    listed = listed.assign(
        **{"Linked to": linked["nearest"].map(short_path)} if gallery else {}, Similarity=linked["similarity"].round(3)
    )
    shown = linked if len(linked) <= _MAX_PICTURED else linked_examples(linked)
    cards = gallery.pairs(shown, describe_link) if gallery else []
    some = f"{len(cards):,} of the {len(linked):,}, from the closest match to the loosest of each kind."
    return [
        Section("Linked pairs in pictures", "All of them." if len(cards) == len(linked) else some, cards=cards)
        if cards
        else None,
        Section("Linked pairs", f"All {len(linked):,} linked images, each with its nearest match.", [listed]),
    ]
