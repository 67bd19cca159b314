"""The record of what a user chose for one command."""

from collections import UserDict, UserString
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Chosen:
    """The converted settings, and every entry of the wiring that differs from the shipped config, by its id.

    `requested` has `device` and `precision` as they were given, where `settings` has what they came to in this process.
    `written` gives any entry of the config as plain data. Each command's subclass has its settings as typed fields.
    """

    settings: Mapping[str, Any]
    wiring: Mapping[str, Any]
    requested: Mapping[str, Any]
    written: Callable[[str], Any]
    output_dir: Path

    @classmethod
    def of(
        cls,
        settings: Mapping[str, Any],
        wiring: Mapping[str, Any],
        requested: Mapping[str, Any],
        written: Callable[[str], Any],
    ) -> Self:
        """Text is wrapped in `settings`, to keep it from MONAI's parser, and plain in the record's own fields."""
        own = {part.name: settings[part.name] for part in fields(cls) if part.name in settings}
        texts: dict[str, Any] = {name: str(value) for name, value in own.items() if isinstance(value, UserString)}
        return cls(settings, wiring, requested, written, **own | texts)

    def as_config(self) -> dict[str, Any]:
        """Plain values that, laid over the shipped config, make the same choices."""
        return plain({**self.settings, **self.requested, **self.wiring})


def plain(value: Any) -> Any:
    if isinstance(value, dict | UserDict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or type(value) in (bool, int, float) else str(value)


def differences(config: Any, shipped: Any, at: str) -> dict[str, Any]:
    """The smallest parts of `config` that, set by their ids, turn `shipped` into it."""
    if isinstance(config, list) and isinstance(shipped, list) and len(config) == len(shipped):
        config, shipped = dict(enumerate(config)), dict(enumerate(shipped))
    elif not (isinstance(config, dict) and isinstance(shipped, dict) and config.keys() >= shipped.keys()):
        return {} if config == shipped else {at: config}
    parts = (differences(item, shipped.get(key), f"{at}#{key}") for key, item in config.items())
    return {place: item for part in parts for place, item in part.items()}
