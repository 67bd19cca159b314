"""A paragraph for a paper's methods, from what was run."""

from calfuse import __version__
from calfuse.inference.description import Description
from calfuse.metrics.intervals import DRAWS
from calfuse.report.summary import Summary
from calfuse.scoring.overlap import LEAST_DICE, SMALLEST_ML, SURFACE_TOLERANCE_MM

_HEADS = {
    "calfuse.networks.build_locator": " under a locating head",
    "calfuse.networks.Outliner": ", a CNN fused with a frozen context",
}


def scan_methods() -> str:
    return (
        "Outlines were scored on each scan's own grid, in millimetres, with MONAI's Dice, 95th-percentile Hausdorff "
        f"distance and surface Dice at {SURFACE_TOLERANCE_MM:g} mm. Lesions were 26-connected components, those under "
        f"{SMALLEST_ML} ml aside, and a true one was found if the outlines that touched it reached a Dice of "
        f"{LEAST_DICE} with it. A missed tumor counted as a Dice of 0; tumor-free scans had no Dice. 95% intervals of "
        f"means and medians are percentiles of {DRAWS:,} resamples of patients, widened for a small sample."
    )


def methods(summary: Summary, model: Description | None = None) -> str:
    sentences = _model(model) if model else []
    if scans := summary.get("by_scan"):
        sentences.append(
            f"Each of {scans['right']['n']:,} scans got one verdict. Slices that showed no head were not scored."
        )
        if model and model.rule.fitted_on:
            sentences.append(f"The rule that joins slices into a verdict was fitted on {model.rule.fitted_on} volumes.")
        if "mean_dice" in scans:
            sentences.append(scan_methods())
    sentences.append(f"Predictions for {summary['n']:,} slices were scored with calfuse {__version__}.")
    if summary["intervals"]:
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
    start = (
        "an earlier calfuse model"
        if recipe.get("fine_tuned")
        else "ImageNet weights"
        if recipe["pretrained"]
        else "random weights"
    )
    sentences.append(
        f"It was trained from {start} on {slices['train']:,} slices, with a learning rate of "
        f"{recipe['learning_rate']:g}, batches of {recipe['batch_size']} and seed {recipe['seed']}, and the weights of "
        f"epoch {model.epoch} were kept."
    )
    if "site_patients" in recipe:
        sentences.append(
            f"Its temperature and class priors were fitted on {recipe['site_patients']} patients of a new site."
        )
    elif model.temperature != 1:
        sentences.append(
            f"A temperature of {model.temperature:g} was fitted on {slices['validation']:,} validation slices."
        )
    return sentences
