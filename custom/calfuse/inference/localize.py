"""The last step of `judge`: each lesion's and candidate's side, its position in MNI space, and its region."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine

from calfuse.inference.finding import Candidate, Finding, Lesion
from calfuse.measuring.alignment import Alignment
from calfuse.measuring.atlas import Atlas
from calfuse.measuring.coarse import places_of

Spot = TypeVar("Spot", Lesion, Candidate)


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
        finding,
        lesions=[placed(one, places_of(finding.mask == one.number, grid)) for one in finding.lesions],
        candidates=[placed(one, apply_affine(grid.affine, [one.voxel])) for one in finding.candidates],
        reasons=tuple(filter(None, [*finding.reasons, alignment.problem])),
    )
