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


def with_current_names(config: Any) -> Any:
    """A config in which each old `_target_` has today's name, so that two spellings of one run compare equal."""
    if isinstance(config, dict):
        return {key: with_current_names(value) for key, value in config.items()}
    if isinstance(config, list):
        return [with_current_names(value) for value in config]
    if isinstance(config, str) and (match := re.fullmatch(r"([\w.]+)(\.\w+)", config)):
        return MOVED.get(match[1], match[1]) + match[2]
    return config


# What train.yaml said before it had val_interval. With an interval of 1, each means the same as today's entry.
EARLIER_WIRING = {
    "lr_scheduler::patience": 5,
    "train::handlers::3::interval": "$1",
    "train::handlers::5::step_transform": "$lambda engine: @validate::evaluator.state.metrics['val_accuracy']",
}
_RESPELLED = {
    "$5 * @val_interval": "lr_scheduler::patience",
    "@val_interval": "train::handlers::3::interval",
    "$lambda engine: @validate::evaluator.state.metrics.get('val_accuracy', 0)": "train::handlers::5::step_transform",
}


def with_earlier_wiring(config: Any) -> Any:
    """For comparing with a stored run, whose config holds a list or component whole if it changed that one's shape."""
    if isinstance(config, dict):
        return {key: with_earlier_wiring(value) for key, value in config.items() if (key, value) != ("data", None)}
    if isinstance(config, list):
        return [with_earlier_wiring(value) for value in config]
    return EARLIER_WIRING[_RESPELLED[config]] if isinstance(config, str) and config in _RESPELLED else config
