"""A setting, and the record of what a user chose for one command."""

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
    # Where its config has it: above the wiring, below it, or only in an `overlay` that needs it.
    place: str = "top"

    @property
    def explanation(self) -> str:
        return f"{self.help} It is {self.range.expected}." if self.range.shown else self.help

    def convert(self, name: str, value: Any) -> Any:
        try:
            return self.range.parse(value)
        except (LookupError, TypeError, ValueError):
            raise CalfuseError(f"{name} must be {self.range.expected}, not {str(value)[:200]!r}.") from None


def setting(default: Any, range: Range, help: str, place: str = "top") -> Any:
    return field(metadata={"setting": Setting(default, range, help, place)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each command's subclass has its settings as fields.

    `config` is the whole config as plain data, which alone repeats the command. `written` gives one of its entries with
    the references filled in. `passed_on` is what `compare` hands to `train`.
    """

    config: Mapping[str, Any]
    written: Callable[[str], Any]
    passed_on: Mapping[str, Any]
    output_dir: Path = setting(None, PATH.optional, "Where the results go. Unset: a new folder under runs/.")

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        own = {part.name: part.metadata["setting"] for part in fields(cls) if part.metadata}
        return dict(sorted(own.items(), key=lambda item: item[0] != "dataset_dir"))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared()}
