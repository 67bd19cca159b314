"""Verdicts, sizes and places as text."""

from calfuse.scans.masks.pairing import UNTYPED_TUMOR
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.verdicts.finding import POSSIBLE, TUMOR_SEEN, UNSTATED, Candidate, Verdict, describe_type


def describe_verdict(verdict: Verdict) -> str:
    """A scan's presence, and then its type."""
    if verdict.presence == UNSTATED:
        return f"{verdict.prediction} ({verdict.confidence:.1%})"
    probability = f"{verdict.tumor_probability:.1%}"
    typed = [] if verdict.prediction == UNTYPED_TUMOR else [describe_type(verdict.prediction, verdict.type_confidence)]
    if verdict.opinion and verdict.presence == TUMOR_SEEN:
        agreement = [f"Dice with the model's outline {verdict.opinion.agreement:.2f}"] if typed else []
        return ", ".join(["tumor in the mask", *typed, *agreement])
    if verdict.presence == TUMOR_SEEN:
        return ", ".join([f"tumor ({probability})", *typed])
    seen = (
        f"possible tumor ({probability})"
        if verdict.presence == POSSIBLE
        else f"no tumor seen (probability of one {probability})"
    )
    return f"the mask is empty; {seen}" if verdict.opinion else seen


def describe_size(sized: Verdict | Lesion, is_external: bool) -> str:
    """A scan's or a lesion's millilitres, and what they are of."""
    if sized.volume_ml is None:
        return ""
    size = format_ml(sized.volume_ml)
    whole = f", {'whole lesion' if is_external else 'with edema'} {format_ml(sized.whole_ml)}" if sized.whole_ml else ""
    if sized.measured == "whole":
        return f"whole lesion {size}" + ("" if is_external else ", with no core")
    if sized.measured in ("core", "enhancing"):
        return f"{sized.measured} {size}{whole}"
    return size + {"": "", "mixed": ", partly with no core"}.get(sized.measured, f" of {sized.measured}") + whole


def format_ml(volume_ml: float) -> str:
    return f"{volume_ml:.{2 if volume_ml < 10 else 1}f} ml"


def describe_place(spot: Lesion | Candidate) -> str:
    return f"{spot.side} {spot.region}".strip()
