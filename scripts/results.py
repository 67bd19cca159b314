"""Print the tables of docs/results.md, and draw its figures, from the predictions in results/. It needs no images."""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calfuse.predictions import Predictions
from calfuse.report.comparison import Models, write_comparison
from calfuse.report.summary import Summary, summarise
from calfuse.report.wording import LINK_NAMES, NAMES, show, span

ROOT = Path(__file__).parents[1]
RECIPES = {"new_patients": "Paper's recipe", "calibrated": "Calibrated recipe"}
SHIPPED = "fusion-seed43.csv"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", end="\n\n")


def read_models(folder: Path, prefix: str = "") -> Models:
    models = defaultdict(list)
    for path in sorted(folder.glob("*.csv")):
        models[f"{prefix}`{path.stem.partition('-seed')[0]}`"].append(Predictions.read(path))
    return models


def print_comparison(models: Models) -> None:
    with tempfile.TemporaryDirectory() as work:
        write_comparison(Path(work), models, "")
        summary, differences = (pd.read_csv(Path(work, f"{name}.csv")) for name in ("summary", "differences"))
        runs = json.loads(Path(work, "metrics.json").read_bytes())

    def cell(row: pd.Series, metric: str) -> str:
        text = show(metric, row[f"{metric}_mean"])
        if row["runs"] == 1:
            return f"{text} ({span(metric, runs[row['architecture']][0]['intervals'][metric])})"
        interval = f" ({span(metric, (row[f'{metric}_low'], row[f'{metric}_high']))})" if f"{metric}_low" in row else ""
        return f"{text} ± {show(metric, row[f'{metric}_std'])}{interval}"

    rows = [["Runs", *summary["runs"]]]
    for metric in ("accuracy", "f1", "ece", "brier", "brier_per_class", "nll"):
        rows.append([NAMES[metric], *(cell(row, metric) for _, row in summary.iterrows())])
    rows.insert(4, ["ECE's noise floor", *(show("ece", floor) for floor in summary["ece_noise_floor"])])
    kept = (pd.Series([run["coverage_at_1_percent_risk"] for run in each]).mean() for each in runs.values())
    print_table(["", *summary["architecture"]], [*rows, ["Kept at 1% error", *(show("share", k) for k in kept)]])
    if differences.empty:
        return
    print_table(
        ["Paired difference", "Accuracy", "Brier", "NLL"],
        (
            [" minus ".join(pair)]
            + [f"{show(d.metric, d.difference)} ({span(d.metric, (d.low, d.high))})" for d in part.itertuples()]
            for pair, part in differences.groupby(["first", "second"], sort=False)
        ),
    )


def print_links(summary: Summary) -> None:
    def cell(scores: Summary | None) -> str:
        return f"{show('accuracy', scores['accuracy'])} of {scores['n']}" if scores else "–"

    rows = (
        [LINK_NAMES[link], *(cell(scores["by_class"].get(name)) for name in summary["classes"]), cell(scores)]
        for link, scores in summary["by_link"].items()
    )
    print_table(["Accuracy by link", *summary["classes"], "All"], rows)


def print_deferral(summary: Summary) -> None:
    parts = summary["deferral"]["by_class"] | {"All": summary["deferral"]}
    titles = {"coverage": "Slices kept", "risk": "Errors among them"}
    print_table(["", *parts], ([titles[key], *(show("share", part[key]) for part in parts.values())] for key in titles))
    print(f"Unfamiliar: {summary['unfamiliar']} of {summary['n']}. Groups: {summary['groups']}.", end="\n\n")


def shift_figure(tables: dict[str, pd.DataFrame]) -> Figure:
    changes = next(iter(tables.values()))["change"].unique()
    figure = Figure((10, 5.6), layout="constrained")
    grid = figure.subplots(3, len(changes), sharex=True, sharey="row")
    for panels, metric in zip(grid, ("accuracy", "ece", "nll"), strict=True):
        panels[0].set_ylabel(NAMES[metric])
        for axes, change in zip(panels, changes, strict=True):
            for name, table in tables.items():
                axes.plot("strength", metric, "o-", data=table[table["change"] == change], label=name)
            axes.set(title=change if metric == "accuracy" else "", xticks=range(4))
    grid[0, 0].yaxis.set_major_formatter(PercentFormatter(1, 0))
    figure.supxlabel("Strength of the simulated change", fontsize="medium")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def overlap_figure(predictions: Predictions) -> Figure:
    counts = pd.crosstab(predictions.table["label"], predictions.table["link"])
    colours = {"copy": "#b2432f", "same_patient": "#e39b4b", "similar": "#f0d9a8", "none": "#1f5f99"}
    figure = Figure((8, 2.8), layout="constrained")
    axes = figure.subplots()
    counts[list(colours)].rename(columns=LINK_NAMES).plot.barh(stacked=True, color=[*colours.values()], ax=axes)
    axes.set(xlabel="Slices", ylabel="", title="The paper's test set, by link to the training data")
    axes.invert_yaxis()
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--figures", type=Path, default=ROOT / "docs" / "figures")
    arguments = parser.parse_args()
    results, calibrated = arguments.results, arguments.results / "calibrated"
    arguments.figures.mkdir(exist_ok=True)
    print("## BRISC train to BT-MRI Testing\n")
    defaults = read_models(results / "defaults" / "bt_mri", "Default ")
    print_comparison({**read_models(results / "paper" / "bt_mri"), **defaults})
    (first,) = defaults["Default `fusion`"]
    print_links(summarise(first))
    overlap_figure(first).savefig(arguments.figures / "overlap.png", dpi=110)
    print("## New patients\n")
    print_comparison(
        {**read_models(calibrated / "held_out", "Calibrated "), **read_models(results / "new_patients" / "held_out")}
    )
    print("## The shipped model\n")
    print_deferral(summarise(Predictions.read(calibrated / "held_out" / SHIPPED)))
    bt_mri = read_models(calibrated / "bt_mri")
    print_comparison(bt_mri)
    print_links(summarise(bt_mri["`fusion`"][0]))
    shifts = {name: results / study / "shift" / SHIPPED for study, name in RECIPES.items()}
    if tables := {name: pd.read_csv(path) for name, path in shifts.items() if path.exists()}:
        shift_figure(tables).savefig(arguments.figures / "shift.png", dpi=110)


if __name__ == "__main__":
    main()
