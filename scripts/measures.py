"""How well the measures of each BraTS tumor agree with its reference mask's."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from outside import MASK_LABELS

from calfuse.inference.judge import judge
from calfuse.inference.localize import localize
from calfuse.inference.predictor import Predictor
from calfuse.measuring.atlas import Atlas
from calfuse.measuring.pieces import pieces
from calfuse.measuring.sizes import diameters
from calfuse.reading.masks import mask_for
from calfuse.reading.reader import read_scan
from calfuse.runtime.choosing import Running

ATLAS = Atlas()


def compare(path: Path, mask: Path, predictor: Predictor) -> dict[str, float]:
    """The largest lesion against the reference's largest. Both are placed by the same alignment."""
    finding = judge(scan := read_scan(path), predictor)
    if not finding.lesions:
        return {}
    ours = finding.lesions[0]

    numbers = pieces(mask_for(scan, [mask], tuple(MASK_LABELS)).outline, scan.grid)
    truth = numbers == np.bincount(numbers[numbers > 0]).argmax()
    theirs = localize(replace(finding, mask=truth.astype(np.uint8)), ATLAS).lesions[0]
    longest, perpendicular = diameters(truth, scan.grid)
    assert ours.longest_diameter_mm and ours.perpendicular_diameter_mm
    return {
        "longest diameter, mm apart": abs(ours.longest_diameter_mm - longest),
        "perpendicular, mm apart": abs(ours.perpendicular_diameter_mm - perpendicular),
        "centre, mm apart": float(np.linalg.norm(np.subtract(ours.mni, theirs.mni))) if ours.mni else np.nan,
        "same side": ours.side == theirs.side,
        "same region": bool(ours.region) and ours.region == theirs.region,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brats", type=Path, required=True, help="The folder with volumes.csv.")
    brats, predictor = parser.parse_args().brats, Predictor(Running().network())
    volumes = pd.read_csv(brats / "volumes.csv").query("split == 'validation'")
    rows = [compare(brats / one.path, brats / one.mask, predictor) for one in volumes.itertuples()]
    print(pd.DataFrame(rows).astype(float).agg(["count", "mean", "median", "max"]).T.round(2))


if __name__ == "__main__":
    main()
