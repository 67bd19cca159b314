"""The sections and figures of a report by patient and by lesion."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter

from calfuse.evaluation.summary import Summary
from calfuse.report.figures import BLUE, GREY, new_figure, with_legend
from calfuse.report.page import Plot, Section
from calfuse.report.phrases import format_value, interval_note, with_interval
from calfuse.report.slice_conclusions import NAMES
from calfuse.studies.measuring.lesions import MIN_DICE
from calfuse.studies.pages.scan_conclusions import POSSIBLE_RULE
from calfuse.studies.scoring.scan_scores import SURFACE_TOLERANCE_MM

FIGURES = {
    "found": ("Sensitivity, by scan", "share"),
    "specificity": ("Specificity, by scan", "share"),
    "tumors_cleared": ("Tumors reported as negative, with no flag", "share"),
    "free_cleared": ("Tumor-free scans reported as negative, with no flag", "share"),
    "tumors_possible": ("Tumors reported as possible", "share"),
    "free_possible": ("Tumor-free scans reported as a possible tumor", "share"),
    "right": ("Right verdicts", "share"),
    "type": ("Right type, of the detected tumors", "share"),
    "unflagged": ("Scans with no flag", "share"),
    "wrong_unflagged": ("Wrong verdicts among those", "share"),
    "lesions_found": ("Sensitivity, by lesion", "share"),
    "false_lesions_per_scan": ("False positives per scan", "short"),
    "mean_dice": ("Dice, mean", "short"),
    "median_dice": ("Dice, median", "short"),
    "mean_dice_of_found": ("Dice, mean of the detected tumors", "short"),
    "mean_whole_dice": ("Dice of the outline with edema against all of the mask, mean", "short"),
    "median_hd95_mm": ("HD95 in mm, median", "tenths"),
    "mean_surface_dice": (f"Surface Dice at {SURFACE_TOLERANCE_MM:g} mm, mean", "short"),
    "mean_volume_error_ml": ("Volume minus the reference's in ml, mean", "tenths"),
    "median_volume_error": ("Absolute error of volume, median", "share"),
}
_DETECTION = (
    f"A lesion is detected if the outlines that touch it reach a Dice of {MIN_DICE} with it. A scan's tumor is "
    "detected if one of its lesions is, by its core or as a whole. A missed tumor has a Dice of 0, and no HD95."
)

_FOUND_SHARE = 0.8
_METHOD = (
    "This is a simulation. The healthy side is mirrored over each lesion, and a scaled copy is blended back in. A real "
    "tumor of that size may be fainter. A lesion on both sides of the midline is left out. At 0 ml the tumor is gone, "
    "so whatever is reported there comes from the rest of the head or from the simulation."
)


def figures_section(summaries: Mapping[str, Summary], plots: list[Plot]) -> Section:
    text = _DETECTION if any("mean_dice" in one for one in summaries.values()) else ""
    text += f" {POSSIBLE_RULE}" if any("free_possible" in one for one in summaries.values()) else ""
    text += interval_note(has_intervals(summaries))
    return Section("By patient", text.strip(), [figures_table(summaries)], plots)


def has_intervals(summaries: Mapping[str, Summary]) -> bool:
    return any(one.get(name, {}).get("interval") for one in summaries.values() for name in FIGURES)


def figures_table(summaries: Mapping[str, Summary]) -> pd.DataFrame:
    """A column for each summary, and a row for each figure that some scan contributes to."""
    rows = [
        (title, *(cell(one.get(name), style) for one in summaries.values()))
        for name, (title, style) in FIGURES.items()
        if any(one.get(name, {}).get("n") for one in summaries.values())
    ]
    if fits := [one["calibration"] for one in summaries.values() if "calibration" in one]:
        rows.append(("ECE of the scan's confidence", *(with_interval("ece", one["ece"]) for one in fits)))
        rows.append(("ECE's noise floor", *(format_value("ece", one["ece_noise_floor"]["mean"]) for one in fits)))
        rows += [(NAMES[name], *(with_interval(name, one[name]) for one in fits)) for name in ("brier", "nll")]
    return pd.DataFrame(rows, columns=["Figure", *summaries])


def cell(figure: Summary | None, style: str) -> str:
    if not figure or not figure["n"]:
        return "–"
    hits = f"{figure['hits']} of {figure['n']}, " if "hits" in figure else ""
    return hits + with_interval(style, figure)


def patient_sections(scans: pd.DataFrame, summary: Summary) -> list[Section]:
    if not (whole := summary.get("by_scan")):
        return []
    plots = outline_plots({"": scans}) if "dice" in scans else []
    plots += [_froc(whole["froc"])] if "froc" in whole else []
    sections = [figures_section({"All scans": whole}, plots)]
    if by := whole.get("by"):
        table = figures_table(by["values"])
        sections.append(Section(f"By patient and {by['column']}", tables=[table], name="by_patient_by"))
    return sections


def outline_plots(tools: Mapping[str, pd.DataFrame]) -> list[Plot]:
    tumors = {name: cases[cases["dice"].notna()] for name, cases in tools.items()}
    if not any(map(len, tumors.values())):
        return []
    agreement = "Bland-Altman plot of the volumes. The lines are the mean difference and the 95% limits of agreement."
    return [
        Plot("dice_by_size", _dice_by_size(tumors), "Each scan's Dice against the size of its reference."),
        Plot("bland_altman", _bland_altman(tumors), agreement),
    ]


def _froc(curve: Summary) -> Plot:
    figure, axes = new_figure()
    false, sensitivity = [0, *curve["false_lesions_per_scan"]], [0, *curve["sensitivity"]]
    axes.step(false, sensitivity, where="post", color=BLUE, clip_on=False)
    end = false[-1], sensitivity[-1]
    axes.plot(*end, "o", color=BLUE, clip_on=False)
    offset, side = ((-8, -14), "right") if end[0] > 0.1 else ((8, -14), "left")
    axes.annotate(f"{end[1]:.0%} at {end[0]:.2f} per scan", end, offset, textcoords="offset points", ha=side)
    axes.set(xlabel="False positives per scan", ylabel="Sensitivity, by lesion", ylim=(0, 1))
    axes.set_xlim(np.array([-0.04, 1.05]) * max(0.2, end[0]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    caption = "FROC curve. It ends at a probability of 50%, under which a lesion is not reported."
    return Plot("froc", figure, caption)


def _dice_by_size(tools: Mapping[str, pd.DataFrame]) -> Figure:
    figure, axes = new_figure()
    for cases in tools.values():
        axes.plot(cases["reference_ml"].clip(0.01), cases["dice"], "o", alpha=0.7, clip_on=False)
    axes.set(xscale="log", xlabel="Reference volume, ml", ylabel="Dice", ylim=(0, 1))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    return with_legend(figure, list(axes.lines), tools)


def _bland_altman(tools: Mapping[str, pd.DataFrame]) -> Figure:
    (figure, axes), points = new_figure(), []
    axes.axhline(0, color=GREY, linewidth=0.5)
    for cases in tools.values():
        ours, theirs = (cases[name].to_numpy(float) for name in ("volume_ml", "reference_ml"))
        points += axes.plot((ours + theirs) / 2, ours - theirs, "o", alpha=0.7)
        for deviations in (0, -1.96, 1.96) if len(cases) > 1 else ():
            level = np.mean(ours - theirs) + deviations * np.std(ours - theirs, ddof=1)
            axes.axhline(level, color=points[-1].get_color(), linestyle="--" if deviations else "-", linewidth=1)
    axes.set(xlabel="Mean of the two volumes, ml", ylabel="Outline minus reference, ml")
    return with_legend(figure, points, tools)


def smallest_found(sizes: list[Summary]) -> str:
    if not sizes:
        return "No tumor could be shrunk: that needs a whole, placed scan with a mask on one side of the midline."
    missed = max((one["size_ml"] for one in sizes if one["found"]["value"] < _FOUND_SHARE), default=0)
    if not (larger := [one for one in sizes if one["size_ml"] > missed]):
        return f"In a simulation with shrunk tumors, under {_FOUND_SHARE:.0%} are detected even at {missed:g} ml."
    found = larger[0]["found"]
    return (
        f"In a simulation that shrinks the tumors, {_FOUND_SHARE:.0%} or more are detected down to "
        f"{larger[0]['size_ml']:g} ml: {found['hits']} of {found['n']}."
    )


def sizes_section(sizes: list[Summary] | None) -> Section | None:
    if not sizes:
        return None
    titles = {"found": "Detected", "called": "A tumor is reported, anywhere", "cleared": "Negative, with no flag"}
    rows = [[f"{one['size_ml']:g}", *(cell(one[name], "share") for name in titles)] for one in sizes]
    plot = Plot("found_by_size", found_by_size(sizes), "Simulated: real tumors, shrunk in their own heads.")
    return Section("Shrunk tumors", _METHOD, [pd.DataFrame(rows, columns=["Size, ml", *titles.values()])], [plot])


def found_by_size(sizes: list[Summary]) -> Figure:
    (figure, axes), sizes = new_figure(), [one for one in sizes if one["size_ml"]]
    places = [one["size_ml"] for one in sizes]
    for name, label, colour in (("found", "detected", BLUE), ("cleared", "negative, with no flag", GREY)):
        axes.plot(places, [one[name]["value"] for one in sizes], "o-", color=colour, label=label, clip_on=False)
        low, high = ([(one[name]["interval"] or (0, 1))[end] for one in sizes] for end in (0, 1))
        axes.fill_between(places, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="Simulated size, ml", ylabel="Share of the tumors", ylim=(0, 1))
    axes.set_xticks(places, [f"{size:g}" for size in places])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
