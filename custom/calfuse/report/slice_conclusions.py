"""The plain sentences that open an evaluation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pandas as pd

from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary
from calfuse.report.phrases import bracket, count, count_groups, format_interval, format_value

MIN_PATIENTS = 10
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


def findings(predictions: Predictions, summary: Summary, by_scan: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The answer, which is the sentences `by_scan` if there are whole scans, and the further findings by slice."""
    scans, is_in_doubt = summary.get("by_scan"), set(summary.get("by_link", ["unknown"])) - {"none"}
    answer = too_small(scans["patients"]) if scans else too_small(summary["groups"], count_groups(summary))
    answer += filter(None, [*by_scan, summary.get("smallest_found")])
    lost = summary.get("unreadable")
    unreadable = [f"{count(lost, 'file')} could not be used, and no figure counts them."] if lost else []
    further = [*filter(None, [summary.get("audited"), predictions.remark])]
    if not summary["n"]:
        unscored = "No slice is scored alone, since the network read these scans in another plane than their own."
        return [*answer, overlap(predictions.table), *unreadable], [unscored, *further]
    (further if scans else answer).extend([_accuracy(predictions, summary), _calibration(summary)])
    answer += [] if scans else _by_group(summary)
    (answer if chance_fault(summary) and not scans else further).append(chance(summary))
    (answer if is_in_doubt or not scans else further).append(overlap(predictions.table))
    if skipped := summary.get("estimated"):
        further.append(f"The network skipped {count(skipped, 'slice')}, which are not scored.")
    if sets := summary.get("sets"):
        further.append(
            f"The prediction sets hold the label on {sets['coverage']['value']:.1%} of the slices, "
            f"with {sets['size']:.2f} classes on average."
        )
    if deferral := summary.get("deferral"):
        further.append(deferral_sentence(deferral))
    if peaks := summary.get("peak_in_mask"):
        outlined = count(peaks["n"], "outlined slice")
        further.append(f"The map's peak lies in the mask on {peaks['share']:.1%} of {outlined}.")
    if summary.get("unfamiliar"):
        further.append(
            f"{summary['unfamiliar'] / summary['n']:.1%} of the slices are flagged as unlike the training data. "
            "About 3% would be by chance."
        )
    return answer + unreadable, further


def _by_group(summary: Summary) -> list[str]:
    """Accuracy depends on the classes, so only groups that have the same ones are compared."""
    if not (by := summary.get("by")):
        return []
    by_classes: dict[tuple[str, ...], dict[str, Summary]] = defaultdict(dict)
    for name, one in by["values"].items():
        classes = tuple(label for label, scores in one["per_class"].items() if scores["n"])
        by_classes[classes][name] = {"value": one["accuracy"], "interval": one["intervals"].get("accuracy")}
    compared = max(by_classes.values(), key=len)
    others = [name for name in by["values"] if name not in compared or len(compared) == 1]
    unlike = f"By {by['column']}, these differ in their classes, and are not ranked: {', '.join(others)}."
    return best_and_worst(by["column"], "accuracy", compared) + ([unlike] if len(by_classes) > 1 else [])


def by_chance(summary: Summary) -> str:
    base = summary["chance"]
    return f"A model that ignores the image would score {base['accuracy']:.1%}, with an NLL of {base['nll']:.4f}."


def chance(summary: Summary) -> str:
    if summary["chance"]["accuracy"] == 1:
        return "Every slice has the same label, so this set shows only one kind of error."
    return by_chance(summary) + (f" Warning: the model {fault}." if (fault := chance_fault(summary)) else "")


def chance_fault(summary: Summary) -> str:
    """How a model falls short of one that ignores the image, if it does."""
    base = summary["chance"]
    if base["accuracy"] == 1:
        return ""
    if base["answers"] == 1:
        return "gives the same answer for every slice"
    if summary["intervals"].get("accuracy", [summary["accuracy"]])[0] <= base["accuracy"]:
        return "is not shown to be more accurate than chance"
    return "has a worse NLL than chance" if summary["nll"] >= base["nll"] else ""


