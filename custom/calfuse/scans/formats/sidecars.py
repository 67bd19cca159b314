"""What a volume's name, and the JSON file that BIDS and dcm2niix put beside it, say about it."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calfuse.scans.scan import Metadata
from calfuse.scans.sequences import TIMES, sequence_from_header, shows_elsewhere

logger = logging.getLogger(__name__)

BIDS_NAME = re.compile(r"sub-[^\W_]+(_[a-z]+-[^_]+)*_[^\W_]+")
_MAX_BYTES = 10_000_000


@dataclass(frozen=True)
class NameFacts:
    """What a path states or suggests. `study` is alike for the files of one study."""

    patient: str = ""
    visit: str = ""
    study: str = ""
    date: str = ""
    label: str = ""


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def read_json(path: Path) -> dict[str, Any]:
    """A side file's fields. It only adds to what is known, so one that cannot be read adds nothing."""
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        logger.warning("Warning: %s holds no JSON object, so it is ignored.", path)
        return {}


def file_metadata(path: Path) -> Metadata:
    name = stem(path)
    fields = read_json(path.with_name(f"{name}.json"))
    for time in TIMES:  # BIDS gives them in seconds.
        fields[time] = 1000 * fields[time] if isinstance(fields.get(time), int | float) else None
    described = str(fields.get("SeriesDescription") or fields.get("ProtocolName") or "")
    # BIDS states the sequence in the name. Any other name is a guess, which the side file outranks.
    names = (name, described) if BIDS_NAME.fullmatch(name) else (described, name)
    sequence, contrast = sequence_from_header(fields, *names)
    if not sequence and BIDS_NAME.fullmatch(name) and path.parent.name in ("dwi", "fmap", "func", "perf"):
        sequence = "another sequence"
    when = str(fields.get("AcquisitionDateTime") or fields.get("AcquisitionDate") or fields.get("StudyDate"))
    date = re.match(r"((?:19|20)\d\d)-?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])", when)
    return Metadata(
        patient=str(fields.get("PatientID") or "").strip(),
        study=str(fields.get("StudyInstanceUID") or ""),
        date="-".join(date.groups()) if date else "",
        series=name,
        sequence=sequence,
        contrast=contrast,
        sequence_by_name=sequence != sequence_from_header(fields, described)[0],
        elsewhere=shows_elsewhere(str(fields.get("BodyPartExamined") or fields.get("BodyPart") or ""), name),
    )
