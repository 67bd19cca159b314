"""Why a scan is deferred or unfamiliar."""

from collections.abc import Sequence

import pandas as pd

from calfuse.inference.finding import Candidate
from calfuse.inference.infer import Inference
from calfuse.inference.predictor import FAR
from calfuse.inference.regions import Region
from calfuse.inference.rule import Rule
from calfuse.inference.sella import PITUITARY, at_sella, unvoted_at_sella
from calfuse.reading.scan import Scan
from calfuse.reading.stacking import GAP


def doubts_of_scan(scan: Scan, inference: Inference) -> list[str]:
    """What defers a scan whatever its confidence."""
    if scan.grid.depth == 1:
        return []
    extent = inference.extent
    doubts = [extent.impossible] if extent.impossible else []
    if extent.is_partial:
        doubts.append(f"it covers only about {extent.coverage:.0%} of the brain")
    if scan.unreadable:
        doubts.append(f"{len(scan.unreadable)} of its files could not be read")
    if not scan.grid.sized:
        doubts.append("states no voxel spacing, so nothing in it can be measured")
    if scan.metadata.warning.startswith(GAP):
        doubts.append(scan.metadata.warning)
    return doubts


def doubts_of_type(prediction: str, leading: Region, scan: Scan, inference: Inference, rule: Rule) -> list[str]:
    doubts = ["its type is uncertain"] if rule.doubts_type(leading.types) else []
    drawn = scan.grid.depth > 1 and leading.strength[0].size > 1
    if prediction == PITUITARY and drawn and at_sella(leading, scan, inference) is None:
        doubts.append("whether the lesion lies at the sella could not be checked")
    if unvoted_at_sella(prediction, inference):
        doubts.append("on thick slices, a normal pituitary gland can look like a tumor")
    return doubts


def doubts_of_others(candidates: Sequence[Candidate]) -> list[str]:
    """`candidates` lie beside an outlined tumor, the likeliest first."""
    likely = [one.key_slice for one in candidates if one.presence >= 0.5]
    return [f"slice {likely[0]} shows what may be another tumor, which is not measured"] if likely else []


def strangeness(flags: pd.DataFrame, rule: Rule) -> str:
    """Why the scan is unfamiliar, if it is. A kind of image is named only if most slices agree on it."""
    if "unfamiliar" not in flags:
        return ""
    kinds = flags["reason"][~flags["reason"].isin(["", FAR])]
    if len(kinds) and kinds.value_counts().iloc[0] > len(flags) / 2:
        return kinds.mode()[0]
    if rule.unfamiliar_above is not None:
        return FAR if flags["distance"].median() > rule.unfamiliar_above else ""
    return FAR if flags["unfamiliar"].mean() > 0.5 else ""
