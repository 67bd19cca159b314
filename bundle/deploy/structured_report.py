"""A DICOM Structured Report (TID 1500) with one group for each slice, referencing its source image."""

from collections.abc import Sequence
from typing import Any

import highdicom
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from calfuse import __version__

# Anonymisers often drop these, and highdicom copies them from the source.
_MAY_BE_EMPTY = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"


def structured_report(sources: Sequence[Dataset], answers: Sequence[dict[str, Any]], classes: Sequence[str]) -> Dataset:
    by_uid = {source.SOPInstanceUID: source for source in sources}
    for source in sources:
        for keyword in _MAY_BE_EMPTY.split():
            source.setdefault(keyword, None)
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=["calfuse"]), name="calfuse")
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=codes.LN.MRIUnspecifiedBodyRegion,
        imaging_measurements=[_group(by_uid[answer["sop_instance_uid"]], answer, classes) for answer in answers],
    )
    report = sr.ComprehensiveSR(
        evidence=sources,
        content=content,
        series_instance_uid=highdicom.UID(),
        series_number=9001,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="calfuse",
        software_versions=__version__,
        series_description="calfuse slice classification. Research only, not for diagnosis",
    )
    report.SpecificCharacterSet = "ISO_IR 192"
    return report


def _code(value: str, meaning: str) -> sr.CodedConcept:
    """No standard scheme covers a user's own classes, so the codes are private."""
    return sr.CodedConcept(value, "99CALFUSE", meaning.replace("\\", "/")[:64])


def _group(source: Dataset, answer: dict[str, Any], classes: Sequence[str]) -> sr.MeasurementsAndQualitativeEvaluations:
    frames = [answer["frame"]] if "frame" in answer else None
    predicted = _code(f"CLASS{classes.index(answer['prediction'])}", answer["prediction"])
    flags = {
        name: codes.SCT.Yes if answer[name] else codes.SCT.No for name in ("defer", "unfamiliar") if name in answer
    }
    return sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(highdicom.UID(), f"slice {answer['slice']}"),
        source_images=[sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID, frames)],
        measurements=[
            sr.Measurement(_code(f"P{index}", f"Probability of {name}"), answer[f"p_{name}"], codes.UCUM.NoUnits)
            for index, name in enumerate(classes)
        ],
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_code("PREDICTION", "Predicted class"), predicted),
            *(sr.QualitativeEvaluation(_code(name.upper(), name), flag) for name, flag in flags.items()),
        ],
    )
