"""The figure of docs/results.md."""

import pandas as pd
from matplotlib.figure import Figure

from calfuse.evaluation.predictions import Predictions
from calfuse.report.slice_conclusions import LINK_NAMES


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
