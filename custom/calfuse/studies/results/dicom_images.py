"""A DICOM Segmentation with a segment for each lesion, and a key image for viewers that show none."""

from collections.abc import Mapping
from pathlib import Path

import highdicom
import numpy as np
from highdicom import seg
from pydicom import Dataset
from pydicom.sr.codedict import codes

from calfuse import __version__
from calfuse.scans.grid import FROM_LPS, SIDES
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.results.dicom_headers import is_multi_frame, meaning, new_series
from calfuse.studies.verdicts.finding import Finding, describe_type

_ORANGE = highdicom.color.CIELabColor(77.5, 17.8, 80.8)


def segmentation(scan: Scan, finding: Finding, headers: Mapping[Path, Dataset]) -> seg.Segmentation:
    assert finding.mask is not None
    if not (scan.grid.placed and finding.grid.sized):
        raise ValueError(f"its files state no {'sound spacing' if scan.grid.placed else 'positions'}")
    sources, places = list(headers.values()), {k: source for k, source in enumerate(scan.sources) if source}
    planes = finding.mask.T[list(places)]
    if is_multi_frame(sources[0]):
        stored = np.zeros((int(sources[0].NumberOfFrames), *planes.shape[1:]), planes.dtype)
        stored[[source.frame for source in places.values()]] = planes
        planes = stored
        _make_one_stack(sources[0], scan)
    _state_true_spacing(sources[0], scan)
    return seg.Segmentation(
        sources,
        planes,
        seg.SegmentationTypeValues.BINARY,
        [_segment(lesion, finding) for lesion in finding.lesions],
        manufacturer_model_name="calfuse",
        device_serial_number="none",
        **new_series(9002, "calfuse outline"),
    )


def _make_one_stack(source: Dataset, scan: Scan) -> None:
    """highdicom needs one orientation, and no two frames in one place.

    So frames that are no part of the scan are put past its end. They are empty, and are left out of the file.
    """
    frames, own = source.PerFrameFunctionalGroupsSequence, [one.frame for one in scan.sources if one]
    if orientation := frames[own[0]].get("PlaneOrientationSequence"):
        source.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence = orientation
    for beyond, other in enumerate(set(range(len(frames))) - set(own), scan.grid.depth):
        position = (FROM_LPS @ scan.grid.affine @ [0, 0, beyond, 1])[:3].round(6).tolist()
        frames[other].PlanePositionSequence = highdicom.PlanePositionSequence("PATIENT", position)


def _state_true_spacing(source: Dataset, scan: Scan) -> None:
    """highdicom copies the source's values, and readers space the slices by them. They often belie its positions."""
    thickness = round(scan.grid.thickness, 6)
    measures = highdicom.PixelMeasuresSequence(scan.grid.steps[1::-1].round(8).tolist(), thickness, thickness)
    if shared := source.get("SharedFunctionalGroupsSequence"):
        shared[0].PixelMeasuresSequence = measures
    else:
        source.update(measures[0])


def key_image(source: Dataset, rgb: np.ndarray, plane: str) -> Dataset:
    return highdicom.sc.SCImage.from_ref_dataset(
        source,
        rgb,
        "RGB",
        8,
        "PATIENT",
        patient_orientation=SIDES[plane][1:],
        **new_series(9004, "calfuse key image"),
    )


def _segment(lesion: Lesion, finding: Finding) -> seg.SegmentDescription:
    """A viewer shows little more than the name, so that holds the flags."""
    opinion, typed, flags = finding.opinion, describe_type(lesion.prediction), ", ".join(finding.flags)
    name = f"Lesion {lesion.number} ({flags}), {typed}" if flags else f"Lesion {lesion.number}, {typed}"
    algorithm = highdicom.AlgorithmIdentificationSequence("calfuse", codes.DCM.ArtificialIntelligence, __version__)
    segment = seg.SegmentDescription(
        lesion.number,
        meaning(name),
        codes.SCT.MorphologicallyAbnormalStructure,
        codes.SCT.Neoplasm,
        # No algorithm of calfuse's drew a given mask, and nothing says that any other did.
        seg.SegmentAlgorithmTypeValues.MANUAL if opinion else seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        None if opinion else algorithm,
        tracking_uid=highdicom.UID(),
        tracking_id=f"Lesion {lesion.number}",
    )
    segment.RecommendedDisplayCIELabValue = list(_ORANGE.value)
    source = [f"outlined by {opinion.outlined_by}"] if opinion else []
    segment.SegmentDescription = "; ".join([typed, *source, *finding.reasons])[:1024]
    return segment
