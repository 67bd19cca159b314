"""The sentences of a paper's methods that are about whole scans."""

from collections.abc import Collection

from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.metrics.intervals import DRAWS
from calfuse.scans.masks.labels import Labels
from calfuse.studies.measuring.lesions import MIN_DICE, SMALLEST_ML
from calfuse.studies.pages.scan_conclusions import POSSIBLE_RULE
from calfuse.studies.scoring.scan_scores import SURFACE_TOLERANCE_MM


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
    meanings = {"core": "the tumor core", "whole": "the whole lesion", "enhancing": "the enhancing tumor"}
    parts = {
        meanings[one]
        if isinstance(one, str)
        else f"the values {', '.join(map(str, one))}"
        if one
        else "every tumor value"
        for one in labels
    }
    lone = " A mask with a single label counted whole." if any(labels) else ""
    return f"The reference was {' or '.join(sorted(parts))} of each mask.{lone} " if parts else ""
