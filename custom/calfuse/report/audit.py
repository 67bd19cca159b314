"""The report on an audit table."""

from dataclasses import replace

import pandas as pd

from calfuse.report.evaluation import describe_link, linked_examples
from calfuse.report.page import MAX_ROWS, Page, Section
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, image_name, short_path
from calfuse.report.slice_conclusions import LINK_NAMES
from calfuse.scans.catalog.columns import LINKS

_MAX_PICTURED = 24


def _link_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Readable images by link and label."""
    readable = table[table["link"] != ""]
    counts = pd.crosstab(readable["link"], readable["label"].replace("", "no label")).reindex(LINKS[:4], fill_value=0)
    counts.insert(len(counts.columns), "All", counts.sum(axis=1), allow_duplicates=True)
    counts.insert(0, "Link", counts.index.map(LINK_NAMES), allow_duplicates=True)
    return counts.rename_axis(columns=None)


def _findings(table: pd.DataFrame) -> list[str]:
    readable, leaks = table[table["link"] != ""], table["leak"].dropna()
    copies, patients, similar = ((leaks == link).sum() for link in LINKS[:3])
    duplicates, conflicts = (readable["kinds"].str.contains(kind).sum() for kind in ("duplicate", "label"))
    if not len(leaks):
        answer = (
            "The set has no test split, so it was not checked for leaks. "
            "When you split it, keep each `group` of audit.csv on one side."
        )
    elif leaked := copies + patients + similar:
        answer = (
            f"{leaked:,} of {count(len(leaks), 'test image')} leak from the training data: {copies:,} are copies, "
            f"{patients:,} more share a patient, and {similar:,} more look nearly the same. Score only the rows of "
            "audit.csv whose `leak` is none, or split the data again by patient."
        )
    else:
        answer = f"None of {count(len(leaks), 'test image')} was found in the training data."
    sentences = [
        answer,
        f"The {count(len(readable), 'image')} form {count(readable['group'].nunique(), 'independent group')}. "
        f"Duplicates of another image: {duplicates:,}. Copies with conflicting labels: {conflicts:,}. "
        f"Unreadable files: {len(table) - len(readable)}.",
    ]
    if unnumbered := (readable["patient"] == "").sum():
        sentences.append(
            f"For {count(unnumbered, 'image')} with no patient number, only the pixels could be compared, "
            "so a leak may go unseen."
        )
    return sentences


def write_audit_report(page: Page, table: pd.DataFrame, has_reference: bool) -> None:
    """With no gallery, images are named by their row of audit.csv, and problems only by their kind."""
    table, gallery, counts = table.reset_index(drop=True), page.gallery, _link_counts(table)
    rows = enumerate(table.to_dict("records"), 1)
    table["name"] = [short_path(image_name(row)) if gallery else f"Row {number}" for number, row in rows]
    problems = table[table["problem"] != ""]
    # Duplicates are often the bulk, and the least urgent.
    problems = problems.sort_values("problem", key=lambda text: text.str.startswith("duplicate"), kind="stable")
    said = problems["problem"] if gallery else problems["kinds"]
    listed = pd.DataFrame({"Image": problems["name"], "Label": problems["label"], "Problem": said})
    linked = table[table["link"].isin(LINKS[:3])]
    if not has_reference:  # Within one set, an original is linked to its own copies too.
        linked = linked[(linked["link"] != "copy") | linked["kinds"].str.contains("duplicate")]
    others = "the reference" if has_reference else "the rest of the set"
    leaks = _leaks(table[table["leak"].isin(LINKS[:3])], named=gallery is not None)
    sections = [
        leaks,
        Section("Links", f"Each image, under its strongest link to {others}.", [counts], is_open=not leaks),
        _first_rows("Problems", listed),
        *_pairs(linked.sort_values("similarity", ascending=False), gallery),
    ]
    replace(page, closing=[counts.to_string(index=False)]).write("Audit", _findings(table), sections)


def _leaks(rows: pd.DataFrame, named: bool) -> Section | None:
    rows = rows.sort_values("leak", key=lambda links: links.map(LINKS.index), kind="stable")
    listed = pd.DataFrame({"Test image": rows["name"], "Label": rows["label"], "Link": rows["leak"].map(LINK_NAMES)})
    if named:
        listed["Training image"] = rows["leak_source"].map(short_path)
    return _first_rows("Test images that leak", listed, is_open=True)


def _first_rows(title: str, rows: pd.DataFrame, is_open: bool = False) -> Section | None:
    shown = rows.head(MAX_ROWS // 4)
    text = f"These are {len(shown):,} of {len(rows):,}, and audit.csv has them all." if len(shown) < len(rows) else ""
    return Section(title, text, [shown], is_open=is_open) if len(rows) else None


def _pairs(linked: pd.DataFrame, gallery: Gallery | None) -> list[Section | None]:
    if not len(linked):
        return []
    listed = pd.DataFrame({"Image": linked["name"], "Link": linked["link"].map(LINK_NAMES)})
    if gallery:
        listed["Linked to"] = linked["nearest"].map(short_path)
    listed["Similarity"] = linked["similarity"].round(3)
    shown = linked if len(linked) <= _MAX_PICTURED else linked_examples(linked)
    cards = gallery.pairs(shown, describe_link) if gallery else []
    some = f"{len(cards):,} of the {len(linked):,}, from the closest match to the loosest of each kind."
    pictured = Section("Linked pairs in pictures", "All of them." if len(cards) == len(linked) else some, cards=cards)
    text = f"All {len(linked):,} linked images, each with its nearest match."
    return [pictured if cards else None, Section("Linked pairs", text, [listed])]
