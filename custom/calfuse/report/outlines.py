"""The report on several tools' masks against one reference."""

from collections.abc import Collection
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.catalog.columns import column_named
from calfuse.reading.labels import Labels
from calfuse.report.clinical import with_interval
from calfuse.report.conclusions import best_and_worst, better_tool, not_measured, outline_sentence
from calfuse.report.methods import scan_methods
from calfuse.report.page import MOST_ROWS, Section, write_report
from calfuse.report.patient_sections import RULES, figures_table, outline_plots
from calfuse.report.patients import estimate, patient_groups, summarise_outlines
from calfuse.report.phrases import count
from calfuse.report.summary import Summary, values_of, write_summary
from calfuse.tables import write_table

_PAIRED = {
    "dice": ("Dice", "thousandths"),
    "surface_dice": ("Surface Dice", "thousandths"),
    "hd95_mm": ("HD95 in mm", "tenths"),
    "found": ("Lesions found in a scan", "short"),
    "false": ("False lesions in a scan", "short"),
}


def write_outline_report(
    folder: Path,
    cases: pd.DataFrame,
    unmatched: pd.DataFrame,
    by: str | None,
    note: str,
    named: bool,
    labels: Collection[Labels],
) -> tuple[list[str], Path]:
    """Writes `metrics.json` and, for several tools, `differences.csv`. Returns the findings and the page's path."""
    tools = {str(name): rows.reset_index(drop=True) for name, rows in cases.groupby("model", sort=False)}
    summaries = {name: summarise_outlines(rows) for name, rows in tools.items()}
    sentences = [
        f"{name}, on {count(len(tools[name]), 'scan')}: {outline_sentence(one)}" for name, one in summaries.items()
    ]
    sections = [Section("By patient", RULES, [figures_table(summaries)], outline_plots(tools))]
    if len(tools) > 1:
        differences, sentences = _differences(tools), [*_better(tools, summaries), *sentences]
        write_table(differences, folder / "differences.csv")
        sections.append(_paired(differences))
    for name, rows in tools.items() if by else ():
        parts = {
            value: summarise_outlines(rows[own]) for value, own in values_of(rows, column_named(by or "", rows)).items()
        }
        summaries[name]["by"] = {"column": by, "values": parts}
        dice = {value: one["mean_dice"] for value, one in parts.items()}
        sentences += best_and_worst(str(by), f"mean Dice of {name}", dice, "short")
        sections.append(Section(f"{name} by {by}", tables=[figures_table(parts)], name=f"by_{len(sections)}"))
    sentences += not_measured(next(iter(summaries.values())))
    for name, rows in unmatched.groupby("model", sort=False):
        sentences.append(f"Warning: {count(len(rows), 'case')} of {name} could not be scored, as unmatched.csv lists.")
    if len(unmatched) and named:
        listed = unmatched.head(MOST_ROWS).rename(columns=str.capitalize)
        sections.append(
            Section("Cases not scored", "No figure counts these, which flatters a tool that failed on them.", [listed])
        )
    write_summary({name: {"by_scan": one} for name, one in summaries.items()}, folder)
    sections.append(Section("Methods", scan_methods(labels)))
    return sentences, write_report(
        folder, "Outlines", f"{count(len(tools), 'tool')} against one reference.", sentences, sections, note
    )


def _better(tools: dict[str, pd.DataFrame], summaries: dict[str, Summary]) -> list[str]:
    """The tool with the highest mean Dice against each other."""
    best, sentences = max(tools, key=lambda name: summaries[name]["dice"] or 0), []
    for other in (name for name in tools if name != best):
        both = tools[best].merge(tools[other], on=["case", "patient"])
        gaps = both["dice_x"] - both["dice_y"]
        sentences.append(better_tool(best, other, gaps, estimate(gaps, patient_groups(both), np.mean)))
    return sentences


def _differences(tools: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = []
    for first, second in combinations(tools, 2):
        both = tools[first].merge(tools[second], on=["case", "patient"])
        for metric in _PAIRED:
            mean = estimate(both[f"{metric}_x"] - both[f"{metric}_y"], patient_groups(both), np.mean)
            rows.append((first, second, metric, mean["value"], *(mean["interval"] or (None, None)), mean["n"]))
    return pd.DataFrame(rows, columns=["first", "second", "metric", "difference", "low", "high", "n"])


def _paired(differences: pd.DataFrame) -> Section:
    cells: dict[str, dict[str, str]] = {}
    for first, second, metric, difference, low, high, _ in differences.itertuples(index=False):
        title, style = _PAIRED[metric]
        score = {"value": difference, "interval": (low, high) if pd.notna(low) else None}
        cells.setdefault(f"{first} minus {second}", {})[title] = with_interval(style, score)
    text = "Mean differences on the cases that both tools have, with 95% intervals by patient."
    return Section("Paired differences", text, [pd.DataFrame(cells).reset_index(names="Figure")])
