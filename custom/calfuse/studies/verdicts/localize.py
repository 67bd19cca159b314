"""Where each lesion lies: its side, its position in MNI space, its region, and whether it is at the sella."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine

from calfuse.inference.description import Description
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.atlas import Atlas
from calfuse.studies.measuring.coarse_head import voxel_positions
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.measuring.registration import Alignment
from calfuse.studies.verdicts.finding import Candidate, Finding
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.regions import Region

Spot = TypeVar("Spot", Lesion, Candidate)

PITUITARY = "pituitary"
# The normal gland is under 1 ml, and thick slices make it look up to this large.
_GLAND_ML = 3


def localize(finding: Finding, atlas: Atlas) -> Finding:
    alignment, grid = finding.inference.alignment or Alignment(), finding.grid
    if finding.mask is None or not (finding.lesions or finding.candidates):
        return finding

    def placed(spot: Spot, places: np.ndarray) -> Spot:
        if len(places) and alignment.midline:
            spot = replace(spot, side=alignment.midline.side(places))
        if len(places) and alignment.to_mni is not None:
            in_mni = apply_affine(alignment.to_mni, places)
            spot = replace(spot, region=atlas.region(in_mni), mni=tuple(in_mni.mean(0).tolist()))
        return spot

    return replace(
        finding.with_note(alignment.problem),
        lesions=[placed(one, voxel_positions(finding.mask == one.number, grid)) for one in finding.lesions],
        candidates=[placed(one, apply_affine(grid.affine, [one.voxel])) for one in finding.candidates],
    )


def exclude_pituitary_outside_sella(
    region: Region, scan: Scan, inference: Inference, description: Description
) -> Region:
    """Away from the sella, a pituitary tumor's share goes evenly to the other types, since it favours none of them."""
    others = np.array(description.types) != PITUITARY
    if others.all() or not others.any() or at_sella(region, scan, inference) is not False:
        return region
    return replace(region, types=others * (region.types + region.types[~others].sum() / others.sum()))


def may_be_normal_gland(prediction: str, inference: Inference) -> bool:
    """The normal gland enhances, and on thick slices of one plane the network takes it for a tumor."""
    aligned = inference.alignment is not None and inference.alignment.to_mni is not None
    return prediction == PITUITARY and aligned and not inference.evidence.voted


def is_small_spot_at_sella(region: Region, scan: Scan, inference: Inference) -> bool:
    """Whether a region of a thick scan has the place and the size of the normal pituitary gland."""
    volume_ml = len(region.cells) * inference.evidence.cell_ml
    return not inference.evidence.voted and volume_ml < _GLAND_ML and bool(at_sella(region, scan, inference))


def at_sella(region: Region, scan: Scan, inference: Inference) -> bool | None:
    places = apply_affine(scan.grid.affine @ inference.from_cells, region.cells)
    return inference.alignment.at_sella(places) if inference.alignment else None
