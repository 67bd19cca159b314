"""The commands, each with its config and its record of settings."""

import logging
import logging.config
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from calfuse import processes
from calfuse.errors import CalfuseError, printable
from calfuse.locations import CONFIGS
from calfuse.settings import records
from calfuse.settings.base import Setting, Settings, plain_data
from calfuse.settings.records import PredictSettings, TrainSettings

WIRING = "\n# Wiring\n"
# When one of these is `auto`, fine-tuning takes the checkpoint's value, and any other run this one.
AUTOMATIC = {"mirror_average": False, "temperature_scaling": False, "target_error": 0.01, "absent_class": "no_tumor"}
# `compare` sets these itself for each run, or has no use for them, and hands every other training setting on.
_SET_BY_COMPARE = ("architecture", "seed", "resume", "checkpoint", "head_only", "folds")


@dataclass(frozen=True)
class Command:
    file: str
    run_id: str
    record: type[Settings]

    @property
    def config(self) -> Path:
        return CONFIGS / self.file

    def accepted(self) -> dict[str, Setting]:
        own = self.record.declared()
        training = records.TrainSettings.declared() if self.record is records.CompareSettings else {}
        return own | {name: setting for name, setting in training.items() if name not in (*own, *_SET_BY_COMPARE)}

    def defaults(self) -> dict[str, Any]:
        """As a run that is no fine-tuning stores them."""
        given = {name: setting.default for name, setting in self.record.declared().items()}
        return {name: AUTOMATIC.get(name, value) if value == "auto" else value for name, value in given.items()}

    def top_of_config(self) -> str:
        """MONAI's tools and its users read the settings from the config, so it repeats them above its wiring."""
        lines = [f"# {self.record.__doc__}", ""]
        for name, setting in self.record.declared().items():
            lines += [f"# {setting.explanation}", yaml.safe_dump({name: plain_data(setting.default)}).strip()]
        return "\n".join([*lines, WIRING])


COMMANDS = {
    "list": Command("list.yaml", "listing", records.ListSettings),
    "predict": Command("inference.yaml", "inference", records.PredictSettings),
    "train": Command("train.yaml", "training", records.TrainSettings),
    "evaluate": Command("evaluate.yaml", "evaluation", records.EvaluateSettings),
    "calibrate": Command("calibrate.yaml", "calibration", records.CalibrateSettings),
    "audit": Command("audit.yaml", "auditing", records.AuditSettings),
    "compare": Command("compare.yaml", "comparison", records.CompareSettings),
    "report": Command("report.yaml", "reporting", records.ReportSettings),
    "package": Command("package.yaml", "packaging", records.PackageSettings),
}


def without_config(name: str, settings: Mapping[str, Any]) -> Settings:
    """The record that the shipped config would give, but that `device` stays as it was typed."""
    record = COMMANDS[name].record
    given = {key: one.convert(key, settings.get(key, one.default)) for key, one in record.declared().items()}
    logging.config.fileConfig(CONFIGS / "logging.conf", disable_existing_loggers=False)
    keep_logs_printable()
    return with_output_dir(name, record(wiring={}, requested={}, passed_on={}, written=lambda at: None, **given))


def with_output_dir(name: str, chosen: Settings) -> Settings:
    if chosen.output_dir is not None:
        return chosen
    if isinstance(chosen, TrainSettings | PredictSettings) and chosen.resume:
        raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
    folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    return replace(chosen, output_dir=processes.gather(folder.absolute())[0])


def keep_logs_printable() -> None:
    for handler in logging.getLogger().handlers:
        handler.addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True
