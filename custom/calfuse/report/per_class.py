"""The sections that a paper's results need: each class against the rest, and prediction sets."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calfuse.evaluation.summary import Summary
from calfuse.metrics.binary import GRID, THRESHOLDS
from calfuse.report.figures import GREY, new_figure
from calfuse.report.page import Plot, Section
from calfuse.report.phrases import interval_note, literal, with_interval

_FIGURES = {
    "sensitivity": ("Sensitivity", "share"),
    "specificity": ("Specificity", "share"),
    "ppv": ("PPV", "share"),
    "npv": ("NPV", "share"),
    "balanced_accuracy": ("Balanced accuracy", "share"),
    "auroc": ("AUROC", "short"),
    "average_precision": ("Average precision", "short"),
    "calibration_slope": ("Calibration slope", "short"),
    "calibration_intercept": ("Calibration intercept", "short"),
    "net_benefit_at_10_percent": ("Net benefit at 10%", "short"),
    "net_benefit_at_50_percent": ("Net benefit at 50%", "short"),
}


def _curves(drawn: Summary) -> Figure:
    figure, (roc, precision, benefit) = new_figure(10.5, 3.7, ncols=3)
    lines = []
    for one in drawn.values():
        for axes, name in ((roc, "roc"), (precision, "precision_recall"), (benefit, "net_benefit")):
            x, (value, low, high) = THRESHOLDS if axes is benefit else GRID, one["curves"][name]
            (line,) = axes.plot(x, value, clip_on=axes is benefit)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        lines.append(line)
        share, chance = one["prevalence"], {"color": line.get_color(), "linestyle": ":", "linewidth": 1}
        precision.axhline(share, **chance)
        benefit.plot(THRESHOLDS, np.maximum(0, share - (1 - share) * THRESHOLDS / (1 - THRESHOLDS)), **chance)
    roc.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    roc.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1))
    precision.set(xlabel="Sensitivity", ylabel="PPV", xlim=(0, 1), ylim=(0, 1))
    top = max(one["prevalence"] for one in drawn.values())
    benefit.set(xlabel="Threshold probability", ylabel="Net benefit", xlim=(0, 1), ylim=(-0.2 * top, 1.1 * top))
    names = [f"{literal(name)}, AUC {one['auroc']['value']:.2f}" for name, one in drawn.items()]
    figure.legend(lines, names, loc="outside upper center", ncols=min(len(lines), 5), frameon=False, fontsize=9)
    return figure


def diagnostic_section(summary: Summary, suffix: str = "") -> Section:
    targets, rows = summary["one_against_rest"], []
    for name, (title, style) in _FIGURES.items():
        rows.append((title, *(with_interval(style, one.get(name)) for one in targets.values())))
    drawn = {name: one for name, one in targets.items() if one["curves"]}
    plots = [Plot(f"curves{suffix}", _curves(drawn), _caption(drawn))] if drawn else []
    text = "A calibration slope under 1 means overconfidence, and an intercept under 0 that the class is overestimated."
    text += interval_note(summary["intervals"])
    return Section("Each class against the rest", text, [pd.DataFrame(rows, columns=["Figure", *targets])], plots)


def _caption(drawn: Summary) -> str:
    caption = "ROC, precision and recall, and net benefit. Dotted lines are chance."
    plain = [name for name, one in drawn.items() if all(low == high for _, low, high in one["curves"].values())]
    if len(plain) == len(drawn):
        return caption
    return f"{caption} The bands are 95% intervals." + (f" None is drawn for {' or '.join(plain)}." if plain else "")


def sets_section(summary: Summary) -> Section | None:
    if not (sets := summary.get("sets")):
        return None
    table = pd.DataFrame(columns=["Class", "Slices", "Sets that hold the label", "Mean size"])
    for name, one in (sets["by_class"] | {"All": sets}).items():
        table.loc[name] = name, one["n"], with_interval("share", one["coverage"]), f"{one['size']:.2f}"
    text = "The guarantee holds on average for patients like those that calibrated the model, and for no others."
    return Section("Prediction sets", text, [table])
