"""A paragraph for a paper's methods, from what was run."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from calfuse import __version__
from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.metrics.intervals import DRAWS
from calfuse.networks.backbones import weights_of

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


def methods(summary: Summary, model: Description | None = None, by_scan: Sequence[str] = ()) -> str:
    sentences = [*(_model(model) if model else []), *by_scan]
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
        by = "patient numbers" if "unknown" in summary["by_link"] else "pixels and patient numbers"
        sentences.append(f"An audit of {by} linked {linked:,} slices to the model's own data.")
    if "sets" in summary:
        sentences.append("Prediction sets were split conformal, calibrated on one slice of each patient.")
    return " ".join(sentences)


def _model(model: Description) -> list[str]:
    recipe, slices = model.recipe, {split: sum(counts.values()) for split, counts in model.counts.items()}
    head = _HEADS.get(model.network["_target_"], "")
    own = not head and model.network["_target_"] != "calfuse.networks.build_network"
    name = model.network["_target_"] if own else model.architecture
    sentences = [f"The model was {name}{head}, on slices of {model.image_size} x {model.image_size} pixels."]
    if "+" in _PAPERS.get(name, name) and not head:
        sentences += _fusion(model.network)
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
            f"A temperature of {model.temperature:g} and a shift for each class were fitted on "
            f"{slices['validation']:,} slices of a new site."
        )
    elif model.temperature != 1:
        fitted = f"was fitted on {slices['validation']:,} validation slices"
        sentences.append(f"A temperature of {model.temperature:g} {fitted}.")
    return sentences


def _fusion(network: Mapping[str, Any]) -> list[str]:
    """How it differs from the paper's."""
    sentences = []
    if (fusion := network.get("fusion", "attention")) != "attention":
        sentences.append(f"The two backbones were fused by {fusion}, in place of attention.")
    elif network.get("attention") == "sampled":
        sentences.append("The mean of each scale's attention was estimated from a regular sample of its queries.")
    if (scales := network.get("scales", 3)) != 3:
        sentences.append(f"Only the coarsest {scales} of the three scales were fused.")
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
