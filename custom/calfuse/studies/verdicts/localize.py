"""Where each lesion lies: its side, its position in MNI space, its region, and whether it is at the sella."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine

from calfuse.inference.description import Description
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


def with_place(region: Region, inference: Inference, description: Description) -> Region:
    """With what follows from whether it lies at the sella."""
    if inference.alignment is None or not region.has_map:
        return region
    at_sella = inference.alignment.at_sella(apply_affine(inference.grid.affine @ inference.from_cells, region.cells))
    others = np.array(description.types) != PITUITARY
    if at_sella is False and others.any():
        # A pituitary tumor's share goes evenly to the other types, since it favours none of them.
        types = others * (region.types + region.types[~others].sum() / others.sum())
        return replace(region, at_sella=False, types=types)
    # The normal gland enhances. Beside a stronger region, it is far likelier than a second tumor.
    is_second = region is not inference.regions[0] and not others[region.types.argmax()]
    may_be_gland = bool(at_sella and region.thick and (region.volume_ml < _GLAND_ML or is_second))
    return replace(region, at_sella=at_sella, may_be_gland=may_be_gland)
