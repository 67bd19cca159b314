"""An entry of a parsed config as the plain data that a checkpoint stores."""

from collections import UserString
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from calfuse.errors import CalfuseError
from calfuse.settings.configs import as_typed

_NOT_ARGUMENTS = ("_desc_", "_requires_", "_disabled_")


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
