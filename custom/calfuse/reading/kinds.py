"""What kind of image a file holds, as far as its header, its name or its plainest features tell. "" is unknown."""

import re
from typing import Any

import numpy as np

T1, CONTRAST_T1 = "T1", "contrast T1"
# These are no image of a head in any sequence, so they never get a verdict.
NOT_SCANS = ("localizer", "mask", "screenshot")

_T1_WORDS = r"t1[a-z]*|mp2?rage|[if]?r?spgr|bravo"
# The first that matches decides: a T1 FLAIR is a T1, and a T2 FLAIR a FLAIR.
_WORDS = {
    "localizer": r"locali[sz]er\w*|scout|survey|aahead\w*|loc",
    "mask": r"mask|d?seg|segmentation",
    "screenshot": r"screen ?(shot|save|capture)",
    "diffusion": r"[de]?dwi|dti|[de]?adc|diff|diffusion|trace\w?",
    T1: _T1_WORDS,
    "FLAIR": r"flair|t2f|tirm|dark ?fluid",
    "T2": r"t2(w|star)?",
    "another sequence": r"swi|swan|tof|mra|bold|fmri|asl|perfusion|pdw",
    "CT": r"ct",
}
_CONTRAST = r"t1w? ?(c|ce|gd)|post\w*|gd|gad\w*|ce|km|wks|contrast"


def kind_from_name(name: str) -> str:
    words = re.sub(r"[\W_]+", " ", name.casefold().replace("+c", " ce "))

    def has(pattern: str) -> bool:
        return bool(re.search(rf"\b({pattern})\b", words))

    kind = next((kind for kind, pattern in _WORDS.items() if has(pattern)), "")
    return CONTRAST_T1 if kind == T1 and has(_CONTRAST) and not has(r"pre\w*|non?|without") else kind


def kind_from_header(header: Any) -> str:
    """Of a DICOM file: its modality and image type, then its description, then its timing."""
    modality, image_type = str(header.get("Modality") or ""), str(header.get("ImageType") or "").upper()
    if modality not in ("MR", "OT", ""):
        return {"SEG": "mask", "CT": "CT"}.get(modality, "another modality")
    for word, kind in (("LOCALIZER", "localizer"), ("SCREEN SAVE", "screenshot"), ("DIFFUSION", "diffusion")):
        if word in image_type:
            return kind
    kind = kind_from_name(str(header.get("SeriesDescription") or header.get("ProtocolName") or "")) or _by_timing(
        header
    )
    agent = str(header.get("ContrastBolusAgent") or "").strip().casefold()
    return CONTRAST_T1 if kind == T1 and agent not in ("", "no", "none", "n") else kind


def kind_from_pixels(values: np.ndarray) -> str:
    """Of a sample (K, H, W) of a scan's stored values."""
    values = values[:, ::4, ::4]
    if 1 < len(np.unique(values)) <= 8:
        return "mask"
    air_in_hounsfield_units = np.abs(values + 1000.0) < 40
    return "CT" if air_in_hounsfield_units.mean() > 0.1 and (np.abs(values - 30.0) < 40).mean() > 0.05 else ""


def colourful(rgb: np.ndarray) -> bool:
    """A scan is grey, perhaps with an arrow drawn on it. A viewer's window or a colour map is not."""
    step = max(1, max(rgb.shape[:2]) // 128)
    return bool((np.ptp(rgb[::step, ::step, :3], axis=2) > 40).mean() > 0.02)


def family(kind: str) -> str:
    return T1 if kind == CONTRAST_T1 else kind


def _by_timing(header: Any) -> str:
    try:
        echo, repetition, inversion = (
            float(header.get(name) or 0) for name in ("EchoTime", "RepetitionTime", "InversionTime")
        )
    except (TypeError, ValueError):  # De-identified with text.
        return ""
    if echo > 60:
        return "FLAIR" if inversion > 1500 else "T2"
    return T1 if 0 < echo < 30 and (0 < repetition < 1000 or 0 < inversion < 1500) else ""
