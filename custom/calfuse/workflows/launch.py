"""Running a command's config in this process, as `python -m monai.bundle run` would."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigWorkflow
from monai.bundle.utils import merge_kv
from monai.utils.misc import CheckKeyDuplicatesYamlLoader

from calfuse.errors import CalfuseError, first_line
from calfuse.locations import CONFIGS
from calfuse.results.folder import CONFIG
from calfuse.results.migration import migrated
from calfuse.settings.base import Setting, escaped
from calfuse.settings.commands import COMMANDS


def launch(command: str, settings: Mapping[str, Any], finalize: bool = True) -> None:
    """`settings` may hold an `overlay` config, over which the other settings win."""
    entry = COMMANDS[command]
    overrides = {key: escaped(value) if key in entry.accepted() else value for key, value in settings.items()}
    if command != "compare" and (overlay := overrides.pop("overlay", None)):
        overrides = read_overlay(overlay, entry.accepted()) | overrides
    monai_logger = logging.getLogger("monai.bundle.workflows")
    monai_logger.setLevel(logging.WARNING)
    workflow = ConfigWorkflow(config_file=str(entry.config), run_id=entry.run_id, workflow_type=None)
    for key, value in overrides.items():
        try:
            merge_kv(workflow.parser, key, value)
        except (KeyError, IndexError, ValueError) as error:
            raise CalfuseError(f"The overlay sets {key}, which is no part of {entry.file}.") from error
    workflow.parser["initialize#0#workflow"] = workflow
    workflow.initialize()
    workflow.run()
    if finalize:
        workflow.finalize()


def read_overlay(path: Path, accepted: Mapping[str, Setting]) -> dict[str, Any]:
    """A user's config, a run's stored one, or for a bare name that no file has, the shipped one."""
    bare = path.absolute().parent == Path.cwd()
    file = CONFIGS / path.name if bare and not path.exists() and (CONFIGS / path.name).is_file() else path
    try:
        # MONAI's own reader would use the locale's encoding.
        data = file.read_bytes()
        content = dict(
            json.loads(data) if file.suffix.lower() == ".json" else yaml.load(data, CheckKeyDuplicatesYamlLoader)
        )
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise CalfuseError(f"Cannot read the overlay {path}: {first_line(error)}") from error
    content = migrated(content) if file.name == CONFIG else content
    return {key: _as_text(value, key, accepted.get(key)) for key, value in content.items()}


def _as_text(value: Any, key: str = "", setting: Setting | None = None) -> Any:
    """MONAI would rewrite a `#` in any string, and take a leading `%` for a macro."""
    if isinstance(value, str) and (value.startswith(("$", "@")) or re.fullmatch(r"%[^\s%]*\w", value)):
        return escaped(value) if key == "note" else value
    if setting and "_target_" not in repr(value):
        return escaped(setting.convert(key, value))
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if isinstance(value, str) and ("#" in value or value.startswith("%")):
        return "$" + repr(value).replace("#", r"\x23").replace("@", r"\x40")
    return value
