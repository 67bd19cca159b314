"""Whether a stored run can continue: it needs the same settings, in today's names, and the same data."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from calfuse.errors import CalfuseError, first_line
from calfuse.results.migration import migrated
from calfuse.scans.files import write_text
from calfuse.scans.tables import read_table


def write_config(config: Mapping[str, Any], path: Path) -> None:
    write_text(path, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def check_same_settings(path: Path, now: Mapping[str, Any], defaults: Mapping[str, Any], free: Collection[str]) -> None:
    """Refuse choices that differ from those stored at `path`. A setting newer than the file had its default."""
    try:
        stored = {**defaults, **migrated(yaml.safe_load(path.read_bytes()))}
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise CalfuseError(f"Cannot read {path}: {first_line(error)}") from error
    now = {**defaults, **now}
    # On another device, auto may come to another precision anyway.
    free = [*free, "precision"] if "auto" in (stored["precision"], now["precision"]) else free
    changed = [name for name in stored | now if name not in free and stored.get(name) != now.get(name)]
    if changed:
        listed = "; ".join(f"{name} was {stored.get(name)} and is now {now.get(name)}" for name in changed)
        raise CalfuseError(f"Cannot continue in {path.parent}: {listed}. Restore that, or use a new output_dir.")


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
