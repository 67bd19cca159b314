"""The paper's two public sets: where to get them, and which patient each of their files shows."""

import csv
import functools
import logging
from pathlib import Path

from calfuse import processes
from calfuse.errors import CalfuseError, first_line
from calfuse.locations import BUNDLE

logger = logging.getLogger(__name__)

BRISC = "briscdataset/brisc2025/versions/6"
BT_MRI = "masoudnickparvar/brain-tumor-mri-dataset/versions/1"
PATIENT_PREFIX = "figshare-"


def download(handle: str, setting: str = "dataset_dir") -> Path:
    """Fetch a pinned Kaggle set into kagglehub's cache, unless it is there already."""
    import kagglehub

    logger.info("No %s given, so using the public set %s.", setting, handle)
    try:
        return Path(processes.first_on_each_machine(lambda: kagglehub.dataset_download(handle)))
    except Exception as error:  # Network, sign-in and disk errors all have the same remedy.
        raise CalfuseError(
            f"Cannot download {handle} from Kaggle ({first_line(error)[:80]}). Pass --{setting} FOLDER to use "
            "images that you have, or run `make demo` to try calfuse on generated phantoms."
        ) from error


def public_patient(digest: str) -> str:
    """The patient that a public file shows, from its SHA-256, or nothing. The prefix keeps it apart from a user's."""
    return _patients().get(digest[:16], "")


@functools.cache
def _patients() -> dict[str, str]:
    table = BUNDLE / "patients.csv"
    if not table.is_file():  # A packaged bundle holds no patient numbers.
        return {}
    with table.open(newline="") as file:
        return {row["sha256_prefix"]: PATIENT_PREFIX + row["patient"] for row in csv.DictReader(file)}
