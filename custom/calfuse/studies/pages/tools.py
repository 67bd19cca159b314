"""The report on several tools' masks against one reference."""

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from calfuse.evaluation.predictions import group_numbers
from calfuse.evaluation.summary import write_summary
from calfuse.report.page import MAX_ROWS, Card, Linked, Page, Section
from calfuse.report.phrases import count, interval_note, with_interval
from calfuse.report.pictures import outlined
from calfuse.report.slice_conclusions import best_and_worst, too_small
from calfuse.scans.tables import write_table
from calfuse.studies.pages.scan_conclusions import ahead_in, better_tool, not_measured, outline_sentence, scan_methods
from calfuse.studies.pages.scans import figures_section, figures_table, has_intervals, outline_plots
from calfuse.studies.scoring.tools import ToolComparison, WorstCase

_PAIRED = {
    "dice": ("Dice", "thousandths"),
    "surface_dice": ("Surface Dice", "thousandths"),
    "hd95_mm": ("HD95 in mm", "tenths"),
    "found": ("Detected lesions per scan", "short"),
    "false": ("False positives per scan", "short"),
}


def write_tools_report(page: Page, comparison: ToolComparison) -> None:
    """Also writes `metrics.json` and, for several tools, `differences.csv`."""
    summaries, unmatched = comparison.summaries, comparison.unmatched
    tools = {str(name): rows for name, rows in comparison.cases.groupby("model", sort=False)}
    sentences = too_small(len(group_numbers(comparison.cases.drop_duplicates("case")["patient"]).unique()))
    for lead in comparison.leads:
        reasons = ahead_in(lead.first, lead.second, summaries) + ahead_in(lead.second, lead.first, summaries)
        sentences.append(better_tool(lead) + reasons)
    for name, summary in summaries.items():
        sentences.append(f"{name}, on {count(len(tools[name]), 'scan')}: {outline_sentence(summary)}")
    sections = [figures_section(summaries, outline_plots(tools))]
    if page.gallery and comparison.worst:
        worst = ", and ".join(f"{one.case} for {one.tool} (Dice {one.dice:.2f})" for one in comparison.worst)
        sentences.append(Linked.to("Worst cases", f"The worst case is {worst}."))
        text = "The slice with the largest difference, cropped to the lesion."
        text += " The reference is grey, and the tool's outline orange."
        sections.append(Section("Worst cases", text, cards=[_card(one) for one in comparison.worst]))
    if len(tools) > 1:
        write_table(comparison.differences, page.folder / "differences.csv")
        sections.append(_paired(comparison.differences))
    for name, summary in summaries.items():
        if by := summary.get("by"):
            dice = {value: one["mean_dice"] for value, one in by["values"].items()}
            sentences += best_and_worst(by["column"], f"mean Dice of {name}", dice, "short")
            table = figures_table(by["values"])
            sections.append(Section(f"{name} by {by['column']}", tables=[table], name=f"by_{len(sections)}"))
    sentences += not_measured(next(iter(summaries.values())))
    for name, rows in unmatched.groupby("model", sort=False):
        sentences.append(f"Warning: {count(len(rows), 'case')} of {name} could not be scored, as unmatched.csv lists.")
    if len(unmatched) and page.gallery:
        text = "No figure counts these, which flatters a tool that failed on them."
        sections.append(Section("Cases not scored", text, [unmatched.head(MAX_ROWS).rename(columns=str.capitalize)]))
    write_summary({name: {"by_scan": one} for name, one in summaries.items()}, page.folder)
    sections.append(Section("Methods", scan_methods(comparison.reference_labels, has_intervals(summaries))))
    page.write("Outlines", sentences, sections)


def _paired(differences: pd.DataFrame) -> Section:
    cells: dict[str, dict[str, str]] = {}
    for first, second, metric, difference, low, high, _ in differences.itertuples(index=False):
        title, style = _PAIRED[metric]
        score = {"value": difference, "interval": (low, high) if pd.notna(low) else None}
        cells.setdefault(f"{first} minus {second}", {})[title] = with_interval(style, score)
    text = "Mean differences on the cases that both tools have." + interval_note(differences["low"].notna().any())
    return Section("Paired differences", text, [pd.DataFrame(cells).reset_index(names="Figure")])


def _card(worst: WorstCase) -> Card:
    """Cropped to both, with a margin."""
    both = [Image.fromarray(one).convert("L") for one in (worst.reference, worst.outline)]
    left, top, right, bottom = Image.fromarray(worst.reference | worst.outline).getbbox() or (0, 0, *both[0].size)
    margin = max(right - left, bottom - top) // 8 + 2
    box = left - margin, top - margin, right + margin, bottom + margin
    reference, outline = (ImageOps.pad(one.crop(box), (320, 320)) for one in both)
    picture = outlined(reference.point(lambda value: value // 2), np.asarray(outline))
    return Card([picture], [f"{worst.tool}: {worst.case}, Dice {worst.dice:.2f}"])
