"""The report on predictions that have no labels."""

from pathlib import Path

import pandas as pd

from calfuse.datasets.slices import SliceSet
from calfuse.inference.description import Description
from calfuse.inference.scans import Judgement
from calfuse.report import figures
from calfuse.report.cases import cases_section
from calfuse.report.evaluation import MOST_ROWS, unreadable_section
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.pictures import Gallery
from calfuse.report.wording import count

_MOST_PICTURES = 30
_MOST_VOLUMES = 12


def describe_answer(row: pd.Series) -> str:
    flags = "".join(f", {flag}" for flag in ("defer", "unfamiliar") if row.get(flag))
    reason = f" ({row['reason']})" if row.get("reason") else ""
    return f"{row['prediction']} {row['confidence']:.1%}{flags}{reason}"


def write_prediction_report(
    folder: Path,
    judgement: Judgement,
    slices: SliceSet,
    about: str,
    gallery: Gallery | None,
    model: Description,
    by: str | None,
) -> Path:
    """With no `gallery`, the page names no file, patient or series either."""
    table = judgement.predictions.table
    loose = table[~slices.table["whole"]]
    answers = pd.DataFrame([case.answer for case in judgement.cases])
    findings = [
        sentence
        for rows, noun in ((answers, "scan"), (loose, "single slice"))
        if len(rows)
        for sentence in _counts(rows, noun)
    ]
    if len(judgement.passed_over):
        findings.append(f"{len(judgement.passed_over):,} more series passed over, as passed_over.csv lists.")
    if len(slices.unreadable):
        findings.append(f"{count(len(slices.unreadable), 'file')} could not be read, as unreadable.csv lists.")
    findings.append("There are no labels here, so nothing shows whether these answers or their confidence are right.")
    sections = [
        cases_section(judgement, model.absent, folder, gallery is not None),
        _split(answers if len(answers) else loose, by),
        _answers(loose, gallery) if len(loose) else None,
        _passed_over(judgement.passed_over) if gallery else None,
        unreadable_section(slices.unreadable) if gallery else None,
        _volumes(judgement),
    ]
    return write_report(folder, "Predictions", about, findings, sections, model.note)


def _counts(rows: pd.DataFrame, noun: str) -> list[str]:
    totals = ", ".join(f"{number:,} {name}" for name, number in rows["prediction"].value_counts().items())
    flags = {"defer": "to defer to a person", "unfamiliar": "as unfamiliar, so that confidence means little"}
    flagged = "; ".join(f"{rows[flag].sum():,} {words}" for flag, words in flags.items() if flag in rows)
    return [f"{count(len(rows), noun)}: {totals}." + f" Flagged: {flagged}." * bool(flagged)]


def _split(rows: pd.DataFrame, by: str | None) -> Section | None:
    if by not in rows:
        return None
    return Section(f"By {by}", tables=[pd.crosstab(rows[by], rows["prediction"]).reset_index()])


def _passed_over(series: pd.DataFrame) -> Section | None:
    shown = series[["patient", "series", "reason"]].head(MOST_ROWS).rename(columns=str.capitalize)
    return Section("Series passed over", "--series chooses otherwise.", [shown]) if len(series) else None


def _volumes(judgement: Judgement) -> Section | None:
    predictions, plots = judgement.predictions, []
    for number, case in enumerate(judgement.cases[:_MOST_VOLUMES], 1):
        part = predictions.where(predictions.table.index.isin(case.rows))
        figure = figures.along_slices(part.table["slice"].tolist(), part.probabilities.numpy(), predictions.classes)
        plots.append(Plot(f"volume_{number}", figure, f"Row {number} of scans.csv"))
    more = f" The first {_MOST_VOLUMES} scans are drawn." * (len(judgement.cases) > _MOST_VOLUMES)
    return (
        Section("Along the slices", "Each class's probability, slice by slice." + more, plots=plots) if plots else None
    )


def _answers(table: pd.DataFrame, gallery: Gallery | None) -> Section:
    if gallery:
        shown = table.iloc[:: -(-len(table) // _MOST_PICTURES)]
        more = f" These are {len(shown)} evenly spaced rows of predictions.csv." * (len(shown) < len(table))
        return Section("Slices", gallery.legend + more, cards=gallery.explained(shown, describe_answer))
    rows = [(index + 1, describe_answer(row)) for index, row in table.head(MOST_ROWS).iterrows()]
    return Section("Slices", "predictions.csv has every row.", [pd.DataFrame(rows, columns=["Row", "Answer"])])
