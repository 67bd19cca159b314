"""The report on predictions that have no labels."""

from pathlib import Path

import pandas as pd

from calfuse.datasets.slices import SliceSet
from calfuse.predictions import Predictions
from calfuse.report import figures
from calfuse.report.evaluation import MOST_ROWS, unreadable_section
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.pictures import Gallery, image_name, short
from calfuse.report.wording import count

_MOST_PICTURES = 30
_MOST_VOLUMES = 12


def describe_answer(row: pd.Series) -> str:
    flags = "".join(f", {flag}" for flag in ("defer", "unfamiliar") if row.get(flag))
    return f"{row['prediction']} {row['confidence']:.1%}{flags}"


def write_prediction_report(
    folder: Path, predictions: Predictions, slices: SliceSet, about: str, gallery: Gallery | None, note: str
) -> Path:
    table = predictions.table
    totals = ", ".join(f"{number:,} {name}" for name, number in table["prediction"].value_counts().items())
    findings = [f"{count(len(table), 'slice')} classified: {totals}."]
    if "defer" in table:
        findings.append(f"Flagged to defer to a person, for low confidence: {table['defer'].sum():,}.")
    if "unfamiliar" in table:
        findings.append(f"Flagged as unfamiliar, so that confidence means little: {table['unfamiliar'].sum():,}.")
    findings.append("There are no labels here, so nothing shows whether these answers or their confidence are right.")
    sections = [_volumes(predictions, slices), _answers(table, gallery), unreadable_section(slices.unreadable)]
    return write_report(folder, "Predictions", about, findings, sections, note)


def _volumes(predictions: Predictions, slices: SliceSet) -> Section | None:
    volumes = slices.table["volume"]
    names = volumes[volumes != ""].unique()
    plots = []
    for number, name in enumerate(names[:_MOST_VOLUMES], 1):
        part = predictions.where(volumes == name)
        figure = figures.along_slices(part.table["slice"].tolist(), part.probabilities.numpy(), predictions.classes)
        plots.append(Plot(f"volume_{number}", figure, short(name)))
    text = "Each slice is classified alone. No rule for a whole volume has been validated."
    more = f" The first {_MOST_VOLUMES} of {len(names):,} volumes are drawn." * (len(names) > _MOST_VOLUMES)
    return Section("Along the slices", text + more, plots=plots) if plots else None


def _answers(table: pd.DataFrame, gallery: Gallery | None) -> Section:
    if gallery:
        shown = table.iloc[:: -(-len(table) // _MOST_PICTURES)]
        more = f" These are {len(shown)} evenly spaced rows of predictions.csv." * (len(shown) < len(table))
        return Section("Slices", gallery.legend + more, cards=gallery.explained(shown, describe_answer))
    rows = [(short(image_name(row)), describe_answer(row)) for _, row in table.head(MOST_ROWS).iterrows()]
    return Section("Slices", "predictions.csv has every row.", [pd.DataFrame(rows, columns=["Image", "Answer"])])
