"""Numbers as text, and the plain sentences that open a report."""

from collections.abc import Sequence

import pandas as pd

from calfuse.predictions import Predictions
from calfuse.report.summary import Summary

NAMES = {
    "accuracy": "Accuracy",
    "precision": "Precision, macro",
    "recall": "Recall, macro",
    "f1": "F1, macro",
    "ece": "ECE",
    "brier": "Brier",
    "brier_per_class": "Brier per class",
    "nll": "NLL",
}
LINK_NAMES = {
    "copy": "Copy",
    "same_patient": "Same patient",
    "similar": "Similar by pixels",
    "none": "No link found",
    "unknown": "Not checked",
}
_SHARES = ("accuracy", "precision", "recall", "f1", "share")


def show(metric: str, value: float | None) -> str:
    if value is None or pd.isna(value):
        return "–"
    return f"{value:.1%}" if metric in _SHARES else f"{value:.4f}"


def span(metric: str, interval: Sequence[float] | None) -> str:
    return f"{show(metric, interval[0])} to {show(metric, interval[1])}" if interval else "–"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def findings(predictions: Predictions, summary: Summary) -> list[str]:
    sentences = [_accuracy(predictions, summary), overlap(predictions.table), _calibration(summary)]
    if deferral := summary.get("deferral"):
        sentences.append(_deferral(deferral))
    if peaks := summary.get("peak_in_mask"):
        sentences.append(
            f"The map's peak lies in the mask on {peaks['share']:.1%} of {count(peaks['n'], 'outlined slice')}."
        )
    if summary.get("unfamiliar"):
        sentences.append(
            f"{summary['unfamiliar'] / summary['n']:.1%} of the slices are flagged as unlike the validation data; "
            "about 3% would be by chance."
        )
    if summary.get("unreadable"):
        sentences.append(f"{count(summary['unreadable'], 'file')} could not be read, and no figure counts them.")
    return sentences


def overlap(table: pd.DataFrame) -> str:
    links = table["link"].value_counts() if "link" in table else pd.Series({"unknown": len(table)})
    copies, patients, similar = (int(links.get(link, 0)) for link in ("copy", "same_patient", "similar"))
    if not (linked := copies + patients + similar):
        if links.get("unknown"):
            return (
                "The slices were not checked against the training images, so this report cannot say whether they "
                "were new to the model."
            )
        unnumbered = int((table["patient"] == "").sum()) if "patient" in table else len(table)
        caveat = (
            f" {unnumbered:,} have no patient number, so only their pixels could be compared." if unnumbered else ""
        )
        return f"No slice was found to be a copy of a training or validation image, or from such a patient.{caveat}"
    sentence = (
        f"{linked:,} of the {len(table):,} slices ({linked / len(table):.0%}) are not new to the model: {copies:,} are "
        f"copies of training or validation images, {patients:,} more come from those patients, and {similar:,} more "
        "look nearly the same as one. The overall figures therefore do not show how it does on new patients."
    )
    rest = table["label"][table["link"] == "none"].value_counts(normalize=True)
    if len(rest) and rest.iloc[0] > 0.7:
        sentence += f" Nor do the rest alone, as {rest.iloc[0]:.0%} of them are {rest.index[0]}."
    return sentence


def _accuracy(predictions: Predictions, summary: Summary) -> str:
    sentence = f"The model is right on {summary['accuracy']:.1%} of {count(summary['n'], 'slice')}"
    if not summary["intervals"]:
        return f"{sentence}. They form only {count(summary['groups'], 'independent group')}, too few for an interval."
    sentence += f" (95% interval {span('accuracy', summary['intervals']['accuracy'])})."
    if not {"group", "patient"} & set(predictions.table):
        sentence += " The table names no patients, so the intervals are too narrow if slices share one."
    return sentence


def _calibration(summary: Summary) -> str:
    floor = summary["ece_noise_floor"]
    sentence = (
        f"Its mean confidence is {summary['mean_confidence']:.1%} and its calibration error (ECE) "
        f"{summary['ece']:.4f}. A perfectly calibrated model would show about {floor['mean']:.4f} on so many slices"
    )
    if summary["ece"] <= floor["p95"]:
        return f"{sentence}, so this set cannot tell the two apart."
    if summary["intervals"].get("ece", [0])[0] == 0:
        return f"{sentence}. This is more, but differences between patients could explain that."
    gap = summary["mean_confidence"] - summary["accuracy"]
    kind = "miscalibrated" if abs(gap) < summary["ece"] / 2 else "overconfident" if gap > 0 else "underconfident"
    return f"{sentence}, so the model is measurably {kind} here."


def _deferral(deferral: Summary) -> str:
    if deferral["risk"] is None:
        return "Every slice is flagged to defer to a person."
    return (
        f"Deferring the slices flagged as uncertain keeps {deferral['coverage']:.1%} of them, with "
        f"{deferral['risk']:.1%} errors among those kept."
    )
