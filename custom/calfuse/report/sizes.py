"""The share of tumors found against their size, from `evaluate --shrink`."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calfuse.inference.finding import SEEN
from calfuse.report.figures import BLUE, GREY
from calfuse.report.page import Plot, Section
from calfuse.report.patient_sections import cell
from calfuse.report.patients import patient_groups
from calfuse.report.summary import Summary, share
from calfuse.scoring.cases import is_cleared, is_found

_MOST = 0.8
_METHOD = (
    "This is a simulation. The healthy side is mirrored over each lesion, and a scaled copy is blended back in. A real "
    "tumor of that size may be fainter. A lesion on both sides of the midline is left out. At 0 ml the tumor is gone, "
    "so whatever is called there comes from the rest of the head or from the simulation."
)


def summarise_sizes(shrunk: pd.DataFrame, absent: str) -> list[Summary]:
    """From shrunk.csv, smallest first."""
    sizes = []
    for size, rows in shrunk.groupby("size_ml"):
        cleared = is_cleared(rows, absent)
        hits = {"found": is_found(rows, absent), "called": rows["presence"] == SEEN, "cleared": cleared}
        every, groups = pd.Series(True, rows.index), patient_groups(rows)
        sizes.append({"size_ml": size} | {name: share(one, every, groups) for name, one in hits.items()})
    return sizes


def smallest_found(sizes: list[Summary]) -> str:
    if not sizes:
        return "No tumor could be shrunk: that needs a whole, placed scan with a mask on one side of the midline."
    missed = max((one["size_ml"] for one in sizes if one["found"]["value"] < _MOST), default=0)
    if not (larger := [one for one in sizes if one["size_ml"] > missed]):
        return f"In a simulation that shrinks the tumors, under {_MOST:.0%} are found even at {missed:g} ml."
    found = larger[0]["found"]
    return (
        f"In a simulation that shrinks the tumors, {_MOST:.0%} or more are found down to {larger[0]['size_ml']:g} ml: "
        f"{found['hits']} of {found['n']}, with {larger[0]['cleared']['hits']} cleared."
    )


def sizes_section(sizes: list[Summary] | None) -> Section | None:
    if not sizes:
        return None
    titles = {"found": "Found", "called": "Called tumor, anywhere", "cleared": "Cleared"}
    rows = [[f"{one['size_ml']:g}", *(cell(one[name], "share") for name in titles)] for one in sizes]
    plot = Plot("found_by_size", found_by_size(sizes), "Simulated: real tumors, shrunk in their own heads.")
    return Section("Shrunk tumors", _METHOD, [pd.DataFrame(rows, columns=["Size, ml", *titles.values()])], [plot])


def found_by_size(sizes: list[Summary]) -> Figure:
    figure, sizes = Figure((4.4, 4.2), layout="constrained"), [one for one in sizes if one["size_ml"]]
    axes, places = figure.subplots(), [one["size_ml"] for one in sizes]
    for name, colour in (("found", BLUE), ("cleared", GREY)):
        axes.plot(places, [one[name]["value"] for one in sizes], "o-", color=colour, label=name, clip_on=False)
        low, high = ([(one[name]["interval"] or (0, 1))[end] for one in sizes] for end in (0, 1))
        axes.fill_between(places, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="Simulated size, ml", ylabel="Share of the tumors", ylim=(0, 1))
    axes.set_xticks(places, [f"{size:g}" for size in places])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
