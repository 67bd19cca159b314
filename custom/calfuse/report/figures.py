"""The plots. They use no pyplot, so they need no display and leave no global state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from calfuse.metrics import curves
from calfuse.report.phrases import literal

BLUE, GREY = "#1f5f99", "#777777"


def new_figure(width: float = 4.4, height: float = 4.2, **grid: Any) -> tuple[Figure, Any]:
    """With its axes, which `grid` may make several."""
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(**grid)


def with_legend(figure: Figure, handles: Sequence[Any], names: Collection[str]) -> Figure:
    """Above the axes, if there are several names."""
    if len(names) > 1:
        figure.legend(handles, map(literal, names), loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def reliability(probabilities: Tensor, labels: Tensor, bins: int = 15) -> Figure:
    size, confidence, accuracy = (part.numpy() for part in curves.reliability(probabilities, labels, bins))
    figure, (top, bottom) = new_figure(nrows=2, sharex=True, height_ratios=[4, 1])
    top.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="Perfect calibration")
    right = accuracy * size
    low, high = scipy.stats.beta.ppf([[0.025], [0.975]], right + 0.5, size - right + 0.5)
    bars = np.clip([accuracy - low, high - accuracy], 0, None)
    top.errorbar(confidence, accuracy, bars, fmt="o", color=BLUE, ecolor="#a9c4dd", clip_on=False, label="Observed")
    top.set(xlim=(0, 1), ylim=(0, 1), ylabel="Accuracy")
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    bottom.bar((np.arange(len(size)) + 0.5) / len(size), size, 0.9 / len(size), color=BLUE)
    bottom.set(yscale="log", ylim=(0.5, 2 * max(size.max(), 10)), xlabel="Confidence", ylabel="Slices")
    return figure


def reliability_of_each(scored: Mapping[str, tuple[Tensor, Tensor]]) -> Figure:
    """A line for each model. A point's area grows with its number of slices."""
    (figure, axes), lines = new_figure(4.8, 4.8), []
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    for probabilities, labels in scored.values():
        size, confidence, accuracy = (part.numpy() for part in curves.reliability(probabilities, labels))
        filled = size > 0
        lines += axes.plot(confidence[filled], accuracy[filled], linewidth=1)
        areas = 6 + 150 * np.sqrt(size[filled] / size.sum())
        axes.scatter(confidence[filled], accuracy[filled], areas, color=lines[-1].get_color(), alpha=0.6, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy")
    figure.legend(lines, map(literal, scored), loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def confusion(probabilities: Tensor, labels: Tensor, classes: Sequence[str]) -> Figure:
    counts = curves.confusion_matrix(probabilities, labels).numpy()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = min(max(4.2, 0.5 * len(classes) + 2), 14)
    figure, axes = new_figure(side + 0.2, side)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts if len(classes) <= 25 else counts[:0]):
        axes.text(column, row, str(count), ha="center", va="center", color="w" if shares[row, column] > 0.5 else "k")
    names = [literal(name) for name in classes]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Prediction", ylabel="Label")
    return figure


def risk_coverage(scored: dict[str, tuple[Tensor, Tensor]]) -> Figure:
    figure, axes = new_figure()
    lines = []
    for probabilities, labels in scored.values():
        _, coverage, risk = (part.tolist() for part in curves.risk_coverage(probabilities, labels))
        lines += axes.step([0, *coverage], [risk[0], *risk], where="pre")
    axes.set(xlim=(0, 1), xlabel="Slices kept, most confident first", ylabel="Error rate among them")
    axes.set_ylim(0, max(axes.get_ylim()[1], 0.01))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure, lines, scored)


def shift(table: pd.DataFrame) -> Figure:
    """Accuracy, ECE and NLL against `strength`, with a line for each `change`."""
    figure, panels = new_figure(10, 3.5, ncols=3)
    for axes, (metric, title) in zip(panels, {"accuracy": "Accuracy", "ece": "ECE", "nll": "NLL"}.items(), strict=True):
        for change, rows in table.groupby("change", sort=False):
            axes.plot(rows["strength"], rows[metric], "o-", label=change)
        axes.set(xlabel="Strength of the simulated change", ylabel=title, xticks=table["strength"].unique())
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure
