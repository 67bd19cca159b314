"""The report on a model that was calibrated for a new site."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from calfuse.calibration.sets import patients_needed
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, write_summary
from calfuse.inference.description import Description
from calfuse.report import figures
from calfuse.report.methods import methods
from calfuse.report.page import Page, Plot, Section
from calfuse.report.phrases import count, count_groups, format_headline, format_interval, format_value, interval_note
from calfuse.report.slice_conclusions import MIN_PATIENTS, NAMES, chance, deferral_sentence, overlap
from calfuse.studies.pages.scan_conclusions import possible_sentence
from calfuse.studies.scoring.scan_summary import summarise_rule_fit, summarise_slice_fit, summarise_type_fit
from calfuse.studies.verdicts.rule import Rule

_POOR_AUROC = 0.7
_FINE_TUNE = "calfuse train --checkpoint MODEL --dataset_dir DATA"
_CROSS_FITTED = (
    "The scores after calibration were cross-fitted: the patients were divided into up to ten folds, and each fold was "
    "scored with a fit on the others. The saved model has the fit on all of them."
)


@dataclass(frozen=True)
class _Part:
    summary: Summary
    sentences: list[str]
    sections: list[Section]
    subtitle: str
    # None where the sample cannot tell.
    helped: bool | None


def write_calibration_report(
    folder: Path,
    slices: tuple[Predictions, Predictions] | None,
    scans: pd.DataFrame | None,
    model: Description,
    types: pd.DataFrame | None = None,
    closing: Sequence[str] = (),
) -> None:
    """Also writes `metrics.json`. `slices` and `scans` have the answers before calibration and, cross-fitted, after."""
    parts = [_by_scan(scans, model)] if scans is not None else []
    parts += [_by_slice(*slices, model)] if slices else []
    parts += [_by_type(types, model)] if types is not None else []
    write_summary({name: value for part in parts for name, value in part.summary.items()}, folder)
    sentences, sections = ([one for part in parts for one in getattr(part, name)] for name in ("sentences", "sections"))
    page = Page(folder, " ".join(part.subtitle for part in parts), model.note, closing=closing)
    page.write("Calibration", [_answer(parts), *sentences, _next_step(parts, folder)], sections)


def _answer(parts: list[_Part]) -> str:
    helped = {part.helped for part in parts}
    if False in helped:
        return "Calibration helped only in part." if True in helped else "Calibration did not help on this sample."
    answer = "Calibration helped." if True in helped else "This sample does not show whether calibration helps."
    return f"{answer} Each patient below is scored with a fit on the other patients."


def _next_step(parts: list[_Part], folder: Path) -> str:
    if any(part.helped for part in parts):
        checkpoint = shlex.quote(str(folder))
        return f"To use the new model, run: calfuse predict --checkpoint {checkpoint} --dataset_dir STUDIES"
    return "Keep the earlier model. Add patients, or fine-tune with: " + _FINE_TUNE


def _by_scan(scans: pd.DataFrame, model: Description) -> _Part:
    rule, summary = Rule.of(model.rule), summarise_rule_fit(scans, model)
    before, after = summary["by_scan"]["before"], summary["by_scan"]["after"]
    sentence = (
        f"On {rule.fitted_on} scans, the right verdicts go from {before['right']} to {after['right']}, and the NLL "
        f"from {before['nll']:.3f} to {after['nll']:.3f}. Of {count(int(after['tumors']), 'tumor')}, those that "
        f"are not seen go from {before['none_seen']} to {after['none_seen']}."
    )
    fitted = {
        **{f"Weight of the feature {name}": weight for name, weight in rule.weights.items()},
        "Probability in its best view from which a region is a candidate": rule.possible_above,
        "Level of the core's outline, as a share of its peak": rule.level,
        "Level of the whole lesion's outline": rule.whole_level,
        "Confidence under which a scan needs review": rule.defer_below,
        "Distance over which a scan is unlike the training data": rule.unfamiliar_above,
        "Share by which a moved copy's volume may differ": rule.change_margin,
    }
    text = f"scans.csv has each scan. {_CROSS_FITTED} The outlines' levels were chosen on these same scans."
    section = Section("The rule for scans", text, [_numbers(fitted)])
    more_right = after["right"] - before["right"]
    is_better = more_right > 0 or (more_right == 0 and after["nll"] < before["nll"])
    helped = None if is_better and after["none_seen"] > before["none_seen"] else is_better  # That gain costs a tumor.
    possible = possible_sentence(after["tumors_possible"], after["free_possible"], "Afterwards reported")
    return _Part(summary, [sentence, possible], [section], f"{rule.fitted_on} scans.", helped)


def _by_type(lesions: pd.DataFrame, model: Description) -> _Part:
    rule, summary = Rule.of(model.rule), summarise_type_fit(lesions, model)
    counts = summary["by_type"]
    accuracy, before, after = counts["right"] / counts["n"], counts["confidence_before"], counts["confidence_after"]
    sentence = (
        f"Of {count(len(lesions), 'detected lesion')}, {accuracy:.0%} get the right type. The mean confidence in it "
        f"goes from {before:.0%} to {after:.0%}. {counts['kept']} types have no flag, and {counts['wrong_kept']} of "
        "those are wrong."
    )
    fitted = {
        "Temperature of the types": rule.type_temperature,
        "Share that is spread evenly over them": rule.type_doubt,
        "Confidence under which a type needs review": rule.type_defer_below,
    }
    section = Section("The types", f"scans.csv has each lesion's confidence. {_CROSS_FITTED}", [_numbers(fitted)])
    helped = abs(after - accuracy) < abs(before - accuracy)
    return _Part(summary, [sentence], [section], f"{len(lesions)} lesions.", helped)


def _numbers(fitted: dict[str, float | None]) -> pd.DataFrame:
    rows = [(name, format_value("thousandths", value)) for name, value in fitted.items()]
    return pd.DataFrame(rows, columns=["Number", "Value"])


def _by_slice(before: Predictions, after: Predictions, model: Description) -> _Part:
    summary = summarise_slice_fit(before, after, model)
    old, new, gain = summary["before"], summary, summary["nll_gain"]
    changes = [
        f"{NAMES[name]} from {format_value(name, old[name])} to {format_value(name, new[name])}"
        for name in ("ece", "nll", "accuracy")
    ]
    takes = f"Calibration takes {', '.join(changes).replace('Acc', 'acc')}. {_gain(gain)}"
    further = [chance(new), deferral_sentence(new["deferral"]), overlap(after.table)]
    rows = [(title, format_headline(name, old), format_headline(name, new)) for name, title in NAMES.items()]
    floors = [format_value("ece", one["ece_noise_floor"]["mean"]) for one in (old, new)]
    rows.append(("ECE's noise floor", floors[0], floors[1]))
    fitted = pd.DataFrame({"Class": model.classes, "Added to its logit": model.class_shifts})
    plots = []
    for name, one in (("after", after), ("before", before)):
        figure = figures.reliability(one.probabilities, one.labels)
        plots.append(Plot(f"reliability_{name}", figure, f"Reliability {name} calibration."))
    table = pd.DataFrame(rows, columns=["Figure", "Before", "After"])
    sections = [
        Section("Before and after", interval_note(new["intervals"]).strip(), [table], plots),
        Section("Further findings", " ".join(further)),
        Section("What was fitted", f"On the whole sample. The temperature is {model.temperature:g}.", [fitted]),
        Section("Methods", f"{methods(new, model)} {_CROSS_FITTED}"),
    ]
    low, high = gain["interval"] or (0, 0)
    helped = True if low > 0 else False if high < 0 else None
    subtitle = f"{new['n']:,} slices of {count_groups(new)}."
    return _Part(summary, [takes, *_warnings(old, new, after)], sections, subtitle, helped)


def _gain(gain: Summary) -> str:
    if not gain["interval"]:
        return "The patients are too few to say whether that is a gain."
    interval = format_interval("nll", gain["interval"])
    sentence = f"The gain in NLL is {gain['value']:z.4f} (95% interval {interval})"
    return sentence + ("." if gain["interval"][0] > 0 else ", so the sample does not show that calibration helps.")


def _warnings(old: Summary, new: Summary, after: Predictions) -> list[str]:
    sentences = []
    if new["groups"] < MIN_PATIENTS:
        sentences.append(
            f"The sample is small: with {count_groups(new)} the fit is uncertain. Aim at {MIN_PATIENTS} or "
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
