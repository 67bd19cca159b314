"""Print the tables of docs/results.md, and draw its figures, from the predictions in results/. It needs no images."""

import argparse
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pandas as pd
import shipped_results
from result_figures import overlap_figure, shift_figure

from calfuse.predictions import Predictions
from calfuse.report.comparison import write_comparison
from calfuse.report.summary import Summary, headline, summarise
from calfuse.report.wording import LINK_NAMES, NAMES, show, span

ROOT = Path(__file__).parents[1]
PAPER = {"Runs": "3", "Accuracy": "99.20%", "ECE": "0.0041", "Brier per class": "0.0028", "NLL": "0.0277"}
RECIPES = {"new_patients": "Paper's recipe", "calibrated": "Calibrated recipe"}


@dataclass(frozen=True)
class Run:
    predictions: Predictions
    summary: Summary
    description: Summary


def read_runs(folder: Path, architecture: str) -> list[Run]:
    """One architecture's runs in RESULTS/STUDY/TEST/, by seed."""
    runs = []
    for path in folder.glob(f"{architecture}-seed*.csv"):
        predictions, description = Predictions.read(path), folder.parent / f"{path.stem}.json"
        runs.append(Run(predictions, summarise(predictions), json.loads(description.read_bytes())))
    return sorted(runs, key=lambda run: run.description["recipe"]["seed"])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |".replace("|  |", "| |") for row in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", end="\n\n")


def column(runs: Sequence[Run], means: pd.Series) -> dict[str, str]:
    """One model's cells, from its runs and its row of a comparison's summary.csv."""

    def score(metric: str) -> str:
        text = show(metric, means[f"{metric}_mean"])
        if len(runs) == 1:
            return f"{text} ({span(metric, runs[0].summary['intervals'][metric])})"
        ends = [means[end] for end in (f"{metric}_low", f"{metric}_high") if end in means]
        return f"{text} ± {show(metric, means[f'{metric}_std'])}" + (f" ({span(metric, ends)})" if ends else "")

    familiar = [run.predictions.where(~run.predictions.table["unfamiliar"]) for run in runs]
    return {
        "Runs": str(len(runs)),
        "Epoch chosen": ", ".join(str(run.description["epoch"]) for run in runs),
        "Validation accuracy": show("share", mean(run.description["validation"]["accuracy"] for run in runs)),
        **{NAMES[metric]: score(metric) for metric in ("accuracy", "f1", "ece")},
        "ECE's noise floor": show("ece", means["ece_noise_floor"]),
        **{NAMES[metric]: score(metric) for metric in ("brier", "brier_per_class", "nll")},
        "Flagged `unfamiliar`": show("share", mean(run.summary["unfamiliar"] / run.summary["n"] for run in runs)),
        "NLL of the rest": show("nll", mean(headline(part)["nll"] for part in familiar)),
        "Kept at 1% error": show("share", mean(run.summary["coverage_at_1_percent_risk"] for run in runs)),
    }


def print_comparison(models: dict[str, list[Run]], quoted: dict[str, dict[str, str]]) -> None:
    """Each model's scores beside any quoted ones, then the first model's difference from each of the others."""
    models = {name: runs for name, runs in models.items() if runs}
    with tempfile.TemporaryDirectory() as work:
        write_comparison(Path(work), {name: [run.predictions for run in runs] for name, runs in models.items()}, "")
        means = pd.read_csv(Path(work, "summary.csv"), index_col="architecture")
        differences = pd.read_csv(Path(work, "differences.csv"))
    columns = {name: column(runs, means.loc[name]) for name, runs in models.items()} | quoted
    first = next(iter(models))
    print_table(["", *columns], ([row, *(cells.get(row, "") for cells in columns.values())] for row in columns[first]))
    rows = [
        [other, *(f"{show(d.metric, d.difference)} ({span(d.metric, (d.low, d.high))})" for d in part.itertuples())]
        for other, part in differences[differences["first"] == first].groupby("second", sort=False)
    ]
    if rows:
        print_table([f"{first} minus", "Accuracy", "Brier", "NLL"], rows)


def print_links(runs: Sequence[Run]) -> None:
    """Accuracy by link and class, over runs that share their links."""
    table = pd.concat(run.predictions.table for run in runs)
    classes = runs[0].predictions.classes

    def cell(rows: pd.DataFrame) -> str:
        accuracy = show("accuracy", (rows["label"] == rows["prediction"]).mean())
        return f"{accuracy} of {len(rows) // len(runs)}" if len(rows) else "–"

    parts = {LINK_NAMES[link]: table[table["link"] == link] for link in runs[0].summary["by_link"]}
    print_table(
        ["Accuracy by link", *classes, "All"],
        ([link, *(cell(part[part["label"] == c]) for c in classes), cell(part)] for link, part in parts.items()),
    )


def print_strongest_shifts(tables: dict[str, pd.DataFrame]) -> None:
    cells = {
        f"{NAMES[metric]}, {name.lower()}": [show(metric, value) for value in table[table["strength"] == 3][metric]]
        for metric in ("accuracy", "ece")
        for name, table in tables.items()
    }
    changes = [change[0].upper() + change[1:] for change in next(iter(tables.values()))["change"].unique()]
    print_table(["At strength 3", *cells], zip(changes, *cells.values(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--figures", type=Path, default=ROOT / "docs" / "figures")
    arguments = parser.parse_args()
    results = arguments.results
    arguments.figures.mkdir(exist_ok=True)

    print("## The paper's protocol\n")
    paper = {f"`{name}`": read_runs(results / "paper/bt_mri", name) for name in ("fusion", "resnet50", "swin_t")}
    defaults = read_runs(results / "defaults/bt_mri", "fusion")
    print_comparison(paper | {"`fusion`, split by patient": defaults}, {"The paper's fusion": PAPER})
    print_links(paper["`fusion`"] or defaults)
    overlap_figure(defaults[0].predictions).savefig(arguments.figures / "overlap.png", dpi=110)

    print("## New patients\n")
    folder, calibrated = results / "new_patients/held_out", read_runs(results / "calibrated/held_out", "fusion")
    models = {f"`{name}`": read_runs(folder, name) for name in ("fusion", "fusion_cnn_only", "swin_t")}
    print_comparison(models | {"`fusion`, calibrated recipe": calibrated}, {})
    paths = {name: results / study / "shift/fusion-seed43.csv" for study, name in RECIPES.items()}
    if shifts := {name: pd.read_csv(path) for name, path in paths.items() if path.exists()}:
        print_strongest_shifts(shifts)
        shift_figure(shifts).savefig(arguments.figures / "shift.png", dpi=110)

    print("## The shipped model\n")
    for table in shipped_results.tables(results / "locating"):
        print_table(*table)


if __name__ == "__main__":
    main()
