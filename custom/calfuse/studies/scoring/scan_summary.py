"""From tables of scans to the figures of an evaluation or a calibration. Every interval resamples whole patients."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import scipy
from torch import Tensor

from calfuse.evaluation.predictions import Predictions, group_numbers
from calfuse.evaluation.summary import Summary, by_value, headline, noise_floor, proportion, summarise
from calfuse.inference.description import Description
from calfuse.metrics.intervals import headline_intervals, paired_difference, statistic_interval
from calfuse.studies.results.records import Results
from calfuse.studies.results.tables import scans_table
from calfuse.studies.scoring.scan_scores import is_called, is_found, is_negative, is_right
from calfuse.studies.verdicts.finding import INDETERMINATE, NONE_SEEN, POSSIBLE
from calfuse.studies.verdicts.rule import Rule


def summarise_results(results: Results, predictions: Predictions, model: Description, by: str | None) -> Summary:
    """An evaluation's `metrics.json`. `predictions` are the slices that can be scored."""
    summary: Summary = summarise(predictions, by, model.absent) if len(predictions.table) else {"n": 0}
    summary["estimated"] = sum(row["estimated"] and not row["left_out"] for row in results.slices)
    summary["unreadable"] = len(results.unreadable)
    if volumes := results.volumes:
        scans = scans_table(volumes, model.classes)
        true = [probability for scan in volumes for probability in scan.true_positives]
        false = [probability for scan in volumes for probability in scan.false_positives]
        summary["by_scan"] = summarise_scans(scans, model.classes, model.absent, by) | froc(scans, true, false)
    return summary


def summarise_scans(scans: pd.DataFrame, classes: Sequence[str], absent: str, by: str | None = None) -> Summary:
    """From `evaluate`'s scans table."""
    groups, tumor, called = group_numbers(scans["patient"]), scans["label"] != absent, is_called(scans, absent)
    found, right = is_found(scans, absent), is_right(scans, classes, absent)
    typed = tumor & scans["label"].isin(classes)
    unflagged = ~(scans["defer"] | scans["unfamiliar"]).astype(bool)
    key, every = scans.get("key_slice_in_mask", pd.Series(None, scans.index)), pd.Series(True, scans.index)
    cleared = is_negative(scans, absent)
    shares = {
        "tumors_cleared": (cleared, tumor),
        "free_cleared": (cleared, ~tumor),
        "tumors_possible": (scans["prediction"] == INDETERMINATE, tumor),
        "free_possible": (scans["prediction"] == INDETERMINATE, ~tumor),
        "right": (right, every),
        "found": (found, tumor),
        "specificity": (~called, ~tumor),
        "type": (right, typed & found),
        "key_slice_in_mask": (key.eq(True), called & key.notna()),
        "false_alarms": (called, ~tumor),
        "confident_false_alarms": (called & unflagged, ~tumor),
        "unflagged": (unflagged, every),
        "wrong_unflagged": (~right, unflagged),
    }
    summary: Summary = {name: proportion(*parts, groups) for name, parts in shares.items()}
    unseen = [name for name in classes if name != absent and name not in set(scans["label"])]
    summary |= {"patients": len(groups.unique()), "types_not_shown": unseen}
    summary |= {"dice": None} | (summarise_outlines(scans) if "found" in scans else {})
    if "whole_dice" in scans:
        summary["found"] = proportion(found, tumor, groups)
        summary["mean_whole_dice"] = estimate(scans["whole_dice"], groups, np.mean)
    summary["calibration"] = _calibration(scans, classes, absent, groups)
    if by:
        summary["by"] = by_value(scans, by, lambda rows: summarise_scans(scans[rows], classes, absent))
    return summary


def summarise_outlines(cases: pd.DataFrame, by: str | None = None) -> Summary:
    """From any tool's scores, a row for each scan. Dice is over the scans with a tumor, and counts a miss as 0."""
    cases = cases.astype(dict.fromkeys(["dice", "hd95_mm", "surface_dice"], float))
    counts, groups = cases[["found", "missed", "false"]].astype(int), group_numbers(cases["patient"])
    tumor, found = counts["found"] + counts["missed"] > 0, counts["found"] > 0
    error = (cases["volume_ml"].astype(float).fillna(0) - cases["reference_ml"]).where(tumor)
    mean_dice = estimate(cases["dice"], groups, np.mean)
    summary = {
        "found": proportion(found, tumor, groups),
        "specificity": proportion(counts["false"] == 0, ~tumor, groups),
        "lesions_found": proportion(counts["found"], counts["found"] + counts["missed"], groups),
        "false_lesions_per_scan": _rate(counts["false"], groups),
        "dice": mean_dice["value"],
        "mean_dice": mean_dice,
        "median_dice": estimate(cases["dice"], groups, np.median),
        "mean_dice_of_found": estimate(cases["dice"].where(found), groups, np.mean),
        "median_hd95_mm": estimate(cases["hd95_mm"], groups, np.median),
        "mean_surface_dice": estimate(cases["surface_dice"], groups, np.mean),
        "mean_volume_error_ml": estimate(error, groups, np.mean),
        "median_volume_error": estimate(error.abs() / cases["reference_ml"].clip(0.01), groups, np.median),
    }
    return summary | {"by": by_value(cases, by, lambda rows: summarise_outlines(cases[rows]))} if by else summary


