"""DICOM Segmentations and Structured Reports (TID 1500) that reference their source images."""

import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from highdicom import seg, sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from calfuse import __version__
from calfuse.files import atomic_file

# highdicom copies these from the source. Anonymisers drop them, or fill them with what the standard forbids.
_DATE, _TIME = (
    r"(1[89]|2\d)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
)
_REQUIRED = {"PatientBirthDate": _DATE, "StudyDate": _DATE, "StudyTime": _TIME, "PatientSex": "[MFO]"}
_REQUIRED |= dict.fromkeys(["PatientID", "PatientName", "ReferringPhysicianName"], ".{,64}")
_REQUIRED |= dict.fromkeys(["AccessionNumber", "StudyID"], ".{,16}")
_OPTIONAL = {
    "PatientAge": r"\d{3}[DWMY]",
    "PatientBirthTime": _TIME,
    "PatientWeight": r"[\d.]+",
    "PatientSize": r"[\d.]+",
}
_MAKER: dict[str, Any] = {"manufacturer": "calfuse", "software_versions": __version__, "instance_number": 1}
_MILLILITRE = sr.CodedConcept("ml", "UCUM", "milliliter")


@dataclass(frozen=True)
class Finding:
    """A row of the scans table, with the header and frame of each of its slices and of its key slice."""

    answer: dict[str, Any]
    frames: Sequence[tuple[Dataset, int]]
    key: tuple[Dataset, int]
    segmentation: Any = None

    @property
    def sources(self) -> list[Dataset]:
        return [_cleaned(header) for header in {id(header): header for header, _ in self.frames}.values()]

    def with_segmentation(self, mask: np.ndarray) -> "Finding":
        """`mask` has a plane for each slice, as its file stores it."""
        sources = self.sources
        if len(sources) == 1:
            planes, mask = mask, np.zeros((int(sources[0].get("NumberOfFrames") or 1), *mask.shape[1:]), mask.dtype)
            mask[[frame for _, frame in self.frames]] = planes
        algorithm = highdicom.AlgorithmIdentificationSequence("calfuse", codes.DCM.ArtificialIntelligence, __version__)
        description = seg.SegmentDescription(
            1,
            _meaning(f"{self.answer['prediction']}, coarse outline"),
            codes.SCT.MorphologicallyAbnormalStructure,
            codes.SCT.Neoplasm,
            seg.SegmentAlgorithmTypeValues.AUTOMATIC,
            algorithm,
        )
        with warnings.catch_warnings(action="ignore"):  # It warns of a patient's name that has one part.
            made = seg.Segmentation(
                sources,
                mask.astype(bool),
                seg.SegmentationTypeValues.BINARY,
                [description],
                manufacturer_model_name="calfuse",
                device_serial_number="none",
                **_new_series(9002, "calfuse coarse outline. Research only, not for diagnosis"),
            )
        return replace(self, segmentation=made)


def study_report(findings: Sequence[Finding], classes: Sequence[str]) -> Dataset:
    """One group for each judged series, which points at its key slice."""
    groups = []
    for finding in findings:
        (header, frame), answer = finding.key, finding.answer
        volume = [sr.Measurement(codes.SCT.Volume, answer["volume_ml"], _MILLILITRE)] if finding.segmentation else []
        place = {"frame": frame + 1} if int(header.get("NumberOfFrames") or 1) > 1 else {}
        groups.append(_group(header, answer | place, classes, _meaning(answer["series"]), volume))
    return _report([_cleaned(finding.key[0]) for finding in findings], groups, 9003, "calfuse verdict")


def slice_report(sources: Sequence[Dataset], answers: Sequence[dict[str, Any]], classes: Sequence[str]) -> Dataset:
    """One group for each slice."""
    by_uid = {source.SOPInstanceUID: _cleaned(source) for source in sources}
    groups = [_group(by_uid[one["sop_instance_uid"]], one, classes, f"slice {one['slice']}") for one in answers]
    return _report(list(by_uid.values()), groups, 9001, "calfuse slice classification")


def key_image(source: Dataset, rgb: np.ndarray, sides: tuple[str, str]) -> Dataset:
    """A picture of the key slice for viewers that show no SEG. `sides` are the directions of its rows and columns."""
    with warnings.catch_warnings(action="ignore"):
        return highdicom.sc.SCImage.from_ref_dataset(
            _cleaned(source),
            rgb,
            "RGB",
            8,
            "PATIENT",
            patient_orientation=sides,
            **_new_series(9004, "calfuse key image. Research only, not for diagnosis"),
        )


def save(dataset: Dataset, path: Path) -> None:
    dataset.SpecificCharacterSet = "ISO_IR 192"
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    with atomic_file(path) as file:
        file.write(buffer.getvalue())


def _cleaned(source: Dataset) -> Dataset:
    with warnings.catch_warnings(action="ignore"):
        for keyword, pattern in (_REQUIRED | _OPTIONAL).items():
            try:
                text = str(source.get(keyword) or "")  # As text, a name leaves its character set behind.
            except ValueError:
                text = ""
            if keyword in source:
                del source[keyword]
            if (valid := re.fullmatch(pattern, text)) or keyword in _REQUIRED:
                setattr(source, keyword, text if valid else "")
        for element in list(source.group_dataset(0x10)) + [
            source[key] for key in ["StudyDescription"] if key in source
        ]:
            element.value = element.value  # Decoded now, while the source's character set is at hand.
        source.SpecificCharacterSet = "ISO_IR 192"
    return source


def _new_series(number: int, description: str) -> dict[str, Any]:
    uids = {"series_instance_uid": highdicom.UID(), "sop_instance_uid": highdicom.UID()}
    return _MAKER | uids | {"series_number": number, "series_description": description}


def _report(sources: list[Dataset], groups: list[Any], number: int, title: str) -> Dataset:
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=["calfuse"]), name="calfuse")
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=codes.LN.MRIUnspecifiedBodyRegion,
        imaging_measurements=groups,
    )
    with warnings.catch_warnings(action="ignore"):
        return sr.ComprehensiveSR(sources, content, **_new_series(number, f"{title}. Research only, not for diagnosis"))


def _meaning(text: str) -> str:
    return text.replace("\\", "/")[:64]


def _code(value: str, meaning: str) -> sr.CodedConcept:
    """No standard scheme covers a user's own classes, so the codes are private."""
    return sr.CodedConcept(value, "99CALFUSE", _meaning(meaning))


def _group(
    source: Dataset, answer: dict[str, Any], classes: Sequence[str], name: str, more: Sequence[sr.Measurement] = ()
) -> Any:
    frames = [answer["frame"]] if "frame" in answer else None
    predicted = _code(f"CLASS{classes.index(answer['prediction'])}", answer["prediction"])
    flags = {
        name: codes.SCT.Yes if answer[name] else codes.SCT.No for name in ("defer", "unfamiliar") if name in answer
    }
    probabilities = [
        sr.Measurement(_code(f"P{index}", f"Probability of {name}"), answer[f"p_{name}"], codes.UCUM.NoUnits)
        for index, name in enumerate(classes)
    ]
    return sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(highdicom.UID(), name),
        source_images=[sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID, frames)],
        measurements=[*probabilities, *more],
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_code("PREDICTION", "Predicted class"), predicted),
            *(sr.QualitativeEvaluation(_code(name.upper(), name), flag) for name, flag in flags.items()),
        ],
    )
