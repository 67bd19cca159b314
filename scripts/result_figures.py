"""The figures of docs/results.md."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calfuse.evaluation.predictions import Predictions
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES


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
