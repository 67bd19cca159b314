"""A config as plain data: reading it, setting its parts by id, and keeping a user's text from MONAI's parser."""

import ast
import copy
import json
import re
from collections import UserDict, UserString
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from calfuse.errors import CalfuseError, first_line

Config = dict[str, Any]

_GROUPS = ("train", "validate", "handlers")
_LOCAL = re.compile(r"\S/|/\S|\\\\|\.(csv|json|pt|nii|png|jpg|dcm)\b|patient")


def read_config(path: Path, loader: Any = yaml.SafeLoader) -> Config:
    try:
        data = path.read_bytes()  # MONAI's own reader would use the locale's encoding.
        return dict(json.loads(data) if path.suffix.lower() == ".json" else yaml.load(data, loader))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise CalfuseError(f"Cannot read the overlay or config {path}: {first_line(error)}") from error


def merged(config: Mapping[str, Any], overlay: Mapping[str, Any]) -> Config:
    """As MONAI merges config files, which prediction must do without importing it. Neither argument is changed."""
    whole = _each_leaf(dict(config), lambda leaf: leaf)
    for at, value in _each_leaf(dict(overlay), lambda leaf: leaf).items():
        *outer, name = re.split("#|::", at.removeprefix("+"))
        try:
            part: Any = whole
            for key in outer:
                part = part[int(key) if isinstance(part, list) else key]
            last: Any = int(name) if isinstance(part, list) else name
            if at.startswith("+") and (isinstance(part, list) or last in part):
                value = part[last] | value if isinstance(value, dict) else part[last] + value
            part[last] = value
        except (LookupError, TypeError, ValueError) as error:
            raise CalfuseError(f"The overlay sets {at}, which is no part of the config.") from error
    return whole


def differences(config: Any, other: Any, at: str = "") -> dict[str, tuple[Any, Any]]:
    """By id, the two values of each smallest part in which two configs differ."""
    if isinstance(config, list) and isinstance(other, list) and len(config) == len(other):
        config, other = dict(enumerate(config)), dict(enumerate(other))
    if not (isinstance(config, dict) and isinstance(other, dict)):
        return {} if config == other else {at: (config, other)}
    parts = (differences(config.get(key), other.get(key), f"{at}#{key}" if at else key) for key in config | other)
    return {place: pair for part in parts for place, pair in part.items()}


def shareable(wiring: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """An overlay of these entries with no list of data and nothing that names a file, and the ids left out."""
    entries: Config = {}
    for at, value in copy.deepcopy(dict(wiring)).items():
        is_group = at in _GROUPS and isinstance(value, dict)
        entries |= {f"{at}#{name}": part for name, part in value.items()} if is_group else {at: value}
    withheld = []
    for at, value in list(entries.items()):
        if isinstance(value, dict) and value.get("data") is not None:
            value["data"] = None
            withheld.append(f"{at}#data")
        if at.endswith("#data") or _LOCAL.search(json.dumps([at, value])):
            del entries[at]
            withheld.append(at)
    return entries, withheld


def plain_data(value: Any) -> Any:
    if isinstance(value, dict | UserDict):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    return value if value is None or type(value) in (bool, int, float) else str(value)


def stored_wiring(config: Any) -> Any:
    """As plain data, with its references spelled as in the config files."""

    def spelled(leaf: Any) -> Any:
        return leaf.replace("::", "#") if isinstance(leaf, str) and leaf.startswith(("$", "@")) else leaf

    return _each_leaf(plain_data(config), spelled)


def stored_setting(value: Any) -> Any:
    """As plain data that reads back as this value. `as_typed` mends a plain `#`."""
    value = plain_data(value)
    return quoted(value) if isinstance(value, str) and re.search("^[$@%]|::", value) else value


def as_typed(value: Any) -> Any:
    """MONAI rewrites `#` as `::` in every string of a config, whether or not it is a reference."""
    return _each_leaf(value, lambda leaf: leaf.replace("::", "#") if isinstance(leaf, str) else leaf)


def escaped(value: Any) -> Any:
    """For a parser: text that it would rewrite or evaluate, wrapped so that it does not."""
    return UserString(value) if isinstance(value, str) and re.search("^[$@%]|#|::", value) else value


def quoted(text: str) -> str:
    """For a file: an expression whose value is this text."""
    return "$" + re.sub("[#@:]", lambda found: f"\\x{ord(found[0]):x}", repr(text))


def unquoted(value: Any) -> str | None:
    """The text that `quoted` was given, if it made this value."""
    if isinstance(value, str) and re.fullmatch(r"""\$(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""", value):
        return ast.literal_eval(value[1:])
    return None


def _each_leaf(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _each_leaf(item, change) for key, item in value.items()}
    return [_each_leaf(item, change) for item in value] if isinstance(value, list) else change(value)
