"""Which sequence a file holds, as far as its header, its name or its plainest features tell. "" is unknown."""

import functools
import re
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import yaml

T1, CONTRAST_T1, NO_IMAGE = "T1", "contrast T1", "file with no image"
MOSAIC, REPEATED = "Siemens mosaic", "series with repeated positions"
# These are not one volume of a head, so they never get a verdict.
NOT_SCANS = ("localizer", "mask", "screenshot", NO_IMAGE, MOSAIC, REPEATED)
# These get one only from a model that was trained on them, or if the user asks.
NOT_MRI = ("CT", "another modality")
TIMES = ("EchoTime", "RepetitionTime", "InversionTime")
WORDS = yaml.safe_load(Path(__file__).with_name("names.yaml").read_bytes())

_IMAGE_TYPES = {
    "MOSAIC": MOSAIC,
    "LOCALIZER": "localizer",
    "SCREEN SAVE": "screenshot",
    "DIFFUSION": "diffusion",
    r"SUB(TRACTION)?|\w*MIP\w*|P|PHASE|IMAGINARY|FAT": "another sequence",
}
_ACQUISITION_CONTRASTS = {"T1": T1, "T2": "T2", "FLUID_ATTENUATED": "FLAIR", "DIFFUSION": "diffusion"}


class Contrast(IntEnum):
    """How surely a T1 was taken with a contrast agent."""

    DENIED = 0
    UNKNOWN = 1
    AGENT = 2  # The header names an agent, which some scanners do for every series of the study.
    AFTER = 3  # The name says "post", which may also mean after surgery.
    STATED = 4


def words_of(name: str) -> str:
    """Without its extension, and without BIDS's subject and session, which say nothing of the sequence."""
    name = re.sub(r"(?<![^_])(sub|ses)-[A-Za-z\d]+(?=_)|(\.(nii|gz|nrrd|mgz|mha|dcm))+$", "", name)
    name = re.sub(r"(?i)\+ ?c(?![a-z])|(?<![a-z])c ?\+", " gd ", re.sub(r"(?i)w/o", " without ", name))
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{3})(?=[a-z]{3})", " ", name)
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def has_word(words: str, patterns: list[str]) -> bool:
    return bool(re.search(rf"\b({'|'.join(patterns)})\b", words))


def _first(table: str, name: str) -> str:
    words = words_of(name)
    return next((key for row in WORDS[table] for key, patterns in row.items() if has_word(words, patterns)), "")


def contrast_from_name(name: str) -> Contrast:
    return Contrast[_first("contrast", name) or "UNKNOWN"]


@functools.lru_cache(4096)
def sequence_from_name(name: str) -> str:
    return with_contrast(_first("sequences", name), contrast_from_name(name))


def with_contrast(sequence: str, contrast: Contrast) -> str:
    if base_sequence(sequence) != T1:
        return sequence
    return CONTRAST_T1 if contrast > Contrast.UNKNOWN else T1


def sequence_from_header(header: Mapping[str, Any], *names: str) -> tuple[str, Contrast]:
    """From DICOM's keywords, with times in milliseconds: what the header states, then the names, then the timing."""
    modality, image_type = str(header.get("Modality") or ""), str(header.get("ImageType") or "").upper()
    if modality not in ("MR", "OT", ""):
        return {"SEG": "mask", "CT": "CT"}.get(modality, "another modality"), Contrast.UNKNOWN
    stated = [sequence for word, sequence in _IMAGE_TYPES.items() if has_word(image_type, [word])]
    stated.append(_ACQUISITION_CONTRASTS.get(str(header.get("AcquisitionContrast")), ""))
    sequence = next(filter(None, [*stated, *map(sequence_from_name, names), _by_timing(header)]), "")
    contrast = _contrast(header, names)
    return with_contrast(sequence, contrast), contrast


def with_name(sequence: str, contrast: Contrast, name: str) -> tuple[str, Contrast]:
    """What a header of an MRI leaves open, from the name of its file or folder."""
    named = sequence_from_name(name)
    if named in ("", *NOT_MRI) or base_sequence(sequence) not in ("", base_sequence(named)):
        return sequence, contrast
    contrast = contrast_from_name(name) if contrast == Contrast.UNKNOWN else contrast
    return with_contrast(named, contrast), contrast


def _contrast(header: Mapping[str, Any], names: tuple[str, ...]) -> Contrast:
    if (given := header.get("ContrastBolusAgentAdministered")) in ("YES", "NO"):
        return Contrast.STATED if given == "YES" else Contrast.DENIED
    if named := [contrast for contrast in map(contrast_from_name, names) if contrast != Contrast.UNKNOWN]:
        return named[0]
    agent = str(header.get("ContrastBolusAgent") or header.get("ContrastBolusIngredient") or "").strip().casefold()
    return Contrast.UNKNOWN if agent in ("", "no", "none", "n", "n/a") else Contrast.AGENT


def shows_elsewhere(body_part: str, name: str) -> bool:
    """Whether the header or the name says that this is no scan of the head."""
    words = f"{words_of(body_part)} {words_of(name)}"
    return has_word(words, WORDS["elsewhere"]) and not has_word(words_of(name), ["brain", "head"])


def sequence_from_pixels(values: np.ndarray) -> str:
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


def base_sequence(sequence: str) -> str:
    return T1 if sequence == CONTRAST_T1 else sequence


def _by_timing(header: Mapping[str, Any]) -> str:
    try:
        echo, repetition, inversion = (float(header.get(name) or 0) for name in TIMES)
    except (TypeError, ValueError):  # De-identified with text.
        return ""
    # A gradient echo with a prepared magnetisation, such as MPRAGE, is a T1 even where its times were removed.
    if "GR" in str(header.get("ScanningSequence")) and "MP" in str(header.get("SequenceVariant")) and echo < 30:
        return T1
    if echo > 60:
        return "FLAIR" if inversion > 1500 else "T2"
    return T1 if 0 < echo < 30 and (0 < repetition < 1000 or 0 < inversion < 1500) else ""
