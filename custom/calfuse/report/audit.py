"""The report on an audit table."""

from pathlib import Path

import pandas as pd

from calfuse.catalog.columns import LINKS
from calfuse.report.evaluation import describe_link, linked_examples
from calfuse.report.page import MOST_ROWS, Section, write_report
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, short
from calfuse.report.wording import LINK_NAMES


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
    duplicates, conflicts = (
        readable["problem"].str.contains(f"(?:^|; ){kind}").sum() for kind in ("duplicate", "label")
    )
    return [
        f"{copies + patients + similar:,} of {count(len(readable), 'image')} are linked to {others}: {copies:,} are "
        f"copies, {patients:,} more share a patient, and {similar:,} more look nearly the same as one there.",
        f"The images form {count(readable['group'].nunique(), 'independent group')}. Duplicates of an earlier image: "
        f"{duplicates:,}. Copies with conflicting labels: {conflicts:,}. "
        f"Unreadable files: {len(table) - len(readable)}.",
        f"{(readable['patient'] == '').sum():,} images have no patient number, so only their pixels could be compared. "
        "No link found does not prove that an image is new.",
    ]


def write_audit_report(
    folder: Path, table: pd.DataFrame, has_reference: bool, subtitle: str, gallery: Gallery | None
) -> Path:
    cards = gallery.pairs(linked_examples(table), describe_link) if gallery else []
    problems = table[table["problem"] != ""]
    # Duplicates are often the bulk, and the least urgent.
    problems = problems.sort_values("problem", key=lambda text: text.str.startswith("duplicate"), kind="stable")
    listed = pd.DataFrame(
        {"Image": problems["path"].map(short), "Label": problems["label"], "Problem": problems["problem"]}
    )
    text = f"audit.csv lists all {len(problems):,}."
    sections = [
        Section("Links", "Each image counts once, under its strongest link.", [link_counts(table)]),
        Section("Linked pairs", "From the closest match to the loosest of each kind.", cards=cards) if cards else None,
        Section("Problems", text, [listed.head(MOST_ROWS // 4)]) if len(problems) else None,
    ]
    return write_report(folder, "Audit", subtitle, audit_findings(table, has_reference), sections)
