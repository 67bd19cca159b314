"""The one home of a verdict's parts: its probabilities, its flags, and a study's choice among its series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from calfuse.calibration.temperature import soften_types
from calfuse.inference.description import Description
from calfuse.inference.predictor import FAR_FROM_TRAINING
from calfuse.scans.formats.dicom_series import GAP
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.verdicts.finding import POSSIBLE, TUMOR_SEEN, Candidate, Doubt, Finding
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.localize import PITUITARY
from calfuse.studies.verdicts.regions import Region
from calfuse.studies.verdicts.rule import Rule


@dataclass(frozen=True)
class RegionType:
    """What one region says of its scan: its likeliest type, the confidence in that, and every class's probability."""

    region: Region
    name: str
    confidence: float
    probabilities: dict[str, float]

    @classmethod
    def of(cls, region: Region, description: Description, rule: Rule) -> "RegionType":
        calibrated = soften_types(region.types, rule.type_temperature, rule.type_doubt)
        by_type = dict(zip(description.types, (region.presence * calibrated).tolist(), strict=True))
        probabilities = {name: by_type.get(name, 1 - region.presence) for name in description.classes}
        return cls(region, description.types[region.types.argmax()], float(calibrated.max()), probabilities)

    def lesion(self, number: int, measured: str) -> Lesion:
        presence = self.region.presence
        return Lesion(number, self.name, presence * self.confidence, presence, key_slice=0, measured=measured)

    def doubts(self, scan: Scan, rule: Rule) -> list[Doubt]:
        doubts = []
        if self.confidence < (rule.type_defer_below or 0) - 1e-6:
            doubts.append(Doubt("its type is uncertain", affects_size=False))
        if self.name == PITUITARY and scan.grid.depth > 1 and self.region.has_map:
            if self.region.at_sella is None:
                doubts.append(Doubt("whether the lesion lies at the sella could not be checked", affects_size=False))
            elif self.region.thick:
                doubts.append(Doubt("on thick slices, a normal pituitary gland can look like a tumor"))
        return doubts


def doubts_of_scan(scan: Scan, inference: Inference) -> list[Doubt]:
    """What is wrong with the scan itself, whatever it shows."""
    if scan.grid.depth == 1:
        return []
    extent, texts = inference.extent, []
    if extent.impossible:
        texts.append(extent.impossible)
    if extent.is_partial:
        texts.append(f"it covers only about {extent.coverage:.0%} of the brain")
    if scan.unreadable:
        texts.append(f"{len(scan.unreadable)} of its files could not be read")
    if not scan.grid.sized:
        texts.append("it states no voxel spacing, so nothing in it can be measured")
    if scan.metadata.warning.startswith(GAP):
        texts.append(scan.metadata.warning)
    return [Doubt(text) for text in texts]


def doubts_of_candidates(candidates: Sequence[Candidate]) -> list[Doubt]:
    """`candidates` lie beside an outlined tumor, the likeliest first."""
    likely = [one for one in candidates if one.presence >= 0.5]
    texts = [f"slice {one.key_slice} shows what may be another tumor, which is not measured" for one in likely[:1]]
    return [Doubt(text, affects_size=False) for text in texts]


def unfamiliar_reason(flags: pd.DataFrame, rule: Rule) -> str:
    """Why the scan is unfamiliar, if it is. A sequence is named only if most slices agree on it."""
    if "unfamiliar" not in flags:
        return ""
    sequences = flags["reason"][~flags["reason"].isin(["", FAR_FROM_TRAINING])]
    if len(sequences) and sequences.value_counts().iloc[0] > len(flags) / 2:
        return sequences.mode()[0]
    if rule.unfamiliar_above is None:
        is_far = flags["unfamiliar"].mean() > 0.5
    else:
        is_far = flags["distance"].median() > rule.unfamiliar_above
    return FAR_FROM_TRAINING if is_far else ""


def study_finding(findings: Sequence[Finding], has_contrast: bool, lost_series: bool) -> tuple[int, Finding]:
    """Which of a study's findings stands for it, and that finding with the study's own doubts.

    `findings` are in the order of their series, the likeliest contrast T1 first. `has_contrast` says that the first
    is known to have it. A tumor outranks a possible one, and that outranks none, so a study is negative only if all
    of its series are.
    """
    ranked = sorted(findings, key=lambda finding: finding.unfamiliar)
    tumors = [one for one in ranked if one.presence == TUMOR_SEEN]
    possible = [one for one in ranked if one.presence == POSSIBLE]
    # A series that covers a part of the brain raises no doubt beside a likelier one of the whole.
    deferred = [one for one in ranked if one.defer and not one.inference.extent.is_partial]
    if tumors and not has_contrast:
        kept = max(tumors, key=lambda one: (not one.unfamiliar, round(one.tumor_probability, 2)))
    else:
        kept = (tumors or possible or deferred or ranked)[0]

    doubts = []
    if lost_series:
        doubts.append(Doubt("a series that could be the contrast T1 could not be read", affects_size=False))
    if tumors and has_contrast and findings[0] not in tumors:
        doubts.append(Doubt("another series with contrast shows no tumor"))
    # A series that is recognised as another sequence is not the contrast T1. Any other unfamiliar one may be.
    contrast = findings[:1] if has_contrast else []
    rivals = [one for one in findings if one.unfamiliar_reason == FAR_FROM_TRAINING or one in contrast]
    reasons = [one.unfamiliar_reason for one in rivals if one.unfamiliar]
    unfamiliar = kept.unfamiliar_reason or (
        f"another series may be the contrast T1, and {reasons[0]}" if reasons else ""
    )
    return findings.index(kept), replace(kept.with_doubts(*doubts), unfamiliar_reason=unfamiliar)
