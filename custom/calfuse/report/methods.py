"""A paragraph for a paper's methods, from what was run."""

import re
from collections.abc import Collection

from calfuse import __version__
from calfuse.evaluation.scan_scores import SURFACE_TOLERANCE_MM
from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.measuring.lesions import MIN_DICE, SMALLEST_ML
from calfuse.metrics.intervals import DRAWS
from calfuse.networks.backbones import weights_of
from calfuse.scans.masks.labels import Labels

_HEADS = {
    "calfuse.networks.build_locator": " under a locating head",
    "calfuse.networks.Outliner": ", a CNN fused with a frozen transformer",
}


# By a word in the name of timm's weights. The first that fits counts.
_PRETRAINING = {
    "lvd142m": "self-supervised on LVD-142M",
    "2[12]k.*in1k": "trained on ImageNet-21k and then ImageNet-1k",
    "in2[12]k": "trained on ImageNet-21k",
    r"\.(?!.*_ft_).*in1k": "trained on ImageNet-1k",
}
_PAPERS = {"fusion": "resnet50+swin_t", "fusion_cnn_only": "resnet50"}


def scan_methods(labels: Collection[Labels], has_intervals: bool) -> str:
    text = _counted(labels) + (
        "Outlines were scored on each scan's own grid, in millimetres, with MONAI's Dice, 95th-percentile Hausdorff "
        f"distance and surface Dice at {SURFACE_TOLERANCE_MM:g} mm. Lesions were 26-connected components, those under "
        f"{SMALLEST_ML} ml aside, and a true one was detected if the outlines that touched it reached a Dice of "
        f"{MIN_DICE} with it. A missed tumor counted as a Dice of 0; tumor-free scans had no Dice."
    )
    intervals = f" 95% intervals of means and medians are percentiles of {DRAWS:,} resamples of patients."
    return text + (f"{intervals} They are widened for a small sample." if has_intervals else "")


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


def methods(summary: Summary, model: Description | None = None, labels: Collection[Labels] = ()) -> str:
    sentences = _model(model) if model else []
    if scans := summary.get("by_scan"):
        sentences.append(
            f"Each of {scans['right']['n']:,} scans got one verdict. Only slices that showed a head, and that the "
            "network had read, were scored alone. A slice with none of the reference in it counted as tumor-free."
        )
        if model and model.rule.fitted_on:
            sentences.append(f"The rule that joins slices into a verdict was fitted on {model.rule.fitted_on} volumes.")
        if "mean_dice" in scans:
            sentences.append(scan_methods(labels, bool(scans["mean_dice"]["interval"])))
    if not summary["n"]:
        return " ".join([*sentences, f"The scores are those of calfuse {__version__}."])
    sentences.append(f"Predictions for {summary['n']:,} slices were scored with calfuse {__version__}.")
    if summary.get("intervals"):
        sentences.append(
            f"95% intervals come from resampling {summary['groups']:,} groups, each one patient or one set of copies, "
            f"up to {DRAWS:,} times; those of proportions are Clopper-Pearson intervals at the effective sample size."
        )
    sentences.append("Expected calibration error used 15 bins of equal width.")
    if set(summary.get("by_link", ())) - {"unknown"}:
        linked = sum(one["n"] for link, one in summary["by_link"].items() if link not in ("none", "unknown"))
        sentences.append(f"An audit of pixels and patient numbers linked {linked:,} slices to the model's own data.")
    if "sets" in summary:
        sentences.append("Prediction sets were split conformal, calibrated on one slice of each patient.")
    return " ".join(sentences)


def _model(model: Description) -> list[str]:
    recipe, slices = model.recipe, {split: sum(counts.values()) for split, counts in model.counts.items()}
    head = _HEADS.get(model.network["_target_"], "")
    own = any("network_def" in at for at in recipe.get("changed_wiring", ())) and not head
    name = model.network["_target_"] if own else model.architecture
    sentences = [f"The model was {name}{head}, on slices of {model.image_size} x {model.image_size} pixels."]
    if not recipe or model.architecture.startswith("ensemble"):
        return sentences
    data = f" of {recipe['data_name']}" if recipe.get("data_name") else ""
    amount = f"{slices['train']:,} slices{data}, counting any repeats"
    if distinct := recipe.get("distinct_slices"):
        repeats = f", some repeated to make {slices['train']:,} in an epoch" if distinct < slices["train"] else ""
        amount = f"{distinct:,} distinct slices{data}{repeats}"
    sentences += [
        _start(model, own),
        f"It was trained on {amount}. The learning rate was {recipe['learning_rate']:g}, with batches of "
        f"{recipe['batch_size']} and seed {recipe['seed']}, and the weights of epoch {model.epoch} were kept.",
    ]
    if "site_patients" in recipe:
        sentences.append(
            f"Its temperature and class priors were fitted on {recipe['site_patients']} patients of a new site."
        )
    elif model.temperature != 1:
        sentences.append(
            f"A temperature of {model.temperature:g} was fitted on {slices['validation']:,} validation slices."
        )
    return sentences


def _start(model: Description, own_network: bool) -> str:
    if model.recipe.get("fine_tuned"):
        return "It started from an earlier calfuse model."
    if own_network:
        return "Its starting weights were those of that network's own code."
    if not model.recipe["pretrained"]:
        return "It started from random weights."
    sources = []
    for name in _PAPERS.get(model.architecture, model.architecture).split("+"):
        weights = weights_of(name)
        how = next((text for words, text in _PRETRAINING.items() if re.search(words, weights)), "pretrained")
        sources.append(f"{weights} ({how})")
    return f"It started from {' and '.join(sources)}."
