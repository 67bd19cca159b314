"""Where the modules of release 0.1.0 went, and what its config said. Old names still work."""

import importlib.machinery
import re
import sys
from typing import Any

_READING = "dicom orientation pictures reader scan"
_DATASETS = "batches cache classes entries folders lists phantoms public slices sources splits tables"
MOVED = {
    **{f"calfuse.data.{name}": f"calfuse.reading.{name}" for name in _READING.split()},
    **{f"calfuse.data.{name}": f"calfuse.datasets.{name}" for name in _DATASETS.split()},
    "calfuse.data.nifti": "calfuse.reading.volumes",
    "calfuse.data.augment": "calfuse.transforms.augment",
    "calfuse.data.shifts": "calfuse.transforms.shifts",
    "calfuse.data.thumbnails": "calfuse.audit.thumbnails",
    "calfuse.data.transforms": "calfuse.transforms",
    "calfuse.data": "calfuse.datasets",
    "calfuse.networks.prediction": "calfuse.networks.folding",
    "calfuse.report.prediction": "calfuse.report.answers",
    "calfuse.runs.description": "calfuse.inference.description",
    "calfuse.runs.model": "calfuse.inference.model",
}


class OldNames:
    """An import hook, so that an old name costs nothing until it is used."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


# What train.yaml gave a component before it had val_interval, and gives now. They mean the same at an interval of 1.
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


def with_current_spelling(config: Any, val_interval: int) -> Any:
    """A config with today's `_target_` names and arguments, so that two spellings of one run compare equal."""
    if isinstance(config, dict):
        config = {key: with_current_spelling(value, val_interval) for key, value in config.items()}
        if val_interval == 1 and (respelled := _RESPELLED.get(str(config.get("_target_")))):
            name, earlier, current = respelled
            if config.get(name) == earlier:
                config[name] = current
    elif isinstance(config, list):
        return [with_current_spelling(value, val_interval) for value in config]
    elif isinstance(config, str) and (match := re.fullmatch(r"([\w.]+)(\.\w+)", config)):
        return MOVED.get(match[1], match[1]) + match[2]
    return config
