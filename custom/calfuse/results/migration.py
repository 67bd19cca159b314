"""A stored run's config.yaml, in today's names."""

import re
from typing import Any

_READING = "dicom orientation pictures reader scan"
_DATASETS = "batches cache classes entries folders lists phantoms public slices sources splits tables thumbnails"
# Where the modules of release 0.1.0 went.
_MOVED = {
    **{f"calfuse.data.{name}": f"calfuse.reading.{name}" for name in _READING.split()},
    **{f"calfuse.data.{name}": f"calfuse.datasets.{name}" for name in _DATASETS.split()},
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


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """A run of release 0.2.0 could still use the older names, and only one of 0.1.0 lacks `val_interval`."""
    return _rewritten(config, respell="split_seed" in config and "val_interval" not in config)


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
