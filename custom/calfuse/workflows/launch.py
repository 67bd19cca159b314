"""Running a command's config in this process, as `python -m monai.bundle run` would."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv

from calfuse.errors import CalfuseError, first_line
from calfuse.locations import CONFIGS
from calfuse.settings.commands import COMMANDS


def launch(command: str, settings: Mapping[str, Any], finalize: bool = True) -> None:
    """`settings` may hold an `overlay` config, over which the other settings win."""
    overrides = dict(settings)
    if command != "compare" and (overlay := overrides.pop("overlay", None)):
        overrides = read_overlay(overlay) | overrides
    entry = COMMANDS[command]
    monai_logger = logging.getLogger("monai.bundle.workflows")
    monai_logger.setLevel(logging.WARNING)
    workflow = ConfigWorkflow(config_file=str(entry.config), run_id=entry.run_id, workflow_type=None)
    for key, value in overrides.items():
        try:
            merge_kv(workflow.parser, key, value)
        except (KeyError, IndexError, ValueError) as error:
            raise CalfuseError(f"The overlay sets {key}, which is no part of {entry.file}.") from error
    workflow.initialize()
    workflow.run()
    if finalize:
        workflow.finalize()


def read_overlay(path: Path) -> dict[str, Any]:
    """A user's config, or else the shipped one of that name."""
    file = path if path.exists() or not (CONFIGS / path.name).is_file() else CONFIGS / path.name
    try:
        return dict(ConfigParser.load_config_file(file))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise CalfuseError(f"Cannot read the overlay {path}: {first_line(error)}") from error
