"""The commands, and their settings as the top of each config lists them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from calfuse.locations import CONFIGS


@dataclass(frozen=True)
class Setting:
    default: Any
    help: str


@dataclass(frozen=True)
class Command:
    file: str
    run_id: str

    @property
    def config(self) -> Path:
        return CONFIGS / self.file

    def _top(self) -> str:
        return self.config.read_text(encoding="utf-8").partition("\n# Wiring\n")[0]

    def summary(self) -> str:
        return self._top().splitlines()[0].removeprefix("# ")

    def settings(self) -> dict[str, Setting]:
        found = re.findall(r"^# (.*)\n(\w+): (.*)$", self._top(), re.MULTILINE)
        return {name: Setting(yaml.safe_load(default), comment) for comment, name, default in found}

    def defaults(self) -> dict[str, Any]:
        """As a run that is no fine-tuning stores them."""
        given = {name: setting.default for name, setting in self.settings().items()}
        return {name: AUTOMATIC.get(name, value) if value == "auto" else value for name, value in given.items()}


# When one of these is `auto`, fine-tuning takes the checkpoint's value, and any other run this one.
AUTOMATIC = {"mirror_average": False, "temperature_scaling": False, "target_error": 0.01, "absent_class": "no_tumor"}
COMMANDS = {
    "train": Command("train.yaml", "training"),
    "evaluate": Command("evaluate.yaml", "evaluation"),
    "predict": Command("inference.yaml", "inference"),
    "calibrate": Command("calibrate.yaml", "calibration"),
    "audit": Command("audit.yaml", "auditing"),
    "compare": Command("compare.yaml", "comparison"),
    "report": Command("report.yaml", "reporting"),
    "package": Command("package.yaml", "packaging"),
}
# `compare` sets these itself for each run, or has no use for them, and hands every other training setting on.
_SET_BY_COMPARE = ("architecture", "seed", "resume", "checkpoint", "head_only", "folds")


def accepted_settings(command: str) -> dict[str, Setting]:
    own = COMMANDS[command].settings()
    if command != "compare":
        return own
    training = COMMANDS["train"].settings()
    return own | {name: setting for name, setting in training.items() if name not in (*own, *_SET_BY_COMPARE)}
