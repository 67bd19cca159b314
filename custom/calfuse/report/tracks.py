"""Each patient's lesions, as volume against time."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from calfuse.catalog.visits import as_date, in_order
from calfuse.report.page import Plot
from calfuse.report.phrases import literal

MOST_PATIENTS = 12
_MOST_NAMED = 8
_CAPTION = "Each line is one lesion. A hollow point is from a flagged scan, and a dotted line marks a threshold passed."


def track_plots(tracks: pd.DataFrame | None, crossed: Mapping[str, str], named: bool) -> list[Plot]:
    """`crossed` has the thresholds that each study passed."""
    patients = [] if tracks is None else list(tracks.groupby("patient", sort=False))[:MOST_PATIENTS]
    return [
        Plot(
            f"tracks_{number}", _figure(rows, str(patient) if named else f"Patient {number}", crossed, named), _CAPTION
        )
        for number, (patient, rows) in enumerate(patients, 1)
    ]


def _figure(rows: pd.DataFrame, title: str, crossed: Mapping[str, str], named: bool) -> Any:
    from matplotlib.figure import Figure  # It takes half a second, and most runs have no visits to plot.

    visits = rows.drop_duplicates("study").set_index("study")["date"]
    visits = visits.iloc[in_order(visits.tolist(), visits.tolist()) or slice(None)]
    days = [day for day in map(as_date, visits) if day]
    dated = len(set(days)) == len(visits)
    places = dict(
        zip(visits.index, [(day - days[0]).days for day in days] if dated else range(1, len(visits) + 1), strict=True)
    )
    figure = Figure((5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for track, own in rows.groupby("track"):
        points = own.groupby("study").agg({"volume_ml": "sum", "flagged": "first"}).rename(places).sort_index()
        label = f"Track {track}" if track <= _MOST_NAMED else None  # type: ignore[operator]
        (line,) = axes.plot(points.index, points["volume_ml"], "o-", label=label, clip_on=False)
        hollow = points["volume_ml"][points["flagged"]]
        axes.plot(hollow.index, hollow, "o", color=line.get_color(), markerfacecolor="white", clip_on=False)
    for study, place in places.items():
        if text := crossed.get(study):
            axes.axvline(place, color="#777777", linestyle=":", linewidth=1)
            where = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "xytext": (-10, 0)}
            axes.annotate(text, (place, 0.03), rotation=90, fontsize=8, color="#555555", **where)  # type: ignore[arg-type]
    axes.set(title=literal(title), xlabel="Days from the first visit" if dated else "Visit", ylabel="Volume, ml")
    axes.set_ylim(0)
    if not dated:
        axes.set_xticks([*places.values()], [*map(literal, visits)] if named else None)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure
