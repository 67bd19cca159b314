"""The report on a model that was calibrated for a new site."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from calfuse.calibration.sets import patients_needed
from calfuse.evaluation.calibration_summary import summarise_rule_fit, summarise_slice_fit, summarise_type_fit
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, write_summary
from calfuse.inference.description import Description
from calfuse.report import figures
from calfuse.report.methods import methods
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.phrases import count, format_interval, format_value
from calfuse.report.slice_conclusions import NAMES, chance, deferral_sentence, overlap

_ENOUGH_PATIENTS = 10
_POOR_AUROC = 0.7


@dataclass(frozen=True)
class _Part:
    summary: Summary
    sentences: list[str]
    sections: list[Section]
    subtitle: str


def write_calibration_report(
    folder: Path,
    slices: tuple[Predictions, Predictions] | None,
    scans: pd.DataFrame | None,
    model: Description,
    types: pd.DataFrame | None = None,
) -> tuple[list[str], Path]:
    """`slices` are the answers before and, cross-fitted, after; `scans` has both for whole volumes.

    Writes `metrics.json` too, and returns the findings and the page's path.
    """
    parts = [_by_scan(scans, model)] if scans is not None else []
    parts += [_by_slice(*slices, model)] if slices else []
    parts += [_by_type(types, model)] if types is not None else []
    write_summary({name: value for part in parts for name, value in part.summary.items()}, folder)
    sentences, sections = ([one for part in parts for one in getattr(part, name)] for name in ("sentences", "sections"))
    subtitle = " ".join(part.subtitle for part in parts)
    return sentences, write_report(folder, "Calibration", subtitle, sentences, sections, model.note)


def _by_scan(scans: pd.DataFrame, model: Description) -> _Part:
    rule, summary = model.rule, summarise_rule_fit(scans, model)
    before, after = summary["by_scan"]["before"], summary["by_scan"]["after"]
    sentence = (
        f"The rule for scans was fitted on {rule.fitted_on} volumes. It takes the right verdicts from "
        f"{before['right']} to {after['right']}, and their NLL from {before['nll']:.3f} to {after['nll']:.3f}, "
        f"each patient scored by the others' odds. Of {count(int(after['tumors']), 'tumor')}, none is seen in "
        f"{after['none_seen']}, and before in {before['none_seen']}."
    )
    fitted = {
        "Score at which the odds of a tumor are even": rule.detection.threshold,
        "Change of score that multiplies the odds by e": rule.detection.spread,
        "The first, for thick slices": rule.detection.thick_threshold,
        "The second, for thick slices": rule.detection.thick_spread,
        "A region is possible from a probability of": rule.detection.possible_above,
        "The whole lesion's outline follows this share of its peak": rule.outlining.whole_level,
        "The outline follows this share of the peak": rule.outlining.level,
        "Defer under a confidence of": rule.flagging.defer_below,
        "Unfamiliar over a median distance of": rule.flagging.unfamiliar_above,
        "Share by which a moved copy's volume may differ": rule.change_margin,
    }
    text = "scans.csv has each volume before and after. The outline's level was chosen on these same volumes."
    return _Part(
        summary, [sentence], [Section("The rule for scans", text, [_numbers(fitted)])], f"{rule.fitted_on} volumes."
    )


def _by_type(lesions: pd.DataFrame, model: Description) -> _Part:
    rule, summary = model.rule, summarise_type_fit(lesions, model)
    counts = summary["by_type"]
    sentence = (
        f"Of {count(len(lesions), 'lesion')} found, "
        f"{counts['right'] / counts['n']:.0%} get the right type. The mean confidence in it "
        f"goes from {counts['confidence_before']:.0%} to {counts['confidence_after']:.0%}, "
        "each patient scored by the "
        f"others' fit. The type is not flagged in {counts['kept']}, and wrong in {counts['wrong_kept']} of those."
    )
    fitted = {
        "Temperature of the types": rule.typing.type_temperature,
        "Share that is spread evenly over them": rule.typing.type_doubt,
        "Defer under a type confidence of": rule.typing.type_defer_below,
    }
    section = Section("The types", "scans.csv has each lesion's confidence before and after.", [_numbers(fitted)])
    return _Part(summary, [sentence], [section], f"{len(lesions)} lesions.")


def _numbers(fitted: dict[str, float | None]) -> pd.DataFrame:
    rows = [(name, format_value("thousandths", value)) for name, value in fitted.items()]
    return pd.DataFrame(rows, columns=["Number", "Value"])


def _by_slice(before: Predictions, after: Predictions, model: Description) -> _Part:
    summary = summarise_slice_fit(before, after, model)
    old, new = summary["before"], summary
    changes = [
        f"{NAMES[name]} from {format_value(name, old[name])} to {format_value(name, new[name])}"
        for name in ("ece", "nll", "accuracy")
    ]
    sentences = [
        f"Calibration takes {', '.join(changes).replace('Acc', 'acc')}, each patient scored by the others' fit.",
        _gain(summary["nll_gain"]),
        *_warnings(old, new, after),
        chance(new),
        deferral_sentence(new["deferral"]),
        overlap(after.table),
    ]
    rows = [
        (
            title,
            *(
                f"{format_value(name, one[name])} ({format_interval(name, one['intervals'].get(name))})"
                for one in (old, new)
            ),
        )
        for name, title in NAMES.items()
    ]
    rows.append(("ECE's noise floor", *(format_value("ece", one["ece_noise_floor"]["mean"]) for one in (old, new))))
    fitted = pd.DataFrame({"Class": model.classes, "Added to its logit": model.class_shifts})
    plots = [
        Plot(f"reliability_{name}", figures.reliability(one.probabilities, one.labels), f"Reliability {name}.")
        for name, one in (("before", before), ("after", after))
    ]
    sections = [
        Section(
            "Before and after",
            "With 95% intervals by patient.",
            [pd.DataFrame(rows, columns=["Figure", "Before", "After"])],
            plots,
        ),
        Section("What was fitted", f"On the whole sample. The temperature is {model.temperature:g}.", [fitted]),
        Section("Methods", methods(new, model)),
    ]
    return _Part(summary, sentences, sections, f"{new['n']:,} slices of {new['groups']:,} patients.")


def _gain(gain: Summary) -> str:
    if not gain["interval"]:
        return "The patients are too few to say whether that is a gain."
    interval = format_interval("nll", gain["interval"])
    sentence = f"The gain in NLL is {gain['value']:z.4f} (95% interval {interval})"
    return sentence + ("." if gain["interval"][0] > 0 else ", so the sample does not show that calibration helps.")


def _warnings(old: Summary, new: Summary, after: Predictions) -> list[str]:
    sentences = []
    if new["groups"] < _ENOUGH_PATIENTS:
        sentences.append(
            f"The sample is small: with {new['groups']} patients the fit is uncertain. Aim at {_ENOUGH_PATIENTS} or "
            f"more; sets with a coverage of 0.9 need {patients_needed(0.9)}."
        )
    if old["auroc"] < _POOR_AUROC:
        sentences.append(
            f"The fault is discrimination: the model's AUROC here is {old['auroc']:.2f}, where 0.5 is chance. "
            "Calibration cannot mend that. Fine-tune with `calfuse train --checkpoint`."
        )
    if absent := [name for name, scores in new["per_class"].items() if not scores["n"]]:
        sentences.append(f"The sample has no {' or '.join(absent)}, so do not use this checkpoint where they occur.")
    if "patient" not in after.table:
        sentences.append("The sample names no patients, so these figures are too hopeful if slices share one.")
    return sentences
