"""Several models on one test set: means over seeds, paired differences and their report."""

from dataclasses import replace

import pandas as pd
import torch

from calfuse.evaluation.comparison import PAIRED_METRICS, Comparison, Models, summary_table, unlinked
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import write_summary
from calfuse.metrics.tally import HEADLINE
from calfuse.report import figures
from calfuse.report.page import Page, Plot, Section, Sections
from calfuse.report.phrases import count, format_interval, format_value, interval_note
from calfuse.report.slice_conclusions import NAMES, by_chance, chance_fault, overlap
from calfuse.scans.tables import write_table


def write_comparison(page: Page, comparison: Comparison, by: str | None = None, more: Sections = ()) -> None:
    """Also writes `summary.csv`, `differences.csv` and `metrics.json`."""
    models, first, scores = comparison.models, comparison.first, comparison.scores
    summary, differences = comparison.summary, comparison.differences
    write_table(summary, page.folder / "summary.csv")
    write_table(differences, page.folder / "differences.csv")
    write_summary(scores, page.folder)

    findings = [_ranking(summary, differences, first), overlap(first.table), by_chance(next(iter(scores.values()))[0])]
    for name, runs in models.items():
        findings += sorted({f"Warning: {name} {fault}." for one in scores[name] if (fault := chance_fault(one))})
        findings += sorted({f"{name}: {run.remark}" for run in runs if run.remark})
    findings.append("Intervals show how the test patients could have fallen. They leave out variation between seeds.")
    pooled = {
        name: (torch.cat([run.probabilities for run in runs]), first.labels.repeat(len(runs)))
        for name, runs in models.items()
    }
    caption = "Reliability, with each model's runs pooled. Points under the diagonal are overconfident."
    plots = [
        Plot("reliability", figures.reliability_of_each(pooled), caption),
        Plot("risk_coverage", figures.risk_coverage(pooled), "Risk and coverage, with each model's runs pooled."),
    ]
    for number, (name, runs) in enumerate(models.items(), 1):
        figure = figures.reliability(runs[0].probabilities, first.labels)
        plots.append(Plot(f"reliability_{number}", figure, f"Reliability of {name}" + ", first run" * (len(runs) > 1)))
    sections = [results_section(summary), _paired(differences) if len(differences) else None, _unlinked(models), *more]
    sections.append(Section("Curves", plots=plots))
    for number, (value, table) in enumerate(comparison.by.items(), 1):
        sections.append(replace(results_section(table), title=f"{by}: {value}", name=f"by_{number}_{value}"))
    page.write("Comparison", findings, sections)


def _ranking(summary: pd.DataFrame, differences: pd.DataFrame, first: Predictions) -> str:
    # An ensemble beating its own members says nothing about architectures.
    single = summary[~summary["architecture"].str.endswith("ensemble")]
    single = single if len(single) else summary
    best = single.loc[single["nll_mean"].idxmin()]
    name = best["architecture"]
    scores = f"{best['nll_mean']:.4f}, at {best['accuracy_mean']:.1%} accuracy on {count(len(first.table), 'slice')}"
    if len(single) == 1:
        return f"{name} has an NLL of {scores}."
    nll = differences[differences["metric"] == "nll"].astype({"low": float, "high": float})
    clear = {frozenset(pair) for pair in nll[(nll["low"] > 0) | (nll["high"] < 0)][["first", "second"]].to_numpy()}
    others = [other for other in single["architecture"] if other != name]
    sentence = f"{name} has the lowest NLL: {scores}."
    if behind := [other for other in others if {name, other} in clear]:
        sentence += f" Its lead over {' and '.join(behind)} is beyond the test set's noise."
    if level := [other for other in others if {name, other} not in clear]:
        sentence += f" This test set cannot tell it from {' or '.join(level)}."
    return sentence


def results_section(summary: pd.DataFrame) -> Section:
    def cell(row: pd.Series, metric: str) -> str:
        spread = f" ± {format_value(metric, row[f'{metric}_std'])}" if row["runs"] > 1 else ""
        return format_value(metric, row[f"{metric}_mean"]) + spread

    rows = [(NAMES[metric], *(cell(row, metric) for _, row in summary.iterrows())) for metric in HEADLINE]
    floors = [format_value("ece", floor) for floor in summary["ece_noise_floor"]]
    rows.insert(HEADLINE.index("ece") + 1, ("ECE's noise floor", *floors))
    for metric in PAIRED_METRICS:
        ends = zip(summary[f"{metric}_low"], summary[f"{metric}_high"], strict=True)
        rows.append((f"{NAMES[metric]}, 95% interval", *(format_interval(metric, interval) for interval in ends)))
    table = pd.DataFrame([("Runs", *map(str, summary["runs"])), *rows], columns=["", *summary["architecture"]])
    return Section("Results", "Mean ± standard deviation over seeds.", [table])


def _unlinked(models: Models) -> Section | None:
    if not (new := unlinked(models)):
        return None
    counts = next(iter(new.values()))[0].table["label"].value_counts().sort_index()
    text = (
        f"These {count(int(counts.sum()), 'slice')} have no link to the training data: "
        f"{', '.join(f'{number:,} {name}' for name, number in counts.items())}. "
        "Their mix of classes may differ from the whole set's."
    )
    return replace(results_section(summary_table(new)), title="Unlinked slices", text=text)


def scaling_section(table: pd.DataFrame) -> Section:
    shown = {"Model": table["architecture"], "Scaling": table["scaling"]}
    shown["Temperature"] = [format_value("thousandths", value) for value in table["temperature"]]
    titles = NAMES | {"ece_noise_floor": "ECE's noise floor"}
    shown |= {title: [format_value(metric, value) for value in table[metric]] for metric, title in titles.items()}
    text = "Each temperature was fitted on validation slices, by NLL. A row is the mean of a model's runs."
    return Section("Before and after temperature scaling", text, [pd.DataFrame(shown)], name="temperature")


def _paired(differences: pd.DataFrame) -> Section:
    cells: dict[str, dict[str, str]] = {}
    for one, other, metric, difference, low, high in differences.itertuples(index=False):
        text = f"{format_value(metric, difference)} ({format_interval(metric, (low, high))})"
        cells.setdefault(f"{one} minus {other}", {})[NAMES[metric]] = text
    text = "Differences on the same slices. Rank by NLL or Brier, which need no bins."
    text += interval_note(differences["low"].notna().any())
    return Section("Paired differences", text, [pd.DataFrame(cells).T.reset_index(names="Models")])
