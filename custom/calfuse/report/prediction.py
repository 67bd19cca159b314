"""The report on predictions that have no labels."""

from pathlib import Path

import pandas as pd

from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN
from calfuse.measuring.follow_up import FollowUp
from calfuse.report.cases import cases_section
from calfuse.report.follow_up import changes_section
from calfuse.report.page import MAX_ROWS, Section, write_report
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, unreadable_section
from calfuse.results.records import Results
from calfuse.results.tables import label_volumes_table, scans_table
from calfuse.scans.catalog.columns import column_named


def write_prediction_report(
    folder: Path,
    results: Results,
    followed: FollowUp,
    model: Description,
    subtitle: str,
    gallery: Gallery | None,
    by: str | None,
) -> Path:
    """With no `gallery`, the page names no file, patient or series either."""
    scans = scans_table(results.volumes, model.classes)
    singles = scans_table([scan for scan in results.judged if scan.is_slice], model.classes)
    findings = [_counts(table, noun) for table, noun in ((scans, "scan"), (singles, "single slice")) if len(table)]
    left_out = [f"Passed over: {len(results.passed_over):,} series."] if results.passed_over else []
    left_out += [f"{count(len(results.unreadable), 'file')} could not be read."] if results.unreadable else []
    findings.append(
        " ".join([*left_out, "There are no labels here, so nothing shows whether these answers are right."])
    )
    named, notes = gallery is not None, followed.notes
    if "agreement" in scans:
        findings.insert(1, _opinions(scans, named))
    if notes:
        findings += notes[:10] if named else [f"Not compared: the studies of {count(len(notes), 'patient')}."]
    sections = [
        cases_section(results.scans, model, folder, gallery, followed.changes),
        changes_section(followed, named),
        _label_volumes(results, named),
        _split(scans if len(scans) else singles, by),
        _passed_over(pd.DataFrame(results.passed_over), named),
        unreadable_section(pd.DataFrame(results.unreadable), named),
    ]
    return write_report(folder, "Predictions", subtitle, findings, sections, model.note)


def _counts(rows: pd.DataFrame, noun: str) -> str:
    present, types = rows["presence"].value_counts(), rows["prediction"][rows["presence"] == TUMOR_SEEN].value_counts()
    like = f" (most like {', '.join(f'{name} in {number:,}' for name, number in types.items())})" if len(types) else ""
    words = {TUMOR_SEEN: f"with a tumor{like}", POSSIBLE: "with a possible one", NONE_SEEN: "with none seen"}
    totals = ", ".join(f"{present[name]:,} {text}" for name, text in words.items() if name in present)
    flags = {"defer": "for a person to decide", "unfamiliar": "as unlike what the model learned from"}
    flagged = "; ".join(f"{rows[flag].eq(True).sum():,} {words}" for flag, words in flags.items() if flag in rows)
    return f"{count(len(rows), noun)}: {totals}." + (f" Flagged: {flagged}." if flagged else "")


def _opinions(scans: pd.DataFrame, named: bool) -> str:
    given = scans[scans["agreement"].notna()]
    tool = given["outlined_by"].iloc[0] if named else "another tool"
    text = (
        f"The outlines of {count(len(given), 'scan')} are from {tool}, and the model's are a second opinion. "
        f"It disputes {int(given['disputed'].sum()):,}. The median Dice is {given['agreement'].median():.2f}."
    )
    own = len(scans) - len(given)
    return f"{text} For want of a mask, the model outlined {count(own, 'scan')} itself." if own else text


def _label_volumes(results: Results, named: bool) -> Section | None:
    table = label_volumes_table(results.judged)
    if not (len(table) and named):
        return None
    dates = {scan.study: scan.date or scan.session for scan in results.judged}
    volumes = table.pivot_table("volume_ml", ["patient", "study"], "name", "first", 0, sort=False).reset_index()
    volumes = volumes.assign(study=volumes["study"].map(dates)).rename(columns={"patient": "Patient", "study": "Visit"})
    return Section("Each label's volume", "In millilitres. label_volumes.csv lists them all.", [volumes.head(MAX_ROWS)])


def _split(rows: pd.DataFrame, by: str | None) -> Section | None:
    if not by or (column := column_named(by, rows)) not in rows:
        return None
    return Section(f"By {by}", tables=[pd.crosstab(rows[column].rename(by), rows["prediction"]).reset_index()])


def _passed_over(series: pd.DataFrame, named: bool) -> Section | None:
    if not len(series):
        return None
    shown = series[["patient", "series", "reason"] if named else ["sequence", "reason"]].head(MAX_ROWS)
    text = "passed_over.csv lists them all, and a corrected studies.csv or --series chooses otherwise."
    return Section("Series passed over", text, [shown.rename(columns=str.capitalize)])
