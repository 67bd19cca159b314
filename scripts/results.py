"""Print the tables of docs/results.md, and draw its figures, from the predictions in results/. It needs no images."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import paper_tables
import shipped_results
from paper_tables import Table, read_runs, score, side_by_side
from result_figures import overlap_figure, shift_figure

from calfuse.report.slice_conclusions import NAMES

ROOT = Path(__file__).parents[1]
RECIPES = {"new_patients": "Paper's recipe", "calibrated": "Calibrated recipe"}


def recipe_tables(results: Path) -> Iterator[Table]:
    models = {name: read_runs(results / study / "held_out", "fusion") for study, name in RECIPES.items()}
    metrics = "accuracy", "ece", "brier", "nll"
    yield side_by_side("", {name: {NAMES[m]: score(runs, m) for m in metrics} for name, runs in models.items()})
    yield paper_tables.differences(dict(reversed(models.items())))


def second_opinion_table(results: Path) -> Table:
    names, columns = {"gliomas": "Enhancing gliomas", "lgg": "TCGA-LGG"}, {}
    for source, rows in pd.read_csv(results / "test.csv").groupby("source"):
        by_mask = rows.replace({"mask": {"whole": "good"}}).groupby("mask", sort=False)["disputed"]
        columns[names[source]] = {mask.capitalize(): shipped_results.of(disputed) for mask, disputed in by_mask}
    return side_by_side("Test masks disputed", columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--figures", type=Path, default=ROOT / "docs" / "figures")
    arguments = parser.parse_args()
    results, figures = arguments.results, arguments.figures
    sections = {
        "The shipped model": shipped_results.tables(results / "shipped"),
        "The second opinion": [second_opinion_table(results / "second_opinion")],
        "The paper's comparison": paper_tables.tables(results / "paper", ["fusion", "resnet50", "swin_t"]),
        "The calibrated recipe": recipe_tables(results),
    }
    for title, tables in sections.items():
        print(f"## {title}", *(paper_tables.markdown(*table) for table in tables), sep="\n\n", end="\n\n")

    figures.mkdir(exist_ok=True)
    any_run = read_runs(results / "paper/test", "swin_t")[0]  # They share their split, and so their links.
    overlap_figure(any_run.predictions).savefig(figures / "overlap.png", dpi=110)
    shifts = {name: pd.read_csv(results / study / "shift/fusion-seed43.csv") for study, name in RECIPES.items()}
    shift_figure(shifts).savefig(figures / "shift.png", dpi=110)


if __name__ == "__main__":
    main()
