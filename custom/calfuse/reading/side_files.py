"""What a volume's name, and the JSON file that BIDS and dcm2niix put beside it, say about it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from calfuse.reading.kinds import kind_from_header, shows_elsewhere
from calfuse.reading.scan import About

logger = logging.getLogger(__name__)

_MOST_BYTES = 10_000_000


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def read_json(path: Path) -> dict[str, Any]:
    """A side file's fields. It only adds to what is known, so one that cannot be read adds nothing."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        logger.warning("Warning: %s holds no JSON object, so it is ignored.", path)
        return {}


def about_file(path: Path) -> About:
    name = stem(path)
    fields = read_json(path.with_name(f"{name}.json"))
    for time in ("EchoTime", "RepetitionTime", "InversionTime"):  # BIDS gives them in seconds.
        fields[time] = 1000 * fields[time] if isinstance(fields.get(time), int | float) else None
    described = str(fields.get("SeriesDescription") or fields.get("ProtocolName") or "")
    kind, contrast = kind_from_header(fields, name, described)
    date = re.search(
        r"(?<!\d)((?:19|20)\d\d)-?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])(?:\d{6})?(?!\d)", _when(fields, name)
    )
    return About(
        study=str(fields.get("StudyInstanceUID") or ""),
        date="-".join(date.groups()) if date else "",
        series=name,
        kind=kind,
        contrast=contrast,
        elsewhere=shows_elsewhere(str(fields.get("BodyPartExamined") or fields.get("BodyPart") or ""), name),
    )


def _when(fields: dict[str, Any], name: str) -> str:
    return str(fields.get("AcquisitionDateTime") or fields.get("AcquisitionDate") or fields.get("StudyDate") or name)
