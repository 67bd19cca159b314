"""Output folders: never overwritten, and continued only with the same settings and data."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
from filelock import Timeout

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.scans.catalog.folders import MARKER, STUDY_FOLDERS
from calfuse.scans.files import locked
from calfuse.scans.tables import write_table

BEST, LAST, SPLIT, CONFIG, FINGERPRINTS = "model.pt", "last.pt", "split.csv", "config.yaml", "fingerprints.npz"
PREDICTIONS, SCANS, EARLIER = "predictions.csv", "scans.csv", "earlier_fingerprints.npz"
LESIONS, CHANGES, PASSED_OVER, UNREADABLE = "lesions.csv", "changes.csv", "passed_over.csv", "unreadable.csv"
LOG, PATIENTS = "train.log", "public_patients.txt"
CANDIDATES, SHRUNK, TRACKS, LABEL_VOLUMES = "candidates.csv", "shrunk.csv", "tracks.csv", "label_volumes.csv"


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
