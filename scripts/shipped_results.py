"""The tables on the shipped model in docs/results.md, from the predictions in results/locating/."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from paper_tables import NONE, Table
from sklearn.linear_model import LogisticRegression

from calfuse.metrics.binary import binary
from calfuse.predictions import Predictions
from calfuse.report.clinical import with_interval
from calfuse.report.summary import Summary, share, summarise, summarise_scans
from calfuse.report.wording import show, span

TRIALS = {
    "whole_recipe": "The whole recipe",
    "no_map": "No locating head",
    "no_dim_tumors": "No drawn or faded tumors",
    "no_real_negatives": "No tumor-free volumes",
    "no_mirrored_halves": "No mirrored halves",
    "no_crop_or_window": "No crop or window",
    "no_intensity_changes": "No changes of intensity, blur or noise",
    "swin_t": "Swin-T, one epoch",
    "fusion": "Fusion, one epoch",
    "other_mirroring": "The shipped weights, no mirror average",
}


def tables(results: Path) -> Iterator[Table]:
    test = {
        name: Predictions.read(results / "shipped/test" / f"{name}.csv")
        for name in ("brisc", "lgg", "tumor_free", "teaching")
    }
    yield by_set(test, pd.read_csv(results / "shipped/validation/lgg.csv"))
    yield flags(test["teaching"])
    yield by_scan(results / "shipped/test", test["tumor_free"])
    yield trials(results)
    yield scan_rules(results / "scan_rule.csv")
    yield new_site(results / "new_site.csv")


def rate(predictions: Predictions, hit: pd.Series, among: pd.Series | None = None) -> str:
    return with_interval("share", share(hit, hit | True if among is None else among, predictions.groups))


def headline(summary: Summary, name: str) -> str:
    return f"{show(name, summary[name])} ({span(name, summary['intervals'][name])})"


def auroc(predictions: Predictions, scores: np.ndarray | None = None) -> str:
    table = predictions.table
    p = torch.tensor(1 - table[f"p_{NONE}"].to_numpy() if scores is None else scores)
    value, interval = binary(p, p > 0.5, torch.tensor((table["label"] != NONE).to_numpy()), predictions.groups).scores[
        "auroc"
    ]
    return with_interval("short", {"value": value, "interval": interval})


def peak(predictions: Predictions) -> str:
    hits = predictions.table.get("peak_in_mask")
    return "–" if hits is None else rate(predictions, hits.fillna(False).astype(bool), hits.notna())


def called(predictions: Predictions, tumor: bool) -> str:
    """The share of tumor slices, or of tumor-free slices that show a head, that are called tumor."""
    table = predictions.table
    among = ((table["label"] != NONE) == tumor) & (table.get("left_out", "") == "")
    hit = table["prediction"] != NONE
    return rate(predictions, hit, among) if among.any() else "–"


def kept(predictions: Predictions) -> tuple[str, str]:
    table = predictions.table
    answered = ~table["defer"] & ~table["unfamiliar"]
    return rate(predictions, answered), rate(predictions, table["label"] != table["prediction"], answered)


def auroc_of_height(test: Predictions, known: pd.DataFrame) -> str:
    """What a quadratic in the slice's height scores, fitted on `known`."""
    heights = [np.vander(table["height"].astype(float), 3)[:, :2] for table in (known, test.table)]
    return auroc(
        test, LogisticRegression(C=1e6).fit(heights[0], known["label"] != NONE).predict_proba(heights[1])[:, 1]
    )


def by_set(test: dict[str, Predictions], lgg_validation: pd.DataFrame) -> Table:
    lgg, teaching = test["lgg"], test["teaching"]
    sets = {"BRISC, new patients": test["brisc"], "TCGA-LGG, two other hospitals": lgg}
    sets |= {f"Its site {site}": lgg.where(lgg.table["site"] == site) for site in ("CS", "HT")}
    sets["Teaching cases, not T2 or FLAIR tumors"] = teaching.where(teaching.table["sequence"] != "T2_or_FLAIR")
    columns = {}
    for name, one in sets.items():
        summary = summarise(one)
        columns[name] = {
            "Slices, groups": f"{summary['n']:,}, {summary['groups']}",
            "Accuracy, four classes": headline(summary, "accuracy"),
            "ECE": headline(summary, "ece"),
            "ECE's noise floor": show("ece", summary["ece_noise_floor"]["mean"]),
            "AUROC, tumor against none": auroc(one),
            "The same from slice height alone": auroc_of_height(one, lgg_validation) if "height" in one.table else "–",
            "Tumor slices called tumor": called(one, True),
            "Other slices called tumor": called(one, False),
            "Peak inside the mask": peak(one),
            "Neither deferred nor flagged": kept(one)[0],
            "Errors among those": kept(one)[1],
        }
    return ["", *columns], pd.DataFrame(columns).reset_index().to_numpy().tolist()