def overlap(table: pd.DataFrame) -> str:
    links = table["link"].value_counts() if "link" in table else pd.Series({"unknown": len(table)})
    kinds = {
        "copy": "are copies of training or validation images",
        "same_patient": "more come from those patients" if "copy" in links else "come from its training patients",
        "similar": "more look nearly the same as a training image",
    }
    linked, unknown = int(links.reindex(kinds).sum()), int(links.get("unknown", 0))
    if unknown and not linked:
        subject = "The slices" if unknown == len(table) else f"{unknown:,} of the slices"
        return (
            f"{subject} were not checked against the training images, so this report cannot say whether they were "
            "new to the model."
        )
    if not linked:
        unnumbered = int((table["patient"] == "").sum()) if "patient" in table else len(table)
        caveat = f" {unnumbered:,} have no patient number, so only their pixels could be compared."
        found = "No slice was found to be a copy of a training or validation image, or from such a patient."
        return found + caveat if unnumbered else found
    counts = ", and ".join(f"{links[link]:,} {words}" for link, words in kinds.items() if link in links)
    share = linked / len(table)
    sentence = f"{linked:,} of the {len(table):,} slices ({share:.1%}) are not new to the model: {counts}."
    sentence += f" Another {unknown:,} could not be checked." if unknown else ""
    if share < 0.01:
        return sentence
    sentence += " The overall figures therefore do not show how it does on new patients."
    rest = table["label"][~table["link"].isin(list(kinds))].value_counts(normalize=True)
    if len(rest) and rest.iloc[0] > 0.7:
        sentence += f" Nor do the rest alone, as {rest.iloc[0]:.0%} of them are {rest.index[0]}."
    return sentence


def _accuracy(predictions: Predictions, summary: Summary) -> str:
    sentence = "By slice, the" if "by_scan" in summary else "The"
    sentence += f" model is right on {summary['accuracy']:.1%} of {count(summary['n'], 'slice')}"
    if not summary["intervals"]:
        return f"{sentence}. They form only {count(summary['groups'], 'independent group')}, too few for an interval."
    sentence += f" (95% interval {format_interval('accuracy', summary['intervals']['accuracy'])})."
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
    fault = "miscalibrated" if abs(gap) < summary["ece"] / 2 else "overconfident" if gap > 0 else "underconfident"
    return f"{sentence}, so the model is measurably {fault} here."


def deferral_sentence(deferral: Summary) -> str:
    if deferral["risk"] is None:
        return "Every slice is flagged for review."
    flagged, wrong = 1 - deferral["coverage"], deferral["risk"]
    return f"{flagged:.1%} of the slices are flagged as uncertain or unfamiliar. Of the others, {wrong:.1%} are wrong."


def best_and_worst(column: str, measure: str, groups: Mapping[str, Summary], style: str = "share") -> list[str]:
    """The two were picked as the extremes, so their gap counts only if their intervals lie wholly apart."""
    ranked = sorted((one["value"], name) for name, one in groups.items() if one["value"] is not None)
    if len(ranked) < 2:
        return []
    (low, worst), (high, best) = ranked[0], ranked[-1]
    if low == high:
        return [f"By {column}, the {measure} is {format_value(style, low)} in every group."]
    top, bottom = groups[best]["interval"], groups[worst]["interval"]
    if not (top and bottom):
        verdict = "There are too few patients to say whether that is more than noise."
    elif bottom[1] < top[0]:
        verdict = "That gap is beyond noise: the two intervals lie apart."
    else:
        verdict = "That gap may be noise: the two intervals overlap."
    named = [f"{name} at {format_value(style, value)}{bracket(style, groups[name])}" for value, name in ranked]
    return [f"By {column}, the {measure} is best in {named[-1]}, and worst in {named[0]}. {verdict}"]


def too_small(patients: int, named: str = "") -> list[str]:
    if patients >= MIN_PATIENTS:
        return []
    size = named or count(patients, "patient")
    return [f"This sample of {size} is too small to conclude anything. Aim at {MIN_PATIENTS} or more."]
