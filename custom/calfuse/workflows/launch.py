"""Running a command's config in this process, as `python -m monai.bundle run` would."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.utils.misc import CheckKeyDuplicatesYamlLoader

from calfuse import legacy
from calfuse.locations import CONFIGS
from calfuse.runs.folder import CONFIG
from calfuse.settings.commands import COMMANDS
from calfuse.settings.configs import Config, escaped, merged, quoted, read_config, unquoted
from calfuse.settings.records import Setting


def launch(command: str, settings: Mapping[str, Any], finalize: bool = True) -> None:
    """`settings` may hold an `overlay` config, over which the other settings win."""
    entry = COMMANDS[command]
    overrides = {key: escaped(value) if key in entry.accepted() else value for key, value in settings.items()}
    overlay = overrides.pop("overlay", None) if command != "compare" else None
    logging.getLogger("monai.bundle.workflows").setLevel(logging.WARNING)
    workflow = ConfigWorkflow(config_file=str(entry.config), run_id=entry.run_id, workflow_type=None)
    config = merged(whole_config(command, overlay), overrides)
    workflow.parser.set(config | {"_meta_": workflow.parser["_meta_"]})
    workflow.parser["initialize#0#workflow"] = workflow
    workflow.initialize()
    workflow.run()
    if finalize:
        workflow.finalize()


def whole_config(command: str, *overlays: Path | None) -> Config:
    """The command's own file, which is read just as the overlays that are laid over it."""
    config: Config = {}
    for path in filter(None, [COMMANDS[command].config, *overlays]):
        config = merged(config, read_overlay(path, COMMANDS[command].accepted()))
    return config


def read_overlay(path: Path, accepted: Mapping[str, Setting]) -> Config:
    """A user's config, a run's stored one, or for a bare name that no file has, the shipped one."""
    bare = path.absolute().parent == Path.cwd()
    file = CONFIGS / path.name if bare and not path.exists() and (CONFIGS / path.name).is_file() else path
    content = read_config(file, CheckKeyDuplicatesYamlLoader)
    if file.name == CONFIG and "split_seed" in content and legacy.is_partial(content):
        content = legacy.training_overlay(content)
    return {key: _as_text(value, key, accepted.get(key)) for key, value in content.items()}


def _as_text(value: Any, key: str = "", setting: Setting | None = None) -> Any:
    """MONAI would rewrite a `#` in any string, and take a leading `%` for a macro."""
    if setting and setting.range.literal:
        return escaped(setting.convert(key, unquoted(value) or value))
    if isinstance(value, str) and (value.startswith(("$", "@")) or re.fullmatch(r"%[^\s%]*\w", value)):
        return value
    if setting and "_target_" not in repr(value):
        return escaped(setting.convert(key, value))
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return quoted(value) if isinstance(value, str) and ("#" in value or value.startswith("%")) else value