def flags(teaching: Predictions) -> Table:
    names = {"T1C": "Tumors on contrast T1", "T2_or_FLAIR": "Tumors on T2 or FLAIR", "any": "No tumor, any sequence"}
    rows = []
    for sequence, name in names.items():
        table = teaching.table[teaching.table["sequence"] == sequence]
        wrong = table["label"] != table["prediction"]
        counts = (
            len(table),
            table["unfamiliar"].sum(),
            wrong.sum(),
            (wrong & ~table["unfamiliar"] & ~table["defer"]).sum(),
        )
        rows.append([name, *map(str, counts)])
    return ["Teaching cases", "Slices", "Flagged `unfamiliar`", "Wrong", "Wrong with neither flag"], rows


def by_scan(folder: Path, tumor_free: Predictions) -> Table:
    scans = pd.concat([pd.read_csv(folder / f"{name}_scans.csv") for name in ("lgg", "tumor_free")], ignore_index=True)
    summary = summarise_scans(scans, NONE)
    tumors = scans[scans["label"] != NONE]
    summary["type"] = summarise_scans(tumors, NONE)["right"]
    rows = {
        "found": ("Patients with a glioma who are found", "85%"),
        "type": ("The same, and called glioma", ""),
        "key_slice_in_mask": ("Key slice holds tumor, of those found", "85%"),
        "false_alarms": ("Tumor-free volumes called tumor", ""),
        "confident_false_alarms": ("The same, with neither flag", "None"),
    }
    cells = [
        [title, f"{summary[name]['hits']} of {summary[name]['n']}", with_interval("share", summary[name]), target]
        for name, (title, target) in rows.items()
    ]
    return ["Test volumes", "Count", "Share", "Target"], [
        *cells,
        ["Their slices called tumor", "", called(tumor_free, False), "5%"],
        ["Mean Dice with the FLAIR mask", "", f"{summary['dice']:.2f}", ""],
    ]


def trials(results: Path) -> Table:
    rows = []
    for folder, title in [
        *((results / "trials" / name, title) for name, title in TRIALS.items()),
        (results / "shipped", "The shipped model"),
    ]:
        if (folder / "validation").exists():
            brisc, lgg = (Predictions.read(folder / "validation" / f"{name}.csv") for name in ("brisc", "lgg"))
            shares = [cell.split()[0] for cell in (called(lgg, True), called(lgg, False), peak(lgg))]
            accuracy = (brisc.table["label"] == brisc.table["prediction"]).mean()
            rows.append([title, auroc(lgg), *shares, show("share", accuracy), peak(brisc).split()[0]])
    return [
        "On validation data",
        "LGG: AUROC",
        "Tumors called",
        "Others called",
        "Peak in mask",
        "BRISC: accuracy",
        "Peak in mask",
    ], rows


def scan_rules(path: Path) -> Table:
    rules = pd.read_csv(path).query("level == 0.2").drop(columns=["level", "dice"])
    header = [
        "Span, mm",
        "Even odds at the logit",
        "Found",
        "Key slice holds tumor",
        "Tumor-free volumes called",
        "Tumor-free stretches called",
    ]
    return header, rules.astype(str).to_numpy().tolist()


def new_site(path: Path) -> Table:
    draws, rows = pd.read_csv(path), []
    for (site, patients, others), part in draws.groupby(["site", "patients", "others"]):
        errors = 1 - part[part["stage"] == "As shipped"].set_index("draw")["accuracy"]
        for stage, one in part.groupby("stage"):
            mean, removed = one.mean(numeric_only=True), 1 - (1 - one["accuracy"]).sum() / errors[one["draw"]].sum()
            sets = "–" if one["coverage"].isna().any() else f"{mean['coverage']:.1%} ± {one['coverage'].std():.1%}"
            cells = [
                show("share", mean["accuracy"]),
                f"{removed:.0%}" * (stage != "As shipped"),
                f"{mean['ece']:.3f} ({mean['floor']:.3f})",
            ]
            rows.append(
                [
                    f"{site}, {patients} and {others}" * (stage == "As shipped"),
                    stage,
                    str(len(one)),
                    *cells,
                    sets,
                    show("short", mean["size"]),
                ]
            )
    return [
        "Site, sample and others",
        "Model",
        "Draws",
        "Accuracy",
        "Errors removed",
        "ECE (floor)",
        "Coverage",
        "Set size",
    ], rows
