"""Print the tables of docs/results.md, and draw its figure, from the predictions in results/. It needs no images."""

import argparse
from pathlib import Path

import pandas as pd
import paper_tables
import shipped_results
from paper_tables import Table, read_runs, side_by_side
from result_figures import overlap_figure

ROOT = Path(__file__).parents[1]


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
        "The paper's network": [paper_tables.recipes(results / "fusion")],
        "The shipped model": shipped_results.tables(results / "shipped"),
        "The second opinion": [second_opinion_table(results / "second_opinion")],
        "The paper's comparison": paper_tables.tables(results / "paper", ["fusion", "resnet50", "swin_t"]),
    }
    for title, tables in sections.items():
        print(f"## {title}", *(paper_tables.markdown(*table) for table in tables), sep="\n\n", end="\n\n")

    figures.mkdir(exist_ok=True)
    any_run = read_runs(results / "paper/test", "swin_t")[0]  # They share their split, and so their links.
    overlap_figure(any_run.predictions).savefig(figures / "overlap.png", dpi=110)


if __name__ == "__main__":
    main()
