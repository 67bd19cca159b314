"""The tables on the shipped model in docs/results.md, from the answers in results/shipped/."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from paper_tables import NONE, Table

from calfuse.calibration.tumor_types import UNNAMED
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.scan_scores import is_found
from calfuse.evaluation.scan_summary import estimate, patient_groups, summarise_scans
from calfuse.evaluation.shrinking import summarise_sizes
from calfuse.evaluation.summary import Summary, proportion, summarise
from calfuse.inference.finding import NONE_SEEN, TUMOR_SEEN
from calfuse.report.per_class import with_interval
from calfuse.report.phrases import format_interval, format_value
from calfuse.scans.phantoms import CLASSES

SETS = {"Gliomas": ["gliomas"], "TCGA-LGG": ["lgg"], "Tumor-free": ["ixi", "stripped", "tumor_free"]}


def tables(results: Path) -> Iterator[Table]:
    fitted, test = pd.read_csv(results / "validation_scans.csv").query("stage == 'after'"), results / "test"
    names = ("brisc", "teaching", "decathlon")
    brisc, teaching, decathlon = (Predictions.read(test / f"{name}.csv") for name in names)
    yield by_patient(pd.read_csv(test / "scans.csv"))
    yield by_size(pd.read_csv(test / "shrunk.csv"))
    yield validation(fitted)
    yield by_slice(brisc, teaching, decathlon)
    yield types(teaching, pd.read_csv(test / "other.csv"))


def count(figure: Summary) -> str:
    if not figure["n"]:
        return "–"
    interval = f" ({format_interval('share', figure['interval'])})" if figure["interval"] else ""
    return f"{figure['hits']} of {figure['n']}{interval}"


def number(figure: Summary) -> str:
    return "–" if figure["value"] is None else with_interval("short", figure)


def by_patient(scans: pd.DataFrame) -> Table:
    parts = {name: scans[scans["source"].isin(sources)] for name, sources in SETS.items()} | {"All": scans}
    columns = {}
    for name, part in parts.items():
        figures = summarise_scans(part.reset_index(drop=True), sorted(CLASSES), NONE)
        # The two sets' masks outline different things, so their Dice is not pooled.
        outlines = {"Median Dice": "median_dice", "Mean Dice": "mean_dice", "Median HD95, mm": "median_hd95_mm"}
        outlines |= {"Median error in volume, as a share": "median_volume_error"}
        outlines |= {"Mean Dice of the whole lesion": "mean_whole_dice"}
        columns[name] = {
            "Tumor cleared": count(figures["tumors_cleared"]),
            "Tumor found": count(figures["found"]),
            "Right type, of those found": count(figures["type"]),
            "Tumor-free, cleared": count(figures["free_cleared"]),
            "Tumor-free, called tumor": count(figures["false_alarms"]),
            **{row: "–" if name == "All" else number(figures[key]) for row, key in outlines.items()},
            "False lesions a scan": number(figures["false_lesions_per_scan"]),
            "No flag": count(figures["unflagged"]),
            "Wrong, of those with no flag": count(figures["wrong_unflagged"]),
        }
    return ["Test scans", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist()


def by_size(shrunk: pd.DataFrame) -> Table:
    sizes = reversed(summarise_sizes(shrunk, NONE))
    rows = [[f"{one['size_ml']:g}", *(count(one[name]) for name in ("found", "called", "cleared"))] for one in sizes]
    return ["Simulated core, ml", "Found", "Called tumor, anywhere", "Cleared"], rows


def validation(fitted: pd.DataFrame) -> Table:
    def of(hits: pd.Series) -> str:
        return f"{hits.sum()} of {len(hits)}"

    tumors, columns = fitted[fitted["label"] != NONE], {}
    for name, part in tumors.groupby(np.where(tumors["patient"].str.startswith("Brats"), "BraTS", "TCGA-LGG")):
        change, seen = (
            (part["moved_ml"] / part["volume_ml"] - 1).abs()[part["volume_ml"] > 0],
            part["presence"] == TUMOR_SEEN,
        )
        columns[name] = {
            "Found": of(is_found(part, NONE)),
            "None seen": of(part["presence"] == NONE_SEEN),
            "Mean Dice": f"{part['dice'].mean():.2f}",
            "Mean Dice of the whole lesion": f"{part['whole_dice'].mean():.2f}",
            "Moved: from `tumor` to `none_seen`": of(part["moved_presence"][seen] == NONE_SEEN),
            "Moved: volume within 10%": of(change <= 0.1),
            "Moved: median and largest change": f"{change.median():.0%}, {change.max():.0%}",
        }
    return ["Validation tumors", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist()


def types(teaching: Predictions, other: pd.DataFrame) -> Table:
    named, unnamed = teaching.table.query("sequence == 'T1C'"), other.assign(label=UNNAMED)
    parts, columns = {"Of its three types": named, "With no name": unnamed, "Both": pd.concat([named, unnamed])}, {}
    for name, part in parts.items():
        part = part.reset_index(drop=True)
        kept, called = ~part["defer"] & ~part["unfamiliar"], part["prediction"] != NONE
        right, groups = part["prediction"] == part["label"], patient_groups(part)
        hits = {"Right type, with no flag": right, "Wrong type, with no flag": called & ~right, "Cleared": ~called}
        columns[name] = {row: count(proportion(one & kept, kept | True, groups)) for row, one in hits.items()}
        columns[name]["Flagged"] = count(proportion(~kept, kept | True, groups))
    return ["Contrast T1 lesions, test slices", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist()


def by_slice(brisc: Predictions, teaching: Predictions, decathlon: Predictions) -> Table:
    sequence = teaching.table["sequence"]
    sets = {"BRISC, new patients": brisc, "Teaching, contrast T1 tumors": teaching.where(sequence == "T1C")}
    sets |= {"Teaching, T2 or FLAIR tumors": teaching.where(sequence == "T2_or_FLAIR")}
    sets |= {"Teaching, no tumor": teaching.where(sequence == "any")}
    sets |= {"Decathlon, no tumor": decathlon.where(decathlon.table["label"] == NONE)}
    columns = {}
    for name, one in sets.items():
        summary, table = summarise(one), one.table
        right, called, tumor = (
            table["label"] == table["prediction"],
            table["prediction"] != NONE,
            table["label"] != NONE,
        )
        kept, every = ~table["defer"] & ~table["unfamiliar"], right | True
        shares = {
            "Right class": (right, every),
            "Tumors called tumor": (called, tumor),
            "Right type, of those": (right, called & tumor),
            "Flagged `unfamiliar`": (table["unfamiliar"], every),
            "No flag": (kept, every),
            "Wrong, of those with no flag": (~right, kept),
        }
        columns[name] = {row: count(proportion(*parts, one.groups)) for row, parts in shares.items()}
        columns[name]["ECE"] = (
            f"{format_value('ece', summary['ece'])} ({format_interval('ece', summary['intervals']['ece'])})"
        )
        dice = "dice" in table and estimate(pd.to_numeric(table["dice"]), one.groups, np.mean)
        columns[name]["Mean Dice"] = number(dice) if dice else "–"
    return ["Test slices", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist()
