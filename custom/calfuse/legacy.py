"""What earlier releases stored, in today's form. It is reached on loading, so no other code asks for a format."""

import copy
import re
from typing import Any

Config = dict[str, Any]

# Where the modules of release 0.1.0 went.
_MOVED = {
    "calfuse.data.batches": "calfuse.datasets.batches",
    "calfuse.data.augment": "calfuse.transforms.augment",
    "calfuse.data.shifts": "calfuse.transforms.shifts",
    "calfuse.data.transforms": "calfuse.transforms",
    "calfuse.networks.prediction": "calfuse.networks.folding",
    "calfuse.runs.description": "calfuse.inference.description",
    "calfuse.runs.model": "calfuse.inference.model",
}
# What that release's train.yaml gave a component, and today's. They mean the same, as it validated every epoch.
_RESPELLED = {
    "torch.optim.lr_scheduler.ReduceLROnPlateau": ("patience", 5, "$5 * @val_interval"),
    "ValidationHandler": ("interval", "$1", "@val_interval"),
    "LrScheduleHandler": (
        "step_transform",
        "$lambda engine: @validate::evaluator.state.metrics['val_accuracy']",
        "$lambda engine: @validate::evaluator.state.metrics.get('val_accuracy', 0)",
    ),
    "calfuse.datasets.batches.SliceDataset": ("data", None, None),  # It was absent.
}
# Until format 6, a rule had these in place of its `weights`.
_SIGMOIDS = ("even_at", "spread", "thick_even_at", "thick_spread", "size_weight")
# Until format 6, train#handlers listed these by position.
_HANDLERS = ("seeding", "progress", "statistics", "validation", "tensorboard", "schedule", "checkpoints")
# Until format 6, train.yaml had the paper's augmentation in this form.
PAPERS_AUGMENTATIONS = [
    {"_target_": "calfuse.transforms.augment.Mirror", "prob": 0.5},
    {"_target_": "calfuse.transforms.augment.Affine", "prob": 0.5, "degrees": 15, "scale": 0.1, "shift": 0.1},
    {"_target_": "calfuse.transforms.augment.Jitter", "brightness": 0.2, "contrast": 0.2},
]


def description(stored: Config) -> Config:
    """A checkpoint's description. Its recipe used to hold only those parts of the config that the user had changed."""
    stored = stored | {"rule": rule(stored.get("rule", {})), "slice_rule": rule(stored.get("slice_rule", {}))}
    recipe = stored.get("recipe")
    if stored["format_version"] >= 6 or not recipe:
        return stored
    overlay = recipe.get("overlay", {})
    withheld = [at for at in recipe.get("changed_wiring", ()) if at not in overlay]
    recipe = {"attention": "exact"} | {name: value for name, value in recipe.items() if name != "changed_wiring"}
    return stored | {"recipe": recipe | {"overlay": _wiring(overlay), "withheld": withheld}}


def rule(stored: Config) -> Config:
    """Until format 6, a region had the probability sigmoid((score - even_at) / spread), with two more for thick scans.

    Its score was its mean peak in three planes, or in a thick scan its peak plus `size_weight` times its log volume.
    Special cases kept the normal pituitary gland out, for which outline.yaml's weight stands in.
    """
    if stored.keys().isdisjoint(_SIGMOIDS):
        return stored
    slope = 1 / stored.get("spread", 1)
    thick_slope = 1 / stored["thick_spread"] if stored.get("thick_spread") else slope
    weights = {"bias": -stored.get("even_at", 1) * slope, "peak": slope}
    if stored.get("other_planes"):
        weights["other_planes"] = 2 * slope / 3
    if stored.get("thick_even_at") is not None:
        weights |= {
            "thick": -stored["thick_even_at"] * thick_slope - weights["bias"],
            "thick_peak": thick_slope - slope,
        }
    if stored.get("by_peak"):
        weights |= {"thick_size": stored.get("size_weight", 0) * thick_slope, "gland": -2.0}
    return {name: value for name, value in stored.items() if name not in _SIGMOIDS} | {"weights": weights}


def training_state(stored: Config) -> Config:
    """A last.pt. That of format 1 has the best score alone, so there the earlier epoch keeps a tie."""
    return {"best_nll": 0.0, "best_epoch": stored["epoch"]} | stored


def is_partial(stored: Config) -> bool:
    """Whether a run's config has only the settings and the user's changes, as it did until format 6."""
    return "initialize" not in stored


def training_overlay(stored: Config) -> Config:
    """A training run's partial config, as an overlay that makes today's train.yaml do what that run did."""
    is_first_format = "split_seed" in stored and "val_interval" not in stored
    # Until format 3 there was no `series`, and a run took them all.
    settings = {"attention": "exact", "series": "all" if "split_seed" in stored else "auto"}
    return settings | _wiring(stored, is_first_format)


def patients_of_split(stored: Any, table: Any) -> Any:
    """Format 1 read patients by a narrower rule, so a run keeps its `stored` ones unless the user's differ."""
    from calfuse.scans.catalog.classes import whole_number  # It imports pandas, which `calfuse --help` does not need.

    same = (table["patient_from"] != "the table") | (stored["patient"].map(whole_number) == table["patient"])
    return stored["patient"].where(same, table["patient"])


def _wiring(changes: Config, respell: bool = False) -> Config:
    overlay: Config = {"train#augmentations": copy.deepcopy(PAPERS_AUGMENTATIONS)}
    for at, value in _rewritten(changes, respell).items():
        if at == "train#handlers":
            overlay |= {f"handlers#{name}": one for name, one in zip(_HANDLERS, value, strict=False)}
            value = [one for one in value[len(_HANDLERS) :] if not str(one).startswith("@handlers")]
        overlay[re.sub(r"^train#handlers#([0-6])\b", lambda found: f"handlers#{_HANDLERS[int(found[1])]}", at)] = value
    return overlay


def _rewritten(part: Any, respell: bool) -> Any:
    if isinstance(part, dict):
        part = {key: _rewritten(value, respell) for key, value in part.items()}
        if respell and (respelled := _RESPELLED.get(str(part.get("_target_")))):
            name, earlier, current = respelled
            if part.get(name) == earlier:
                part[name] = current
    elif isinstance(part, list):
        return [_rewritten(value, respell) for value in part]
    elif isinstance(part, str) and (match := re.fullmatch(r"([\w.]+)(\.\w+)", part)):
        return _MOVED.get(match[1], match[1]) + match[2]
    return part
