"""Output folders: never overwritten, and continued only with the same settings and data."""

import hashlib
import logging
import os
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from filelock import Timeout

from calfuse import legacy, processes
from calfuse.errors import CalfuseError
from calfuse.scans.catalog.folders import MARKER, STUDY_FOLDERS
from calfuse.scans.files import locked, write_text
from calfuse.scans.tables import read_table, write_table
from calfuse.settings.commands import COMMANDS
from calfuse.settings.configs import Config, differences, merged, read_config

logger = logging.getLogger(__name__)

BEST, LAST, SPLIT, CONFIG, FINGERPRINTS = "model.pt", "last.pt", "split.csv", "config.yaml", "fingerprints.npz"
PREDICTIONS, SCANS, EARLIER = "predictions.csv", "scans.csv", "earlier_fingerprints.npz"
LESIONS, CHANGES, PASSED_OVER, UNREADABLE = "lesions.csv", "changes.csv", "passed_over.csv", "unreadable.csv"
LOG, PATIENTS = "train.log", "public_patients.txt"
CANDIDATES, SHRUNK, TRACKS, LABEL_VOLUMES = "candidates.csv", "shrunk.csv", "tracks.csv", "label_volumes.csv"

IMAGE_KEYS = ["digest", "slice", "label", "patient"]
SHIPPED_MODEL_CHANGED = (
    "the shipped model has changed since this run began. Pass the earlier release's model.pt as --checkpoint, "
    "or use a new output_dir."
)


def check_unused(folder: Path, outputs: Collection[str], remedy: str = "Choose another output_dir.") -> None:
    """Refuse, before any work, a folder that cannot be written or already holds one of `outputs`."""
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise CalfuseError(f"Cannot write into {folder}: {nearest} is not a writable folder.")
    if present := [name for name in outputs if os.path.exists(folder / name)]:
        raise CalfuseError(f"{folder} already holds {present[0]}, and calfuse overwrites no result. {remedy}")


def check_study_folders(folder: Path) -> None:
    """A user's own masks/ or dicom/ would be mixed with calfuse's, and from then on be taken for its output."""
    if not os.path.exists(folder / MARKER):
        check_unused(folder, STUDY_FOLDERS)


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Keep other commands out of the folder until the block ends or this process dies."""
    if not processes.is_main():
        yield
        return
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock", wait=False))
        except Timeout as error:
            raise CalfuseError(f"Another process is still working in {folder}. Wait for it, or stop it.") from error
        except OSError as error:
            raise CalfuseError(f"Cannot write into {folder}: {error.strerror}.") from error
        (folder / MARKER).open("a").close()
        yield


@contextmanager
def claim(folder: Path, outputs: Collection[str]) -> Iterator[None]:
    """Lock the folder for writing `outputs`, which another command may have written since this one began."""
    with lock(folder):
        if processes.is_main():
            check_unused(folder, outputs)
        yield


@contextmanager
def logged(folder: Path) -> Iterator[None]:
    """Add what calfuse prints to the folder's log."""
    if not processes.is_main():
        yield
        return
    handler = logging.FileHandler(folder / LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("calfuse").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("calfuse").removeHandler(handler)
        with suppress(OSError):  # On a full disk, the error that matters is the checkpoint's.
            handler.close()


def split_digest(table: pd.DataFrame) -> str:
    """One hash of which image lies in which split."""
    return hashlib.sha256("".join(table["digest"] + table["split"]).encode()).hexdigest()[:16]


def write_unreadable(unreadable: pd.DataFrame, folder: Path) -> None:
    if len(unreadable):
        write_table(unreadable[["path", "label", "problem"]], folder / UNREADABLE)


def write_config(config: Mapping[str, Any], path: Path) -> None:
    write_text(path, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def stored_config(path: Path, command: str) -> Config:
    """The whole config of a run of `train` or `predict`."""
    stored = read_config(path)
    if not legacy.is_partial(stored):
        return stored
    entry = COMMANDS[command]
    overlay = legacy.training_overlay(stored) if command == "train" else stored
    whole = merged(read_config(entry.config) | entry.defaults(), overlay)
    return entry.as_stored(whole, {name: whole[name] for name in entry.accepted()})


def kept_from(path: Path, settings: Mapping[str, Any]) -> Config:
    """What a training run goes on with, whatever today's defaults or this machine would choose."""
    stored = stored_config(path, "train")
    kept = {name: stored[name] for name in ("attention", "series") if settings.get(name) == "auto"}
    if legacy.is_partial(read_config(path)):
        logger.info("This run is from an earlier release, and goes on with the augmentation that it started with.")
        kept["train#augmentations"] = stored["train"]["augmentations"]
    return kept


def check_same_settings(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any], *free: str) -> None:
    """Refuse a config that differs from the one `stored` at `path`, in anything but the `free` settings."""
    # On another device, auto may come to another precision anyway.
    free += ("bundle_root", *(["precision"] if "auto" in (stored["precision"], now["precision"]) else []))
    before, after = ({at: value for at, value in one.items() if at not in free} for one in (stored, now))
    if changed := differences(before, after):
        short = partial(textwrap.shorten, width=200, placeholder=" ...")
        listed = "; ".join(f"{at} was {short(str(a))} and is now {short(str(b))}" for at, (a, b) in changed.items())
        raise CalfuseError(f"Cannot continue in {path.parent}: {listed}. Restore that, or use a new output_dir.")


def read_images(path: Path) -> pd.DataFrame:
    return read_table(path, ["path", *IMAGE_KEYS])


def check_same_data(folder: Path, stored: pd.DataFrame, now: pd.DataFrame) -> None:
    """Refuse image tables that differ in content, labels, patients or order. The files may have moved."""
    texts = (table[IMAGE_KEYS].astype("string").fillna("") for table in (stored, now))
    before, after = (list(table.itertuples(index=False, name=None)) for table in texts)
    if before == after:
        return
    added, removed = Counter(after) - Counter(before), Counter(before) - Counter(after)
    if added:
        cause = f"{now['path'].iloc[after.index(next(iter(added)))]} is new or changed ({added.total()} in all)"
    elif removed:
        cause = f"{stored['path'].iloc[before.index(next(iter(removed)))]} is gone ({removed.total()} in all)"
    else:
        cause = "its images come in another order"
    remedy = "Restore it, or use a new output_dir."
    raise CalfuseError(f"Cannot continue in {folder}: the data differs, as {cause}. {remedy}")
