"""Changes between visits, as changes.csv, tracks.csv and the report show them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from calfuse.report.page import Plot, Section
from calfuse.report.phrases import count, literal
from calfuse.scans.catalog.dates import as_date, in_order
from calfuse.studies.measuring.follow_up import GROWTH_THRESHOLD, LARGER, SHRINKAGE_THRESHOLD, SMALLER, Change, FollowUp
from calfuse.studies.measuring.tracks import NOT_SEEN
from calfuse.studies.results.tables import tracks_table

MAX_PATIENTS = 12
_MAX_NAMED = 8


def changes_section(followed: FollowUp, named: bool) -> Section | None:
    if not followed.changes:
        return None
    rows = [
        ({"Patient": one.patient, "Earlier": one.earlier, "Later": one.later} if named else {"Row of changes.csv": row})
        | {
            "Days": one.days,
            "Earlier, ml": round(one.earlier_ml, 2),
            "Later, ml": round(one.later_ml, 2),
            "From the last visit": _worded(one.change, one.change_percent),
            "From baseline": _worded(one.baseline_change, one.baseline_change_percent),
            "From nadir": _worded(one.nadir_change, one.nadir_change_percent),
            "Threshold crossed": one.crossed,
            "New lesions": one.new_lesions,
            "Note": one.reason if named else "",
        }
        for row, one in enumerate(followed.changes, 1)
    ]
    text = (
        f"{_margins(followed.changes)} The two thresholds are those for gliomas: a volume {GROWTH_THRESHOLD}% above "
        f"the nadir, which is the smallest so far, and {-SHRINKAGE_THRESHOLD}% below the first. This is not a RANO "
        "assessment, which also needs clinical data."
    )
    if len({one.patient for one in followed.changes}) > MAX_PATIENTS:
        text += f" The first {MAX_PATIENTS} patients are plotted, and tracks.csv has them all."
    table = pd.DataFrame(rows, dtype=object).fillna("–")
    return Section("Between visits", text, [table], _track_plots(followed, named) if followed.tracks else [])


def _margins(changes: Sequence[Change]) -> str:
    text = "A change counts if it is more than a shift of the outline by half a voxel"
    if not (margins := sorted({one.margin for one in changes if one.margin is not None})):
        return f"{text}. No other noise is allowed for."
    return f"{text}, and one volume exceeds the other by over {' or '.join(f'{one:.0%}' for one in margins)}."


def _track_plots(followed: FollowUp, named: bool) -> list[Plot]:
    plots = []
    for number, (patient, rows) in enumerate(tracks_table(followed).groupby("patient", sort=False), 1):
        if number <= MAX_PATIENTS:
            caption = "Each lesion's volume, with its last change from baseline."
            caption += " A hollow point is in doubt." if rows["flagged"].any() else ""
            caption += " A cross marks a visit in which it was not seen." if (rows["reason"] == NOT_SEEN).any() else ""
            figure = _track_figure(rows, str(patient) if named else f"Patient {number}", named)
            plots.append(Plot(f"tracks_{number}", figure, caption))
    return plots


def _worded(change: str, percent: float | None) -> str:
    words = change.replace("_", " ")
    if percent is None:
        return words
    return f"{words} ({percent:+.0f}%)" if words else f"{percent:+.0f}%"


def _track_figure(rows: pd.DataFrame, title: str, named: bool) -> Any:
    from matplotlib.figure import Figure  # It takes half a second, and most runs have no visits to plot.

    visits = rows.drop_duplicates("study").set_index("study")["date"]
    visits = visits.iloc[in_order(visits.tolist(), visits.tolist()) or slice(None)]
    days = [day for day in map(as_date, visits) if day]
    dated = len(set(days)) == len(visits)
    times = pd.Series([(day - days[0]).days for day in days] if dated else range(1, len(visits) + 1), visits.index)
    figure = Figure((5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for track, own in rows.assign(time=rows["study"].map(times)).sort_values("time").groupby("track"):
        _draw_track(axes, own, f"Lesion {track}" if track <= _MAX_NAMED else None)  # type: ignore[operator]
    axes.set(xlabel="Days from the first visit" if dated else "Visit", ylabel="Volume (ml)", ylim=(0, None))
    axes.set_title(literal(title), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xticks(times, [*map(literal, visits)] if named and not dated else None)
    axes.legend(frameon=False, fontsize=9)
    return figure


def _draw_track(axes: Any, rows: pd.DataFrame, label: str | None) -> None:
    measured = rows.dropna(subset="volume_ml")
    points = measured.groupby("time").agg({"volume_ml": "sum", "flagged": "first", "baseline_change_percent": "first"})
    (line,) = axes.plot(points.index, points["volume_ml"], "o-", label=label, clip_on=False)
    style = {"color": line.get_color(), "clip_on": False}
    doubtful, lost = points["volume_ml"][points["flagged"]], rows["time"][rows["reason"] == NOT_SEEN]
    axes.plot(doubtful.index, doubtful, "o", markerfacecolor="white", **style)
    axes.plot(lost, 0 * lost, "x", **style)
    if label and len(points) and pd.notna(percent := points["baseline_change_percent"].iloc[-1]):
        end = points.index[-1], points["volume_ml"].iloc[-1]
        text = f"{percent:+.1f}%".replace("-", "−")
        axes.annotate(text, end, (0, 8), textcoords="offset points", ha="center", color=line.get_color())


def describe_change(change: Change) -> str:
    sizes = [f"{one:.2f}" if pd.notna(one) else "?" for one in (change.earlier_ml, change.later_ml)]
    parts = [f"{' to '.join(sizes)} ml", _worded(change.change, change.change_percent)]
    if change.baseline_change in (LARGER, SMALLER) and change.baseline_change_percent != change.change_percent:
        parts.append(f"{_worded(change.baseline_change, change.baseline_change_percent)} than at baseline")
    if change.new_lesions:
        parts.append(count(change.new_lesions, "new lesion"))
    return ", ".join(filter(None, parts))
