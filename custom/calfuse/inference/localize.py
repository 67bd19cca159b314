"""The last step of `judge`: each lesion's side, its position in MNI space, and its region."""

from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine

from calfuse.inference.finding import Finding
from calfuse.measuring.atlas import Atlas
from calfuse.measuring.coarse import Coarse, places_of
from calfuse.measuring.midline import find_midline
from calfuse.measuring.registration import NotAligned, to_template


def localize(finding: Finding, voxels: np.ndarray, atlas: Atlas) -> Finding:
    """A scan with no lesion costs nothing. One that states no orientation has no left or right to give."""
    grid = finding.grid
    if not finding.lesions or finding.mask is None or not (grid.placed and grid.sized) or grid.depth < 3:
        return finding
    if np.array_equal(grid.affine, np.eye(4)):
        return replace(finding, reasons=(*finding.reasons, "its affine is the identity, so left and right are unknown"))
    head = Coarse.of(voxels, grid)
    midline, to_mni, reasons = find_midline(head), None, finding.reasons
    try:
        to_mni = to_template(head, midline)
    except NotAligned as error:
        reasons = (*reasons, f"no region is given, as the scan could not be aligned with the template: {error}")
    lesions = []
    for lesion in finding.lesions:
        if len(places := places_of(finding.mask == lesion.number, grid)):
            lesion = replace(lesion, side=midline.side(places))
        if len(places) and to_mni is not None:
            in_mni = apply_affine(to_mni, places)
            lesion = replace(lesion, region=atlas.region(in_mni), mni=tuple(in_mni.mean(0).tolist()))
        lesions.append(lesion)
    return replace(finding, lesions=lesions, reasons=reasons)
