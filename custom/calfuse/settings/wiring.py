"""The part of a config below its settings: what a user changed there, and what it says as plain data."""

from collections import UserString
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from calfuse.errors import CalfuseError
from calfuse.settings.base import differences
from calfuse.settings.commands import COMMANDS

_NOT_ARGUMENTS = ("_desc_", "_requires_", "_disabled_")


def shipped_config(command: str) -> dict[str, Any]:
    """As MONAI holds it once parsed, with `@a#b` rewritten to `@a::b`."""
    parser = ConfigParser(yaml.safe_load(COMMANDS[command].config.read_bytes()))
    parser.resolve_macro_and_relative_ids()
    return parser.get()


def place_named_handlers(config: dict[str, Any], shipped: dict[str, Any]) -> None:
    """Carry changes to `handlers#NAME` into the list `train#handlers`, which is what MONAI's tools read.

    A new name goes to the end of the list. Each shipped name then refers to its place there.
    """
    named, listed = config.get("handlers", {}), config["train"]["handlers"]
    for position, (name, usual) in enumerate(shipped["handlers"].items()):
        place = f"@train::handlers::{position}"
        if named.get(name, usual) not in (usual, place):
            listed[position] = named[name]
        named[name] = shipped["handlers"][name] = place if position < len(listed) else None
    for name in [name for name in named if name not in shipped["handlers"]]:
        if f"@handlers::{name}" not in listed:
            listed.append(f"@handlers::{name}")


def changes(config: Mapping[str, Any], shipped: Mapping[str, Any]) -> dict[str, Any]:
    parts = (differences(value, shipped.get(key), key) for key, value in config.items())
    return {at: value for part in parts for at, value in part.items() if at not in ("bundle_root", "chosen")}


def written(parser: ConfigParser, at: str) -> Any:
    """An entry with its references and expressions filled in, and its components left unbuilt. None if it is absent.

    `pretrained` becomes false, since the checkpoint will hold the weights.
    """
    value = parser.get(at)
    if isinstance(value, dict):
        if "_disabled_" in value and str(written(parser, f"{at}::_disabled_")).lower() == "true":
            return None
        names = [name for name in value if name not in _NOT_ARGUMENTS]
        return {name: False if name == "pretrained" else written(parser, f"{at}::{name}") for name in names}
    if isinstance(value, list):
        items = [(item, written(parser, f"{at}::{position}")) for position, item in enumerate(value)]
        return [filled for item, filled in items if filled is not None or item is None]
    if isinstance(value, str) and value.startswith("@"):
        return written(parser, value[1:])
    return _plain(parser.get_parsed_content(at) if isinstance(value, str) and value.startswith("$") else value, at)


def as_typed(value: Any) -> Any:
    """MONAI rewrites `#` as `::` in every string of a config, whether or not it is a reference."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return value.replace("::", "#") if isinstance(value, str) else value


def _plain(value: Any, at: str) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item, at) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item, at) for name, item in value.items()}
    if isinstance(value, str | UserString | Path):
        return as_typed(str(value))
    if value is None or isinstance(value, int | float):
        return value
    raise CalfuseError(
        f"{as_typed(at)} is a {type(value).__name__}, which a checkpoint cannot describe. "
        "Write it as a `_target_` with its arguments, and not as an expression."
    )
