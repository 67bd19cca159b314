"""The sentences about whole scans, groups and tools: those that answer a page's question, and its methods."""

from collections.abc import Collection, Mapping

from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.metrics.intervals import DRAWS
from calfuse.report.phrases import bracket, count, format_value
from calfuse.report.slice_conclusions import best_and_worst
from calfuse.scans.masks.labels import Labels
from calfuse.studies.measuring.lesions import MIN_DICE, SMALLEST_ML
from calfuse.studies.scoring.scan_scores import SURFACE_TOLERANCE_MM
from calfuse.studies.scoring.tools import Lead

POSSIBLE_RULE = "A possible tumor counts as not detected: it is wrong on a scan with a tumor, and right on one without."
# By a figure: what being ahead in it means, its format, and whether more is better.
_REASONS = {
    "lesions_found": ("detects more lesions", "share", 1),
    "false_lesions_per_scan": ("has fewer false positives per scan", "short", -1),
    "mean_dice_of_found": ("has a higher Dice on what it detects", "short", 1),
    "median_volume_error": ("has a smaller error of volume", "share", -1),
}


def scan_findings(scans: Summary) -> list[str]:
    right, kept, wrong = scans["right"], scans["unflagged"], scans["wrong_unflagged"]
    tumors, free = scans["tumors_cleared"], scans["free_cleared"]
    opening = (
        f"The set has {count(right['n'], 'scan')} of {count(scans['patients'], 'patient')}: {tumors['n']:,} with a "
        f"tumor and {free['n']:,} without."
    )
    negative = [
        f"{one['hits']:,} of {count(one['n'], 'scan')} {kind}"
        for one, kind in ((tumors, "with a tumor"), (free, "without a tumor"))
        if one["n"]
    ]
    sentences = [
        f"{opening} {outline_sentence(scans)}",
        f"Reported as negative, with no flag: {' and '.join(negative)}.",
        possible_sentence(scans["tumors_possible"]["hits"], scans["free_possible"]["hits"]),
        f"Flagged for review: {right['n'] - kept['hits']:,} of {count(right['n'], 'scan')}."
        + (f" Of the other {kept['hits']:,}, the verdict is wrong in {wrong['hits']:,}." if kept["hits"] else ""),
    ]
    # A group with no tumors has no sensitivity, so it is ranked on its specificity alone.
    for figure, measure in {"found": "sensitivity", "specificity": "specificity"}.items() if "by" in scans else ():
        groups = {name: one[figure] for name, one in scans["by"]["values"].items()}
        sentences += best_and_worst(scans["by"]["column"], measure, groups)
    return sentences + not_measured(scans)


def outline_sentence(scans: Summary) -> str:
    parts, lesions = [], scans.get("lesions_found")
    for name, one in (("Sensitivity", scans["found"]), ("Specificity", scans["specificity"])):
        if one["n"]:
            parts.append(f"{name} is {one['hits']:,} of {count(one['n'], 'scan')}{bracket('share', one)}.")
    if lesions and lesions["n"]:
        false = round(scans["false_lesions_per_scan"]["value"] * scans["false_lesions_per_scan"]["n"])
        parts.append(
            f"It detects {lesions['hits']:,} of {count(lesions['n'], 'lesion')}, with {count(false, 'false positive')}."
        )
    if (dice := scans.get("median_dice")) and dice["n"]:
        parts.append(f"The median Dice is {dice['value']:.2f}{bracket('short', dice)}.")
    return " ".join(parts)


def possible_sentence(with_tumor: int, without: int, reported: str = "Reported") -> str:
    if not with_tumor + without:
        return "No scan was reported as a possible tumor."
    scans = f"{count(with_tumor, 'scan')} with a tumor and {without:,} without"
    return f"{reported} as a possible tumor: {scans}. {POSSIBLE_RULE}"


def ahead_in(tool: str, other: str, summaries: Mapping[str, Summary]) -> str:
    """The figures in which one tool is ahead of the other, if there are any."""
    first, second, reasons = summaries[tool], summaries[other], []
    for name, (words, style, sign) in _REASONS.items():
        ours, theirs = (format_value(style, one[name]["value"]) for one in (first, second))
        if ours != theirs and "–" not in (ours, theirs) and sign * (first[name]["value"] - second[name]["value"]) > 0:
            reasons.append(f"{words} ({ours} against {theirs})")
    return f" {tool} {', and '.join(reasons)}." if reasons else ""


def not_measured(scans: Summary) -> list[str]:
    lacking = [] if scans["specificity"]["n"] else ["specificity, as no scan is tumor-free"]
    if not scans["found"]["n"]:
        lacking.append("sensitivity, as no scan has a tumor")
    elif types := scans.get("types_not_shown"):
        lacking.append(f"{' and '.join(types)}, as no scan has that label")
    lacking += [] if "median_dice" in scans else ["outlines, as the model draws none"]
    return [f"Not measured: {'; '.join(lacking)}."] if lacking else []


def better_tool(lead: Lead) -> str:
    first, second, mean = lead.first, lead.second, lead.mean
    if not mean["n"]:
        return f"{first} and {second} have no case with a tumor in common."
    if mean["interval"] and mean["interval"][0] > 0:
        opening = f"{first} outlines better than {second}"
    else:
        opening = f"Neither {first} nor {second} is shown to be better"
    return (
        f"{opening}. Of {count(mean['n'], 'case')} with a tumor, {first} has the higher Dice in {lead.wins:,}, and "
        f"{second} in {lead.losses:,}. {first} leads by {mean['value']:.3f} on average"
        f"{bracket('thousandths', mean)}."
    )


def verdict_methods(scans: Summary, model: Description, labels: Collection[Labels]) -> list[str]:
    sentences = [
        f"Each of {scans['right']['n']:,} scans got one verdict. Only slices that showed a head, and that the "
        "network had read, were scored alone. A slice with none of the reference in it counted as tumor-free."
    ]
    sentences.append(POSSIBLE_RULE)
    if volumes := model.rule.get("fitted_on"):
        sentences.append(f"The rule that joins slices into a verdict was fitted on {volumes} volumes.")
    if "mean_dice" in scans:
        sentences.append(scan_methods(labels, bool(scans["mean_dice"]["interval"])))
    return sentences


def scan_methods(labels: Collection[Labels], has_intervals: bool) -> str:
    text = _counted(labels) + (
        "Outlines were scored on each scan's own grid, in millimetres, with MONAI's Dice, 95th-percentile Hausdorff "
        f"distance and surface Dice at {SURFACE_TOLERANCE_MM:g} mm. Lesions were 26-connected components, those under "
        f"{SMALLEST_ML} ml aside, and a true one was detected if the outlines that touched it reached a Dice of "
        f"{MIN_DICE} with it. A missed tumor counted as a Dice of 0; tumor-free scans had no Dice."
    )
    intervals = (
        f" 95% intervals of means and medians are percentiles of {DRAWS:,} resamples of patients, widened for a small "
        "sample. That of the false positives per scan is at least as wide as Poisson's exact interval."
    )
    return text + (intervals if has_intervals else "")


def _counted(labels: Collection[Labels]) -> str:
    meanings: dict[Labels, str] = {
        "core": "the tumor core",
        "whole": "the whole lesion",
        "enhancing": "the enhancing tumor",
    }
    meanings |= {one: f"the values {', '.join(map(str, one))}" for one in labels if not isinstance(one, str)}
    parts = {meanings[one] if one else "every tumor value" for one in labels}
    lone = " A mask with a single label counted whole." if any(labels) else ""
    return f"The reference was {' or '.join(sorted(parts))} of each mask.{lone} " if parts else ""
