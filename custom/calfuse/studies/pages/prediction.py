"""What `predict` reports, on its page and in the terminal."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from calfuse.inference.description import Description
from calfuse.report.page import MAX_ROWS, Page, Section
from calfuse.report.phrases import count
from calfuse.report.pictures import image_name, short_path, unreadable_section
from calfuse.runs import folder as run
from calfuse.scans.catalog.columns import column_named
from calfuse.studies.measuring.follow_up import Change, FollowUp
from calfuse.studies.pages.cases import cases_section, describe_size, describe_verdict
from calfuse.studies.pages.follow_up import changes_section, describe_change
from calfuse.studies.results.records import Results, ScanResult, Unreadable
from calfuse.studies.results.tables import label_volumes_table, scans_table
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, UNSTATED, describe_place

_MAX_LINES = 40


def write_predictions(page: Page, results: Results, followed: FollowUp, model: Description, by: str | None) -> None:
    scans = scans_table(results.volumes, model.classes)
    singles = scans_table([scan for scan in results.judged if scan.is_slice], model.classes)
    tables = {"scan": scans, "single slice": singles}
    findings = [_counts(table, noun, model) for noun, table in tables.items() if len(table)]
    left_out = [f"{len(results.passed_over):,} other series got no verdict."] if results.passed_over else []
    left_out += [f"{count(len(results.unreadable), 'file')} could not be read."] if results.unreadable else []
    findings[-1:] = [" ".join([*findings[-1:], *left_out])]
    named, notes = page.gallery is not None, followed.notes
    if "agreement" in scans:
        findings.insert(1, _opinions(scans, named))
    if notes:
        findings.append(notes[0] if named and len(notes) == 1 else "Some patients' visits are not compared.")
    cases = cases_section(page, results.scans, model, followed)
    sections = [
        cases and replace(cases, is_open=True),
        changes_section(followed, named),
        Section("Visits that are not compared", " ".join(notes[:MAX_ROWS])) if named and len(notes) > 1 else None,
        _label_volumes(results, named),
        _split(scans if len(scans) else singles, by),
        _passed_over(pd.DataFrame(results.passed_over), named),
        unreadable_section(pd.DataFrame(results.unreadable), named),
    ]
    closing = [*closing_lines(results, model, followed.changes), *notes, f"Scans: {page.folder / run.SCANS}"]
    replace(page, closing=closing).write("Predictions", findings, sections, echo=False)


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


def describe_answer(scan: ScanResult) -> str:
    """A slice's or a scan's verdict, size and flags."""
    verdict = scan.verdict
    parts = [describe_verdict(verdict)]
    if verdict.lesions:
        place = describe_place(verdict.lesions[verdict.leading])
        lesions = count(len(verdict.lesions), "lesion") + (f", {place}" if place else "")
        parts += filter(None, [lesions, describe_size(verdict, bool(verdict.opinion))])
    parts += [", ".join(verdict.flags)] if verdict.flags else []
    return "; ".join(parts) + (f" ({scan.reason()})" if scan.reason() else "")


def closing_lines(results: Results, model: Description, changes: Sequence[Change] = ()) -> list[str]:
    """What was passed over, then the verdicts. Of a long list, the tumors and the flagged scans are kept."""
    lines = [f"Passed over {one.series} of {short_path(one.path)}: {one.reason}." for one in results.passed_over]
    if len(lines) > _MAX_LINES // 4:
        lines = [f"Passed over {len(lines):,} series, as passed_over.csv lists."]
    scans = sorted(results.scans, key=_priority) if len(results.scans) > _MAX_LINES else results.scans
    lines += [_scan_line(scan) for scan in scans[:_MAX_LINES]]
    if len(scans) > _MAX_LINES:
        lines.append(f"And {len(scans) - _MAX_LINES:,} more, in scans.csv.")
    if any(scan.verdict.type_confidence for scan in results.judged):
        lines.append(f"The model suggests only these types, and a tumor may be of another: {', '.join(model.types)}.")
    lines += [f"{one.patient}, {one.earlier} to {one.later}: {describe_change(one)}" for one in changes[:_MAX_LINES]]
    return lines


def _priority(scan: ScanResult | Unreadable) -> tuple[bool, bool]:
    if isinstance(scan, Unreadable):
        return False, True
    return scan.verdict.presence == NONE_SEEN, not scan.verdict.defer


def _scan_line(scan: ScanResult | Unreadable) -> str:
    if isinstance(scan, Unreadable):
        return f"{short_path(scan.path)}: not read; it {scan.problem}"
    name = " ".join(filter(None, [scan.patient, scan.date, short_path(image_name(vars(scan)))]))
    return f"{name}: {describe_answer(scan)}"
