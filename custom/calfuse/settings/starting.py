"""What every command does first, with a config or without."""

import logging
import logging.config
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from calfuse import processes
from calfuse.errors import CalfuseError, printable
from calfuse.locations import CONFIGS
from calfuse.settings.chosen import Chosen
from calfuse.settings.commands import COMMANDS
from calfuse.settings.records import Predicting, Training


def without_config(name: str, settings: Mapping[str, Any]) -> Chosen:
    """The record that the shipped config would give, but that `device` stays as it was typed."""
    record = COMMANDS[name].record
    given = {key: one.convert(key, settings.get(key, one.default)) for key, one in record.declared().items()}
    logging.config.fileConfig(CONFIGS / "logging.conf", disable_existing_loggers=False)
    keep_logs_printable()
    return with_output_dir(name, record(wiring={}, requested={}, passed_on={}, written=lambda at: None, **given))


def with_output_dir(name: str, chosen: Chosen) -> Chosen:
    if chosen.output_dir is not None:
        return chosen
    if isinstance(chosen, Training | Predicting) and chosen.resume:
        raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
    folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    return replace(chosen, output_dir=processes.gather(folder.absolute())[0])


def keep_logs_printable() -> None:
    for handler in logging.getLogger().handlers:
        handler.addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True
