"""The sentences that answer a page's question about whole scans, groups and tools."""

from collections.abc import Mapping

from calfuse.evaluation.summary import Summary
from calfuse.evaluation.tools import TIE, Lead
from calfuse.report.phrases import count, format_interval, format_value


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
        return [f"By {column}, the {measure} is {format_value(style, low)} in every group."]
    top, bottom = groups[best]["interval"], groups[worst]["interval"]
    if not (top and bottom):
        verdict = "There are too few patients to say whether that is more than noise."
    elif bottom[1] < top[0]:
        verdict = "That gap is beyond noise: the two intervals lie apart."
    else:
        verdict = "That gap may be noise: the two intervals overlap."
    named = [
        f"{name} at {format_value(style, groups[name]['value'])}{_bracket(style, groups[name])}"
        for name in (best, worst)
    ]
    return [f"By {column}, the {measure} is best in {named[0]}, and worst in {named[1]}. {verdict}"]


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
        f"{second} in {lead.losses:,}. A gap under {TIE} is a tie. {first} leads by {mean['value']:.3f} on average"
        f"{_bracket('thousandths', mean)}."
    )


def _bracket(style: str, figure: Summary) -> str:
    return f" (95% interval {format_interval(style, figure['interval'])})" if figure["interval"] else ""
