"""Several models on one test set: means over seeds, paired differences and their report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pandas as pd
import torch

from calfuse.catalog.columns import column_named
from calfuse.errors import CalfuseError
from calfuse.metrics.intervals import headline_intervals, paired_difference
from calfuse.metrics.tally import HEADLINE, Tally
from calfuse.report import figures
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.phrases import count, show, span
from calfuse.report.summary import headline, noise_floor, split_by, summarise, write_summary
from calfuse.report.wording import NAMES, chance_fault, overlap
from calfuse.results.predictions import Predictions
from calfuse.tables import write_table

# For each model, its runs.
Models = Mapping[str, Sequence[Predictions]]
# Means over rows, so they average over seeds and pair by row. ECE does neither.
_PAIRED = ("accuracy", "brier", "nll")


def write_comparison(
    folder: Path, models: Models, subtitle: str, note: str = "", by: str | None = None
) -> tuple[list[str], Path]:
    """Write `summary.csv`, `differences.csv`, `metrics.json` and the report. Returns its findings and path."""
    first = next(iter(models.values()))[0]
    models = {name: [_aligned(run, first, name) for run in runs] for name, runs in models.items()}
    if by:  # The first table's column serves them all.
        column = column_named(by, first.table)
        models = {
            name: [replace(run, table=run.table.assign(**{column: first.table[column]})) for run in runs]
            for name, runs in models.items()
        }
    summary = pd.DataFrame([_summary_row(name, runs, first) for name, runs in models.items()])
    differences = pd.DataFrame(
        _differences(models, first), columns=["first", "second", "metric", "difference", "low", "high"]
    )
    write_table(summary, folder / "summary.csv")
    write_table(differences, folder / "differences.csv")
    scores = {name: [summarise(run, by) for run in runs] for name, runs in models.items()}
    write_summary(scores, folder)

    findings = [_ranking(summary, differences, first), overlap(first.table)]
    chance = next(iter(scores.values()))[0]["chance"]
    findings.append(
        f"A model that ignores the image would score {chance['accuracy']:.1%}, with an NLL of {chance['nll']:.4f}."
    )
    for name, runs in models.items():
        findings += sorted({f"Warning: {name} {fault}." for one in scores[name] if (fault := chance_fault(one))})
        findings += sorted({f"{name}: {run.remark}" for run in runs if run.remark})
    findings.append("Intervals show how the test patients could have fallen. They leave out variation between seeds.")
    pooled = {
        name: (torch.cat([run.probabilities for run in runs]), first.labels.repeat(len(runs)))
        for name, runs in models.items()
    }
    plots = [Plot("risk_coverage", figures.risk_coverage(pooled), "Risk and coverage, with each model's runs pooled.")]
    for number, (name, runs) in enumerate(models.items(), 1):
        figure = figures.reliability(runs[0].probabilities, first.labels)
        plots.append(
            Plot(f"reliability_{number}", figure, f"Reliability of {name}" + (", first run" if len(runs) > 1 else ""))
        )
    sections = [_results(summary), _paired(differences) if len(differences) else None, Section("Curves", plots=plots)]
    for number, value in enumerate(split_by(first, by) if by else (), 1):
        parts = {name: [split_by(run, by or "")[value] for run in runs] for name, runs in models.items()}
        table = pd.DataFrame([_summary_row(name, runs, runs[0]) for name, runs in parts.items()])
        sections.append(replace(_results(table), title=f"{by}: {value}", name=f"by_{number}_{value}"))
    return findings, write_report(folder, "Comparison", subtitle, findings, sections, note)


def _aligned(run: Predictions, first: Predictions, name: str) -> Predictions:
    """The run with its rows in the first table's order."""
    keys = [key for key in ("path", "slice") if key in run.table and key in first.table]
    ours, theirs = (table[[*keys, "label"]].astype("string").fillna("") for table in (run.table, first.table))
    if run.classes == first.classes and ours.equals(theirs):
        return run
    index, wanted = pd.MultiIndex.from_frame(ours), pd.MultiIndex.from_frame(theirs)
    if run.classes != first.classes or not (keys and index.is_unique and wanted.is_unique) or set(index) != set(wanted):
        raise CalfuseError(
            f"{name} has other images, labels or classes than the first table, so they cannot be paired."
        )
    return replace(run, table=run.table.iloc[index.get_indexer(wanted)].reset_index(drop=True))


def _summary_row(name: str, runs: Sequence[Predictions], first: Predictions) -> dict[str, object]:
    scores = pd.DataFrame([headline(run) for run in runs])
    row: dict[str, object] = {"architecture": name, "runs": len(runs), "n": len(first.table)}
    for metric in HEADLINE:
        row |= {f"{metric}_mean": scores[metric].mean(), f"{metric}_std": scores[metric].std()}
    probabilities = torch.cat([run.probabilities for run in runs])
    intervals = headline_intervals(
        probabilities, first.labels.repeat(len(runs)), first.groups.repeat(len(runs)), len(runs)
    )
    for metric in _PAIRED:
        row[f"{metric}_low"], row[f"{metric}_high"] = intervals.get(metric, (None, None))
    return row | {"ece_noise_floor": sum(noise_floor(run)["mean"] for run in runs) / len(runs)}


def _differences(models: Models, first: Predictions) -> list[tuple[object, ...]]:
    by_row = {
        name: Tally(
            torch.stack([Tally.of_rows(run.probabilities, first.labels).sums for run in runs]), len(first.classes)
        ).total()
        for name, runs in models.items()
    }
    rows: list[tuple[object, ...]] = []
    for one, other in combinations(models, 2):
        for metric in _PAIRED:
            a, b = getattr(by_row[one], metric), getattr(by_row[other], metric)
            rows.append(
                (one, other, metric, float((a - b).mean()), *(paired_difference(a, b, first.groups) or (None, None)))
            )
    return rows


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


def _results(summary: pd.DataFrame) -> Section:
    def cell(row: pd.Series, metric: str) -> str:
        spread = f" ± {show(metric, row[f'{metric}_std'])}" if row["runs"] > 1 else ""
        return show(metric, row[f"{metric}_mean"]) + spread

    rows = [(NAMES[metric], *(cell(row, metric) for _, row in summary.iterrows())) for metric in HEADLINE]
    rows.insert(HEADLINE.index("ece") + 1, ("ECE's noise floor", *(show("ece", f) for f in summary["ece_noise_floor"])))
    for metric in _PAIRED:
        ends = zip(summary[f"{metric}_low"], summary[f"{metric}_high"], strict=True)
        rows.append((f"{NAMES[metric]}, 95% interval", *(span(metric, interval) for interval in ends)))
    table = pd.DataFrame([("Runs", *map(str, summary["runs"])), *rows], columns=["", *summary["architecture"]])
    return Section("Results", "Mean ± standard deviation over seeds.", [table])


def _paired(differences: pd.DataFrame) -> Section:
    cells: dict[str, dict[str, str]] = {}
    for one, other, metric, difference, low, high in differences.itertuples(index=False):
        text = f"{show(metric, difference)} ({span(metric, (low, high))})"
        cells.setdefault(f"{one} minus {other}", {})[NAMES[metric]] = text
    text = "Differences on the same slices, with 95% intervals. Rank by NLL or Brier, which need no bins."
    return Section("Paired differences", text, [pd.DataFrame(cells).T.reset_index(names="Models")])
