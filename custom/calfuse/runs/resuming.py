"""Whether a stored run can continue: it needs the same config and the same data."""

import logging
import textwrap
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from calfuse import legacy
from calfuse.errors import CalfuseError
from calfuse.scans.files import write_text
from calfuse.scans.tables import read_table
from calfuse.settings.commands import COMMANDS
from calfuse.settings.configs import Config, differences, merged, read_config

logger = logging.getLogger(__name__)

SHIPPED_MODEL_CHANGED = (
    "the shipped model has changed since this run began. Pass the earlier release's model.pt as --checkpoint, "
    "or use a new output_dir."
)


def write_config(config: Mapping[str, Any], path: Path) -> None:
    write_text(path, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def stored_config(path: Path, command: str) -> Config:
    """The whole config of a run of `train` or `predict`."""
    stored = read_config(path)
    if not legacy.is_partial(stored):
        return stored
    entry = COMMANDS[command]
    whole = merged(
        read_config(entry.config) | entry.defaults(), legacy.training_overlay(stored) if command == "train" else stored
    )
    return entry.as_stored(whole, {name: whole[name] for name in entry.accepted()})


def kept_from(path: Path, settings: Mapping[str, Any]) -> Config:
    """What a training run goes on with, whatever today's defaults or this machine would choose."""
    stored = stored_config(path, "train")
    kept = {name: stored[name] for name in ("attention", "series") if settings.get(name) == "auto"}
    if legacy.is_partial(read_config(path)):
        logger.info("This run is from an earlier release, and goes on with the augmentation that it started with.")
        kept["train#augmentations"] = stored["train"]["augmentations"]
    return kept


def check_same_settings(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> None:
    """Refuse a config that differs from the one that is `stored` at `path`, in anything but the `free` settings."""
    # On another device, auto may come to another precision anyway.
    free = [*free, "bundle_root", *(["precision"] if "auto" in (stored["precision"], now["precision"]) else [])]
    before, after = ({at: value for at, value in one.items() if at not in free} for one in (stored, now))
    changed = differences(before, after)
    if changed:
        listed = "; ".join(f"{at} was {_short(was)} and is now {_short(new)}" for at, (was, new) in changed.items())
        raise CalfuseError(f"Cannot continue in {path.parent}: {listed}. Restore that, or use a new output_dir.")


def _short(value: Any) -> str:
    return textwrap.shorten(str(value), 200, placeholder=" ...")


def check_same_data(folder: Path, stored: pd.DataFrame, now: pd.DataFrame) -> None:
    """Refuse image tables that differ in content, labels, patients or order. The files may have moved."""
    before, after = (image_keys(table) for table in (stored, now))
    if before == after:
        return
    added, removed = Counter(after) - Counter(before), Counter(before) - Counter(after)
    if added:
        cause = f"{now['path'].iloc[after.index(next(iter(added)))]} is new or changed ({added.total()} in all)"
    elif removed:
        cause = f"{stored['path'].iloc[before.index(next(iter(removed)))]} is gone ({removed.total()} in all)"
    else:
        cause = "its images come in another order"
    raise CalfuseError(
        f"Cannot continue in {folder}: the data differs, as {cause}. Restore it, or use a new output_dir."
    )


def read_images(path: Path) -> pd.DataFrame:
    return read_table(path, ["path", "digest", "slice", "label", "patient"])


def image_keys(table: pd.DataFrame) -> list[tuple[str, ...]]:
    columns = table[["digest", "slice", "label", "patient"]].astype("string").fillna("")
    return list(columns.itertuples(index=False, name=None))
