"""A setting, and the record of what a user chose for one command."""

import re
from collections import UserDict, UserString
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError
from calfuse.settings.ranges import PATH, Range


@dataclass(frozen=True)
class Setting:
    default: Any
    range: Range
    help: str

    @property
    def explanation(self) -> str:
        return f"{self.help} It is {self.range.expected}." if self.range.shown else self.help

    def convert(self, name: str, value: Any) -> Any:
        try:
            return self.range.parse(value)
        except (LookupError, TypeError, ValueError):
            raise CalfuseError(f"{name} must be {self.range.expected}, not {str(value)[:200]!r}.") from None


def setting(default: Any, range: Range, help: str) -> Any:
    return field(metadata={"setting": Setting(default, range, help)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each command's subclass has its settings as fields.

    `wiring` has every entry below the settings that differs from the shipped config, by its id. `requested` has
    `device` and `precision` as they were given, and `passed_on` what `compare` hands to `train`. `written` gives any
    entry of the config as plain data.
    """

    wiring: Mapping[str, Any]
    requested: Mapping[str, Any]
    passed_on: Mapping[str, Any]
    written: Callable[[str], Any]
    output_dir: Path = setting(None, PATH.optional, "Where the results go. Unset: a new folder under runs/.")

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        own = {part.name: part.metadata["setting"] for part in fields(cls) if part.metadata}
        return dict(sorted(own.items(), key=lambda item: item[0] != "dataset_dir"))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared()}

    def as_config(self) -> dict[str, Any]:
        """Plain values that, laid over the shipped config, make the same choices."""
        return plain_data({**self.settings, **self.requested, **self.wiring})


def escaped(value: Any) -> Any:
    """Text that MONAI's parser would rewrite or evaluate, wrapped so that it does not."""
    return UserString(value) if isinstance(value, str) and re.search("^[$@%]|#", value) else value


def plain_data(value: Any) -> Any:
    if isinstance(value, dict | UserDict):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    return value if value is None or type(value) in (bool, int, float) else str(value)


def differences(config: Any, shipped: Any, at: str) -> dict[str, Any]:
    """The smallest parts of `config` that, set by their ids, turn `shipped` into it."""
    if isinstance(config, list) and isinstance(shipped, list) and len(config) == len(shipped):
        config, shipped = dict(enumerate(config)), dict(enumerate(shipped))
    elif not (isinstance(config, dict) and isinstance(shipped, dict) and config.keys() >= shipped.keys()):
        return {} if config == shipped else {at: config}
    parts = (differences(item, shipped.get(key), f"{at}#{key}") for key, item in config.items())
    return {place: item for part in parts for place, item in part.items()}
