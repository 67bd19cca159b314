"""What a region's place says of whether it is a pituitary tumor."""

from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine

from calfuse.inference.description import Description
from calfuse.inference.infer import Inference
from calfuse.inference.regions import Region
from calfuse.reading.scan import Scan

PITUITARY = "pituitary"


def where_it_can_be(region: Region, scan: Scan, inference: Inference, description: Description) -> Region:
    """Away from the sella, a pituitary tumor's share goes evenly to the other types, since it favours none of them."""
    others = np.array(description.types) != PITUITARY
    if others.all() or not others.any() or at_sella(region, scan, inference) is not False:
        return region
    return replace(region, types=others * (region.types + region.types[~others].sum() / others.sum()))


def unvoted_at_sella(prediction: str, inference: Inference) -> bool:
    """The normal gland enhances, and on thick slices of one plane the network takes it for a tumor."""
    aligned = inference.alignment is not None and inference.alignment.to_mni is not None
    return prediction == PITUITARY and aligned and not inference.evidence.voted


def at_sella(region: Region, scan: Scan, inference: Inference) -> bool | None:
    places = apply_affine(scan.grid.affine @ inference.from_cells, region.cells)
    return inference.alignment.at_sella(places) if inference.alignment else None
