"""The report on several tools' masks against one reference."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from calfuse.evaluation.summary import write_summary
from calfuse.report.page import MAX_ROWS, Card, Linked, Section, write_report
from calfuse.report.phrases import count, interval_note, with_interval
from calfuse.report.pictures import outlined
from calfuse.report.slice_conclusions import best_and_worst, too_small
from calfuse.scans.tables import write_table
from calfuse.studies.pages.methods import scan_methods
from calfuse.studies.pages.scan_conclusions import better_tool, not_measured, outline_sentence, why_better
from calfuse.studies.pages.scans import figures_section, figures_table, has_intervals, outline_plots
from calfuse.studies.scoring.scan_summary import patient_groups
from calfuse.studies.scoring.tools import ToolComparison, WorstCase

_PAIRED = {
    "dice": ("Dice", "thousandths"),
    "surface_dice": ("Surface Dice", "thousandths"),
    "hd95_mm": ("HD95 in mm", "tenths"),
    "found": ("Detected lesions per scan", "short"),
    "false": ("False positives per scan", "short"),
}


def write_tools_report(folder: Path, comparison: ToolComparison, note: str, named: bool) -> tuple[list[str], Path]:
    """Writes `metrics.json` and, for several tools, `differences.csv`. Returns the findings and the page's path."""
    summaries, unmatched = comparison.summaries, comparison.unmatched
    tools = {str(name): rows for name, rows in comparison.cases.groupby("model", sort=False)}
    sentences = too_small(len(patient_groups(comparison.cases.drop_duplicates("case")).unique()))
    sentences += [better_tool(lead) + why_better(lead, summaries) for lead in comparison.leads]
    sentences += [
        f"{name}, on {count(len(tools[name]), 'scan')}: {outline_sentence(one)}" for name, one in summaries.items()
    ]
    sections = [figures_section(summaries, outline_plots(tools))]
    if named and comparison.worst:
        worst = ", and ".join(f"{one.case} for {one.tool} (Dice {one.dice:.2f})" for one in comparison.worst)
        sentences.append(Linked.to("Worst cases", f"The worst case is {worst}."))
        text = "The slice with the largest difference, cropped to the lesion."
        text += " The reference is grey, and the tool's outline orange."
        sections.append(Section("Worst cases", text, cards=[_card(one) for one in comparison.worst]))
    if len(tools) > 1:
        write_table(comparison.differences, folder / "differences.csv")
        sections.append(_paired(comparison.differences))
    for name, summary in summaries.items():
        if by := summary.get("by"):
            dice = {value: one["mean_dice"] for value, one in by["values"].items()}
            sentences += best_and_worst(by["column"], f"mean Dice of {name}", dice, "short")
            sections.append(
                Section(f"{name} by {by['column']}", tables=[figures_table(by["values"])], name=f"by_{len(sections)}")
            )
    sentences += not_measured(next(iter(summaries.values())))
    for name, rows in unmatched.groupby("model", sort=False):
        sentences.append(f"Warning: {count(len(rows), 'case')} of {name} could not be scored, as unmatched.csv lists.")
    if len(unmatched) and named:
        text = "No figure counts these, which flatters a tool that failed on them."
        sections.append(Section("Cases not scored", text, [unmatched.head(MAX_ROWS).rename(columns=str.capitalize)]))
    write_summary({name: {"by_scan": one} for name, one in summaries.items()}, folder)
    sections.append(Section("Methods", scan_methods(comparison.reference_labels, has_intervals(summaries))))
    subtitle = f"{count(len(tools), 'tool')} against one reference."
    return sentences, write_report(folder, "Outlines", subtitle, sentences, sections, note)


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
