"""The commands, each with its config and its record of settings."""

import hashlib
import json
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
from calfuse.settings.configs import Config, plain_data, read_config, stored_setting, stored_wiring
from calfuse.settings.records import PredictSettings, Setting, Settings, TrainSettings

WIRING, FURTHER = "\n# Wiring\n", "\n# Further settings\n"
# When one of these is `auto`, fine-tuning takes the checkpoint's value, and any other run this one.
AUTOMATIC = {"mirror_average": False, "temperature_scaling": False, "target_error": 0.01, "absent_class": "no_tumor"}
# These say where things are or how they run, so a resumed run may change them. The data is compared by content.
PLACES = ("dataset_dir", "output_dir", "cache_dir", "checkpoint")
_READING = ("class_map", "encoding", "series")
LOCAL_SETTINGS = (*PLACES, *_READING, "resume", "device", "compile", "num_workers", "trust_code", "watch")
# `compare` sets these itself for each run, or has no use for them, and hands every other training setting on.
_SET_BY_COMPARE = ("architecture", "seed", "resume", "checkpoint", "head_only", "folds")


@dataclass(frozen=True)
class Command:
    file: str
    run_id: str
    record: type[Settings]
    # Of the one wiring that the command can carry out without importing MONAI.
    wiring_hash: str = ""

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

    def wiring(self, config: Mapping[str, Any]) -> Config:
        return {at: value for at, value in config.items() if at not in self.accepted()}

    def hash_of_wiring(self, config: Mapping[str, Any]) -> str:
        return hashlib.sha256(json.dumps(plain_data(self.wiring(config)), sort_keys=True).encode()).hexdigest()[:16]

    def as_stored(self, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
        """The whole config as plain data, with these `settings` in it."""
        wiring = self.wiring(config) | {"chosen": None}
        wiring.pop("_meta_", None)
        return {name: stored_setting(value) for name, value in settings.items()} | stored_wiring(wiring)

    def text(self, wiring: str, values: Mapping[str, Any] | None = None) -> str:
        """A config file. MONAI's tools and its users read the settings there, so they stand around its `wiring`."""
        blocks = {"top": "", "below": "", "overlay": ""}
        for name, setting in self.record.declared().items():
            value = (values or {}).get(name, setting.default)
            place = "below" if setting.place == "overlay" and value != setting.default else setting.place
            blocks[place] += f"# {setting.explanation}\n{yaml.safe_dump({name: stored_setting(value)})}"
        below = blocks["below"] and f"{FURTHER}\n{blocks['below']}"
        return f"# {self.record.__doc__}\n\n{blocks['top']}{WIRING}{wiring}{below}"


COMMANDS = {
    "list": Command("list.yaml", "listing", records.ListSettings, "7c0d0ba59670dc4b"),
    "predict": Command("inference.yaml", "inference", records.PredictSettings, "3877e75e041789a3"),
    "train": Command("train.yaml", "training", records.TrainSettings),
    "evaluate": Command("evaluate.yaml", "evaluation", records.EvaluateSettings),
    "calibrate": Command("calibrate.yaml", "calibration", records.CalibrateSettings),
    "audit": Command("audit.yaml", "auditing", records.AuditSettings),
    "compare": Command("compare.yaml", "comparison", records.CompareSettings),
    "report": Command("report.yaml", "reporting", records.ReportSettings),
    "package": Command("package.yaml", "packaging", records.PackageSettings),
}


def without_monai(name: str, flags: Mapping[str, Any]) -> Settings | None:
    """The record that the command's config would give, but that `device` stays as it was typed.

    None if only MONAI can run that config, since its wiring was edited or a setting is an expression.
    """
    command = COMMANDS[name]
    config = read_config(command.config)
    own = {key: config.get(key, one.default) for key, one in command.accepted().items() if key not in flags}
    has_expression = any(str(one).startswith(("$", "@", "%")) for one in own.values())
    if has_expression or command.hash_of_wiring(config) != command.wiring_hash:
        return None
    given = {key: one.convert(key, (own | dict(flags))[key]) for key, one in command.accepted().items()}
    start_logging()
    chosen = with_output_dir(name, command.record(config={}, written=lambda at: None, passed_on={}, **given))
    return replace(chosen, config=command.as_stored(config, chosen.settings))


def with_output_dir(name: str, chosen: Settings) -> Settings:
    if chosen.output_dir is not None:
        return chosen
    if isinstance(chosen, TrainSettings | PredictSettings) and chosen.resume:
        raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
    folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    return replace(chosen, output_dir=processes.gather(folder.absolute())[0])


def start_logging(configured: bool = False) -> None:
    """MONAI has `configured` it, if a logging.conf lies beside the config. A run's folder has none."""
    if not configured:
        logging.config.fileConfig(CONFIGS / "logging.conf", disable_existing_loggers=False)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True
