"""The tables on the shipped model in docs/results.md, from the answers in results/shipped/."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from paper_tables import NONE, Table, side_by_side

from calfuse.calibration.scans import UNNAMED
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, summarise
from calfuse.report.phrases import format_headline, format_interval, format_value, with_interval
from calfuse.report.slice_conclusions import NAMES
from calfuse.scans.phantoms import CLASSES
from calfuse.studies.scoring.scan_scores import is_found
from calfuse.studies.scoring.scan_summary import estimate, summarise_scans
from calfuse.studies.scoring.shrinking import summarise_sizes
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN

TEST_SETS = {"Enhancing gliomas": ["gliomas"], "TCGA-LGG": ["lgg"], "Tumor-free": ["ixi", "stripped", "tumor_free"]}
VALIDATION_SETS = {"BraTS-Africa": "africa", "PROTEAS": "proteas", "TCGA-LGG": "lgg", "BraTS 2018": "brats"}


def tables(results: Path) -> Iterator[Table]:
    fitted, test = pd.read_csv(results / "validation_scans.csv").query("stage == 'after'"), results / "test"
    brisc, teaching, decathlon = (Predictions.read(test / f"{name}.csv") for name in ("brisc", "teaching", "decathlon"))
    yield validation(fitted)
    yield by_patient(pd.read_csv(test / "scans.csv"))
    yield by_size(pd.read_csv(test / "shrunk.csv"))
    yield by_slice(brisc, teaching, decathlon, pd.read_csv(test / "other.csv"))
    yield on_brisc(brisc)


def of(hits: pd.Series) -> str:
    return f"{hits.sum()} of {len(hits)}" if len(hits) else "–"


def count(figure: Summary) -> str:
    interval = f" ({format_interval('share', figure['interval'])})" if figure["interval"] else ""
    return f"{figure['hits']} of {figure['n']}{interval}" if figure["n"] else "–"


def number(figure: Summary) -> str:
    return "–" if figure["value"] is None else with_interval("short", figure)


def volume_ratio(scans: pd.DataFrame) -> str:
    """A missed tumor counts as 0."""
    ratios = (scans["volume_ml"].fillna(0) / scans["reference_ml"])[scans["reference_ml"] > 0]
    return format_value("short", ratios.median())


def validation(fitted: pd.DataFrame) -> Table:
    columns = {}
    for name, source in VALIDATION_SETS.items():
        part = fitted[fitted["path"].str.startswith(f"{source}/")]
        change = (part["moved_ml"].fillna(0) / part["volume_ml"] - 1).abs()[part["volume_ml"] > 0]
        columns[name] = {
            "Detected": of(is_found(part, NONE)),
            "No tumor seen": of(part["presence"] == NONE_SEEN),
            "Mean Dice": f"{part['dice'].mean():.2f}",
            "Volume over the reference's, median": volume_ratio(part),
            "With a false lesion, or a false candidate over 30%": of(
                (part["false"] > 0) | (part["false_candidate"] > 0.3)
            ),
            "Moved copy: volume within 10%": of(change <= 0.1),
        }
    return side_by_side("Validation scans", columns)


def by_patient(scans: pd.DataFrame) -> Table:
    columns = {}
    for name, sources in TEST_SETS.items():
        part = scans[scans["source"].isin(sources)].reset_index(drop=True)
        figures = summarise_scans(part, sorted(CLASSES), NONE)
        columns[name] = {
            "Detected": count(figures["found"]),
            "Negative, with no flag": count(figures["free_cleared" if name == "Tumor-free" else "tumors_cleared"]),
            "Mean Dice of the core": number(figures["mean_dice"]),
            "Mean Dice of the whole lesion": number(figures["mean_whole_dice"]),
            "Volume over the reference's, median": volume_ratio(part),
            "False positives per scan": number(figures["false_lesions_per_scan"]),
            "Wrong, of those with no flag": count(figures["wrong_unflagged"]),
        }
    return side_by_side("Test scans", columns)


def by_size(shrunk: pd.DataFrame) -> Table:
    rows = {"Detected": "found", "Negative, with no flag": "cleared"}
    columns = {
        f"{one['size_ml']:g}": {row: f"{one[name]['hits']} of {one[name]['n']}" for row, name in rows.items()}
        for one in reversed(summarise_sizes(shrunk, NONE))
    }
    return side_by_side("Simulated core, ml", columns)


def by_slice(brisc: Predictions, teaching: Predictions, decathlon: Predictions, other: pd.DataFrame) -> Table:
    sequence = teaching.table["sequence"]
    sets = {
        "BRISC, new patients": brisc.table,
        "Teaching, contrast T1": teaching.table[sequence == "T1C"],
        "Teaching, other types": other.assign(label=UNNAMED),
        "Teaching, T2 or FLAIR": teaching.table[sequence == "T2_or_FLAIR"],
        "Decathlon": decathlon.table,
    }
    columns = {}
    for name, table in sets.items():
        right, tumor, presence = table["label"] == table["prediction"], table["label"] != NONE, table["presence"]
        has_no_flag = ~table["defer"] & ~table["unfamiliar"] & (presence != POSSIBLE)
        columns[name] = {
            "Right class": of(right),
            "Tumors that are at least `possible`": of(presence[tumor] != NONE_SEEN),
            "Tumor-free slices called `tumor`": of(presence[~tumor] == TUMOR_SEEN),
            "No flag": of(has_no_flag),
            "Wrong, of those with no flag": of(~right[has_no_flag]),
        }
    return side_by_side("Test slices", columns)


def on_brisc(brisc: Predictions) -> Table:
    summary, table = summarise(brisc), brisc.table
    column = {NAMES[name]: format_headline(name, summary) for name in ("accuracy", "ece")}
    column["Mean Dice"] = number(estimate(pd.to_numeric(table["dice"]), brisc.groups, np.mean))
    ratios = pd.to_numeric(table["whole_over_core"])[table["label"] == "pituitary"]
    column["Pituitary tumors: area with edema over the core's, median"] = f"{ratios.median():.2f}"
    return side_by_side("", {"BRISC, new patients": column})
