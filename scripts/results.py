"""Print the tables of docs/results.md, and draw its figures, from the predictions in results/. It needs no images."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import paper_tables
import shipped_results
from paper_tables import NONE, Table, overall, read_runs, score, side_by_side
from result_figures import overlap_figure, shift_figure

from calfuse.evaluation.shrinking import summarise_sizes
from calfuse.report.scans import found_by_size
from calfuse.report.slice_conclusions import NAMES

ROOT = Path(__file__).parents[1]
RECIPES = {"new_patients": "Paper's recipe", "calibrated": "Calibrated recipe"}
SIZES = {"paper_224": "224 px, 4 epochs", "paper": "112 px, 12 epochs"}


def recipe_tables(results: Path) -> Iterator[Table]:
    models = {name: read_runs(results / study / "held_out", "fusion") for study, name in RECIPES.items()}
    metrics = "accuracy", "ece", "brier", "nll"
    yield side_by_side("", {name: {NAMES[m]: score(runs, m) for m in metrics} for name, runs in models.items()})
    yield paper_tables.differences(dict(reversed(models.items())))


def size_tables(results: Path) -> Iterator[Table]:
    models = {name: read_runs(results / study / "test", "fusion") for study, name in SIZES.items()}
    runs = models[name := SIZES["paper_224"]]
    scores = overall(runs)
    column = {row: scores[row] for row in ("Best epoch", "Validation accuracy", "Accuracy", "ECE", "NLL")}
    column |= paper_tables.by_link(runs) | paper_tables.outside(results / "paper_224", "fusion")
    yield side_by_side("`fusion`", {name: column})
    yield paper_tables.differences(models)


def second_opinion_table(results: Path) -> Table:
    names, columns = {"brats": "BraTS", "gliomas": "gliomas", "lgg": "TCGA-LGG"}, {}
    for split in ("validation", "test"):
        for source, rows in pd.read_csv(results / f"{split}.csv").groupby("source"):
            by_mask = rows.replace({"mask": {"whole": "good"}}).groupby("mask", sort=False)["disputed"]
            columns[f"{split.capitalize()}, {names[source]}"] = {
                mask.capitalize(): f"{disputed.sum()} of {len(disputed)}" for mask, disputed in by_mask
            }
    return side_by_side("Masks disputed", columns)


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
        "At the paper's size": size_tables(results),
        "The calibrated recipe": recipe_tables(results),
    }
    for title, tables in sections.items():
        print(f"## {title}", *(paper_tables.markdown(*table) for table in tables), sep="\n\n", end="\n\n")

    figures.mkdir(exist_ok=True)
    found_by_size(summarise_sizes(pd.read_csv(results / "shipped/test/shrunk.csv"), NONE)).savefig(
        figures / "found_by_size.png", dpi=110
    )
    any_run = read_runs(results / "paper/test", "swin_t")[0]  # They share their split, and so their links.
    overlap_figure(any_run.predictions).savefig(figures / "overlap.png", dpi=110)
    shifts = {name: pd.read_csv(results / study / "shift/fusion-seed43.csv") for study, name in RECIPES.items()}
    shift_figure(shifts).savefig(figures / "shift.png", dpi=110)


if __name__ == "__main__":
    main()
