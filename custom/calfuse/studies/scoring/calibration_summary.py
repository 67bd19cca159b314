"""What a new calibration changed, by scan, by type and by slice. Each gives its part of `metrics.json`."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, summarise
from calfuse.inference.description import Description
from calfuse.metrics.intervals import paired_difference
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE
from calfuse.studies.verdicts.rule import scan_rule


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
    return {"rule": asdict(scan_rule(model)), "by_scan": stages}


def summarise_type_fit(lesions: pd.DataFrame, model: Description) -> Summary:
    right, kept = lesions["right"], ~lesions["defer"]
    counts = {
        "n": len(lesions),
        "right": int(right.sum()),
        "kept": int(kept.sum()),
        "wrong_kept": int((kept & ~right).sum()),
    }
    confidences = {f"confidence_{stage}": float(lesions[stage].mean()) for stage in ("before", "after")}
    return {"rule": asdict(scan_rule(model)), "by_type": counts | confidences}


def summarise_slice_fit(before: Predictions, after: Predictions, model: Description) -> Summary:
    old, new = summarise(before), summarise(after)
    losses = [-one.probabilities.gather(1, one.labels[:, None])[:, 0].clamp(min=1e-16).log() for one in (before, after)]
    gain = {"value": old["nll"] - new["nll"], "interval": paired_difference(losses[0], losses[1], after.groups)}
    return new | {"before": old, "temperature": model.temperature, "class_shifts": model.class_shifts, "nll_gain": gain}
