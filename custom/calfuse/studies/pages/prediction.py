"""The report on predictions that have no labels."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from calfuse.inference.description import Description
from calfuse.report.page import MAX_ROWS, Section, write_report
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, unreadable_section
from calfuse.scans.catalog.columns import column_named
from calfuse.studies.measuring.follow_up import FollowUp
from calfuse.studies.pages.cases import cases_section
from calfuse.studies.pages.follow_up import changes_section
from calfuse.studies.results.records import Results
from calfuse.studies.results.tables import label_volumes_table, scans_table
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, UNSTATED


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
    findings = [
        _counts(table, noun, model) for table, noun in ((scans, "scan"), (singles, "single slice")) if len(table)
    ]
    left_out = [f"{len(results.passed_over):,} other series got no verdict."] if results.passed_over else []
    left_out += [f"{count(len(results.unreadable), 'file')} could not be read."] if results.unreadable else []
    findings[-1:] = [" ".join([*findings[-1:], *left_out])]
    named, notes = gallery is not None, followed.notes
    if "agreement" in scans:
        findings.insert(1, _opinions(scans, named))
    if notes:
        findings.append(notes[0] if named and len(notes) == 1 else "Some patients' visits are not compared.")
    cases = cases_section(results.scans, model, folder, gallery, followed)
    sections = [
        cases and replace(cases, is_open=True),
        changes_section(followed, named),
        Section("Visits that are not compared", " ".join(notes[:MAX_ROWS])) if named and len(notes) > 1 else None,
        _label_volumes(results, named),
        _split(scans if len(scans) else singles, by),
        _passed_over(pd.DataFrame(results.passed_over), named),
        unreadable_section(pd.DataFrame(results.unreadable), named),
    ]
    return write_report(folder, "Predictions", subtitle, findings, sections, model.note)


def _counts(rows: pd.DataFrame, noun: str, model: Description) -> str:
    present = rows["presence"].value_counts()
    words = {TUMOR_SEEN: "a tumor", POSSIBLE: "a possible tumor", NONE_SEEN: "no tumor seen"}
    totals = ", ".join(f"{present.get(name, 0):,} with {text}" for name, text in words.items())
    if model.absent not in model.classes and UNSTATED in present:
        totals = ", ".join(f"{number:,} {name}" for name, number in rows["prediction"].value_counts().items())
    flagged = (rows["defer"].eq(True) | rows["unfamiliar"].eq(True)).sum()
    types = f" The types that the model can suggest are {', '.join(model.types)}." if TUMOR_SEEN in present else ""
    return f"{count(len(rows), noun)}: {totals}. Flagged for review: {flagged:,}.{types}"


def _opinions(scans: pd.DataFrame, named: bool) -> str:
    given = scans[scans["agreement"].notna()]
    tool = given["outlined_by"].iloc[0] if named else "another tool"
    text = (
        f"The outlines of {count(len(given), 'scan')} are from {tool}. As a second opinion, the model confirms "
        f"{given['confirmed'].eq(True).sum():,} and disputes {given['disputed'].eq(True).sum():,}."
    )
    own = len(scans) - len(given)
    return f"{text} It outlined {count(own, 'scan')} that had no mask." if own else text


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
    text = "passed_over.csv lists them all. To judge another series, correct studies.csv or use --series."
    return Section("Series passed over", text, [shown.rename(columns=str.capitalize)])