def froc(scans: pd.DataFrame, found_at: Sequence[float], false_at: Sequence[float]) -> Summary:
    """As the threshold falls to even odds: the share of true lesions found, and the false ones for each scan."""
    if "found" not in scans or not (true := int((scans["found"] + scans["missed"]).sum())):
        return {}
    thresholds = sorted({*found_at, *false_at}, reverse=True)
    found, false = ([int(np.sum(np.array(at) >= one)) for one in thresholds] for at in (found_at, false_at))
    curves = {"sensitivity": np.divide(found, true), "false_lesions_per_scan": np.divide(false, len(scans))}
    return {"froc": {"threshold": thresholds} | {name: values.round(4).tolist() for name, values in curves.items()}}


def estimate(values: pd.Series, groups: Tensor, statistic: Callable[[Any], Any]) -> Summary:
    """Of the values that are not missing."""
    known = values.notna().to_numpy()
    numbers = values.to_numpy(float, na_value=np.nan)[known]
    value = float(statistic(numbers)) if len(numbers) else None
    interval = statistic_interval(numbers, groups.numpy()[known], statistic)
    return {"n": len(numbers), "value": value, "interval": interval}


def _rate(counts: pd.Series, groups: Tensor) -> Summary:
    """Resamples cannot show events that the sample lacks, so the interval is at least Poisson's."""
    rate, total = estimate(counts, groups, np.mean), int(counts.sum())
    if rate["interval"]:
        low, high = np.nan_to_num(scipy.stats.gamma.ppf([0.025, 0.975], [total, total + 1])) / len(counts)
        rate["interval"] = min(float(low), rate["interval"][0]), max(float(high), rate["interval"][1])
    return rate


def _calibration(scans: pd.DataFrame, classes: Sequence[str], absent: str, groups: Tensor) -> Summary:
    answers = Predictions.of(scans, classes).scored(absent)
    values, intervals = headline(answers), headline_intervals(answers.probabilities, answers.labels, groups)
    figures = {name: {"value": values[name], "interval": intervals.get(name)} for name in ("ece", "brier", "nll")}
    return figures | {"ece_noise_floor": noise_floor(answers)}


def summarise_rule_fit(scans: pd.DataFrame, model: Description) -> Summary:
    """`scans` has each volume before and after."""
    stages = {}
    for stage, rows in scans.groupby("stage", sort=False):
        tumors = rows["presence"][rows["label"] != model.absent]
        stages[stage] = {
            "right": int(rows["right"].sum()),
            "nll": float(-np.log(rows["p_label"].clip(1e-16)).mean()),
            "tumors": len(tumors),
            "none_seen": int((tumors == NONE_SEEN).sum()),
            "tumors_possible": int((tumors == POSSIBLE).sum()),
            "free_possible": int((rows["presence"][rows["label"] == model.absent] == POSSIBLE).sum()),
        }
        if rows["dice"].notna().any():
            stages[stage]["dice"] = float(rows["dice"].astype(float).mean())
    return {"rule": asdict(Rule.of(model.rule)), "by_scan": stages}


def summarise_type_fit(lesions: pd.DataFrame, model: Description) -> Summary:
    right, kept = lesions["right"], ~lesions["defer"]
    counts = {"n": len(lesions), "right": int(right.sum()), "kept": int(kept.sum())}
    counts["wrong_kept"] = int((kept & ~right).sum())
    confidences = {f"confidence_{stage}": float(lesions[stage].mean()) for stage in ("before", "after")}
    return {"rule": asdict(Rule.of(model.rule)), "by_type": counts | confidences}


def summarise_slice_fit(before: Predictions, after: Predictions, model: Description) -> Summary:
    old, new = summarise(before), summarise(after)
    losses = [-one.probabilities.gather(1, one.labels[:, None])[:, 0].clamp(min=1e-16).log() for one in (before, after)]
    gain = {"value": old["nll"] - new["nll"], "interval": paired_difference(losses[0], losses[1], after.groups)}
    return new | {"before": old, "temperature": model.temperature, "class_shifts": model.class_shifts, "nll_gain": gain}
