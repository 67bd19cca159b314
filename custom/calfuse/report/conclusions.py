"""The sentences that answer a page's question about whole scans, groups and tools."""

from collections.abc import Mapping

import pandas as pd

from calfuse.report.phrases import count, show, span
from calfuse.report.summary import Summary

# Two Dice scores that differ by less are a tie.
_TIE = 0.01


def scan_findings(scans: Summary) -> list[str]:
    right, kept, wrong = scans["right"], scans["unflagged"], scans["wrong_unflagged"]
    tumors, free = scans["tumors_cleared"], scans["free_cleared"]
    opening = (
        f"The set has {count(right['n'], 'scan')} of {count(scans['patients'], 'patient')}: {tumors['n']:,} with a "
        f"tumor and {free['n']:,} without."
    )
    cleared = [
        f"Of {count(one['n'], noun)}, it clears {one['hits']:,}{_bracket('share', one)}."
        for one, noun in ((tumors, "tumor"), (free, "tumor-free scan"))
        if one["n"]
    ]
    sentences = [
        f"{opening} {outline_sentence(scans)}",
        " ".join([*cleared, "Cleared means none seen, with no flag."]),
        f"By scan, {right['hits']:,} of {count(right['n'], 'verdict')} are right. Of the {kept['hits']:,} that are "
        f"neither deferred nor flagged, {wrong['hits']:,} are wrong.",
    ]
    if by := scans.get("by"):
        groups = {name: one["right"] for name, one in by["values"].items()}
        sentences += best_and_worst(by["column"], "share of right verdicts", groups)
    return sentences + not_measured(scans)


def outline_sentence(scans: Summary) -> str:
    parts, found, free, lesions = [], scans["found"], scans["specificity"], scans.get("lesions_found")
    if found["n"]:
        parts.append(
            f"The tumor is found in {found['hits']:,} of {count(found['n'], 'scan')}{_bracket('share', found)}."
        )
    if lesions and lesions["n"]:
        false = round(scans["false_lesions_per_scan"]["value"] * scans["false_lesions_per_scan"]["n"])
        parts.append(
            f"It finds {lesions['hits']:,} of {count(lesions['n'], 'lesion')}, and {count(false, 'false one')}."
        )
    if free["n"]:
        parts.append(
            f"Of {count(free['n'], 'tumor-free scan')}, {free['hits']:,} are called free{_bracket('share', free)}."
        )
    if (dice := scans.get("median_dice")) and dice["n"]:
        parts.append(f"The median Dice is {dice['value']:.2f}{_bracket('short', dice)}.")
    return " ".join(parts)


def not_measured(scans: Summary) -> list[str]:
    lacking = [] if scans["specificity"]["n"] else ["false alarms, as no scan is tumor-free"]
    if not scans["found"]["n"]:
        lacking.append("missed tumors, as no scan has one")
    elif types := scans.get("types_not_shown"):
        lacking.append(f"{' and '.join(types)}, as no scan has that label")
    lacking += [] if "median_dice" in scans else ["outlines, as the model draws none"]
    return [f"Not measured: {'; '.join(lacking)}."] if lacking else []


def best_and_worst(column: str, measure: str, groups: Mapping[str, Summary], style: str = "share") -> list[str]:
    """The two were picked as the extremes, so their gap counts only if their intervals lie wholly apart."""
    ranked = sorted((one["value"], name) for name, one in groups.items() if one["value"] is not None)
    if len(ranked) < 2:
        return []
    (low, worst), (high, best) = ranked[0], ranked[-1]
    if low == high:
        return [f"By {column}, the {measure} is {show(style, low)} in every group."]
    top, bottom = groups[best]["interval"], groups[worst]["interval"]
    if not (top and bottom):
        verdict = "There are too few patients to say whether that is more than noise."
    elif bottom[1] < top[0]:
        verdict = "That gap is beyond noise: the two intervals lie apart."
    else:
        verdict = "That gap may be noise: the two intervals overlap."
    named = [f"{name} at {show(style, groups[name]['value'])}{_bracket(style, groups[name])}" for name in (best, worst)]
    return [f"By {column}, the {measure} is best in {named[0]}, and worst in {named[1]}. {verdict}"]


def better_tool(first: str, second: str, gaps: pd.Series, mean: Summary) -> str:
    """`gaps` has the first tool's Dice less the second's, for each tumor that both outlined, and `mean` their mean."""
    gaps = gaps.dropna()
    if not len(gaps):
        return f"{first} and {second} have no case with a tumor in common."
    wins, losses = int((gaps >= _TIE).sum()), int((gaps <= -_TIE).sum())
    interval = mean["interval"]
    if mean["value"] < 0:
        first, second, wins, losses = second, first, losses, wins
        interval = interval and (-interval[1], -interval[0])
    clear = bool(interval) and interval[0] > 0
    opening = (
        f"{first} outlines better than {second}" if clear else f"Neither {first} nor {second} is shown to be better"
    )
    lead = f"{abs(mean['value']):.3f} on average{_bracket('thousandths', {'interval': interval})}"
    return (
        f"{opening}. Of {count(len(gaps), 'case')} with a tumor, {first} has the higher Dice in {wins:,}, and {second} "
        f"in {losses:,}. A gap under {_TIE} is a tie. {first} leads by {lead}."
    )


def _bracket(style: str, figure: Summary) -> str:
    return f" (95% interval {span(style, figure['interval'])})" if figure["interval"] else ""
