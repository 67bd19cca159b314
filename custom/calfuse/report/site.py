"""The report on a model that was calibrated for a new site."""

from pathlib import Path

import pandas as pd

from calfuse.calibration.sets import patients_needed
from calfuse.inference.description import Description
from calfuse.predictions import Predictions
from calfuse.report import figures
from calfuse.report.methods import methods
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.summary import Summary, summarise, write_summary
from calfuse.report.wording import NAMES, chance, deferral_sentence, overlap, show, span

_ENOUGH_PATIENTS = 10
_POOR_AUROC = 0.7


def write_calibration_report(
    folder: Path, before: Predictions, after: Predictions, model: Description
) -> tuple[list[str], Path]:
    """`after` is cross-fitted. Writes `metrics.json` too, and returns the findings and the page's path."""
    old, new = summarise(before), summarise(after)
    write_summary(new | {"before": old, "temperature": model.temperature, "class_shifts": model.class_shifts}, folder)
    changes = [
        f"{NAMES[name]} from {show(name, old[name])} to {show(name, new[name])}" for name in ("ece", "nll", "accuracy")
    ]
    sentences = [
        f"Calibration takes {', '.join(changes).replace('Acc', 'acc')}, each patient scored by the others' fit.",
        *_warnings(old, new, after),
        chance(new),
        deferral_sentence(new["deferral"]),
        overlap(after.table),
    ]
    rows = [
        (title, *(f"{show(name, one[name])} ({span(name, one['intervals'].get(name))})" for one in (old, new)))
        for name, title in NAMES.items()
    ]
    rows.append(("ECE's noise floor", *(show("ece", one["ece_noise_floor"]["mean"]) for one in (old, new))))
    fitted = pd.DataFrame({"Class": model.classes, "Added to its logit": model.class_shifts})
    plots = [
        Plot(f"reliability_{name}", figures.reliability(one.probabilities, one.labels), f"Reliability {name}.")
        for name, one in (("before", before), ("after", after))
    ]
    sections = [
        Section(
            "Before and after",
            "With 95% intervals by patient.",
            [pd.DataFrame(rows, columns=["", "Before", "After"])],
            plots,
        ),
        Section("What was fitted", f"On the whole sample. The temperature is {model.temperature:g}.", [fitted]),
        Section("Methods", methods(new, model)),
    ]
    about = f"{new['n']:,} slices of {new['groups']:,} patients."
    return sentences, write_report(folder, "Calibration", about, sentences, sections, model.note)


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
