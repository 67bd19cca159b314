"""The commands, each with its config and its record of settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from calfuse.locations import CONFIGS
from calfuse.settings import records
from calfuse.settings.chosen import Chosen, Setting, plain

WIRING = "\n# Wiring\n"
# When one of these is `auto`, fine-tuning takes the checkpoint's value, and any other run this one.
AUTOMATIC = {"mirror_average": False, "temperature_scaling": False, "target_error": 0.01, "absent_class": "no_tumor"}
# `compare` sets these itself for each run, or has no use for them, and hands every other training setting on.
_SET_BY_COMPARE = ("architecture", "seed", "resume", "checkpoint", "head_only", "folds")


@dataclass(frozen=True)
class Command:
    file: str
    run_id: str
    record: type[Chosen]

    @property
    def config(self) -> Path:
        return CONFIGS / self.file

    def accepted(self) -> dict[str, Setting]:
        own = self.record.declared()
        training = records.Training.declared() if self.record is records.Comparing else {}
        return own | {name: setting for name, setting in training.items() if name not in (*own, *_SET_BY_COMPARE)}

    def defaults(self) -> dict[str, Any]:
        """As a run that is no fine-tuning stores them."""
        given = {name: setting.default for name, setting in self.record.declared().items()}
        return {name: AUTOMATIC.get(name, value) if value == "auto" else value for name, value in given.items()}

    def top_of_config(self) -> str:
        """MONAI's tools and its users read the settings from the config, so it repeats them above its wiring."""
        lines = [f"# {self.record.__doc__}", ""]
        for name, setting in self.record.declared().items():
            lines += [f"# {setting.explanation}", yaml.safe_dump({name: plain(setting.default)}).strip()]
        return "\n".join([*lines, WIRING])


COMMANDS = {
    "list": Command("list.yaml", "listing", records.Listing),
    "predict": Command("inference.yaml", "inference", records.Predicting),
    "train": Command("train.yaml", "training", records.Training),
    "evaluate": Command("evaluate.yaml", "evaluation", records.Evaluating),
    "calibrate": Command("calibrate.yaml", "calibration", records.Calibrating),
    "audit": Command("audit.yaml", "auditing", records.Auditing),
    "compare": Command("compare.yaml", "comparison", records.Comparing),
    "report": Command("report.yaml", "reporting", records.Reporting),
    "package": Command("package.yaml", "packaging", records.Packaging),
}
