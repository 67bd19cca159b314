"""DICOM Structured Reports: measures and slices' answers as TID 1500, and a study's verdict on its own."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from highdicom import seg, sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.results.dicom_images import is_multi_frame, meaning, new_series
from calfuse.studies.verdicts.finding import TUMOR_SEEN, Finding, describe_type

_MILLILITRE, _MILLIMETRE = sr.CodedConcept("ml", "UCUM", "milliliter"), codes.UCUM.Millimeter
_SITES = {
    "frontal": codes.SCT.FrontalLobe,
    "parietal": codes.SCT.ParietalLobe,
    "temporal": codes.SCT.TemporalLobe,
    "occipital": codes.SCT.OccipitalLobe,
    "insula": codes.SCT.Insula,
    "corpus callosum": codes.SCT.CorpusCallosum,
    "cerebellum": codes.SCT.Cerebellum,
    "brainstem": codes.SCT.BrainStem,
    "ventricles": codes.SCT.BrainVentricle,
    "sella": codes.SCT.SellaTurcica,
    "": codes.SCT.Head,
}
_CONTAINS = "CONTAINS"
_SIDES = {"left": codes.SCT.Left, "right": codes.SCT.Right}


@dataclass(frozen=True)
class Judged:
    """A scan with its finding, the headers of its files, and its Segmentation if it has one."""

    scan: Scan
    finding: Finding
    headers: Mapping[Path, Dataset]
    segmentation: seg.Segmentation | None


@dataclass(frozen=True)
class _Place:
    """A column and a row in one frame of an image. OHIF's reader needs one under every number."""

    header: Dataset
    frame: int
    point: Sequence[float] = ()

    @property
    def _image(self) -> tuple[str, str, list[int] | None]:
        frames = [self.frame + 1] if is_multi_frame(self.header) else None
        return self.header.SOPClassUID, self.header.SOPInstanceUID, frames

    def source(self) -> sr.SourceImageForMeasurementGroup:
        return sr.SourceImageForMeasurementGroup(*self._image)

    def anchored(self, group: Any) -> Any:
        """`group` with this place under each number. highdicom takes none when it builds a volumetric group."""
        point = np.array([self.point or (self.header.Columns / 2, self.header.Rows / 2)], float)
        for item in group[0].ContentSequence:
            if item.ValueType == "NUM":
                where = sr.CoordinatesForMeasurement("POINT", point, sr.SourceImageForRegion(*self._image))
                item.ContentSequence = sr.ContentSequence([where])
        return group


def lesion_report(judged: Judged, classes: Sequence[str]) -> Dataset:
    """3D Slicer pairs a report with one Segmentation, and each of its groups with a segment, in their order."""
    groups = [_lesion_group(judged, lesion, classes) for lesion in judged.finding.lesions]
    return _report([*judged.headers.values()], [judged.segmentation], groups, 9003, "calfuse measures")


def verdict_report(scans: Sequence[Judged], classes: Sequence[str]) -> Dataset:
    """A verdict is of a whole series and has no place. So this is no TID 1500, whose readers would look for one."""
    root = _container(
        _code("VERDICTS", "Verdict of each judged series"), [_verdict(one, classes) for one in scans], None
    )
    images = [header for one in scans for header in one.headers.values()]
    return sr.ComprehensiveSR(images, root, **new_series(9005, "calfuse verdict"))


def _verdict(judged: Judged, classes: Sequence[str]) -> sr.ContainerContentItem:
    finding = judged.finding
    series = next(iter(judged.headers.values())).SeriesInstanceUID
    items: list[Any] = [
        sr.UIDRefContentItem(codes.DCM.SeriesInstanceUID, series, _CONTAINS),
        *(_presence(finding) if finding.presence else []),
        _prediction(finding.prediction, classes)[0],
        *(_share(f"P{k}", name, finding.probabilities[name])[0] for k, name in enumerate(classes)),
        *(_flag(name, getattr(finding, name))[0] for name in ("defer", "unfamiliar")),
    ]
    items += _flag("disputed", finding.opinion.disputed) if finding.opinion else []
    items += _suggested(finding.prediction) if finding.presence == TUMOR_SEEN else []
    items += sr.Measurement(codes.SCT.Volume, round(finding.volume_ml, 2), _MILLILITRE) if finding.volume_ml else []
    items += [sr.TextContentItem(codes.DCM.Comment, reason, _CONTAINS) for reason in finding.reasons]
    return _container(_code("VERDICT", "Verdict"), items)


def _container(name: Any, items: list[Any], relationship: str | None = _CONTAINS, continuous: bool = False) -> Any:
    container = sr.ContainerContentItem(name, continuous, relationship_type=relationship)
    container.ContentSequence = sr.ContentSequence(items)
    return container


def _presence(finding: Finding) -> list[Any]:
    stated = sr.QualitativeEvaluation(_code("PRESENCE", "Presence"), _code(finding.presence.upper(), finding.presence))
    return [stated[0], _share("P_TUMOR", "a tumor of any type", finding.tumor_probability)[0]]


def slice_report(sources: Sequence[Dataset], answers: Sequence[dict[str, Any]], classes: Sequence[str]) -> Dataset:
    """One group for each slice. An answer's `frame` counts from 1."""
    by_uid = {source.SOPInstanceUID: source for source in sources}
    places = [_Place(by_uid[one["sop_instance_uid"]], one.get("frame", 1) - 1) for one in answers]
    groups = [_answer_group(at, one, classes, f"slice {one['slice']}") for at, one in zip(places, answers, strict=True)]
    return _report(list(by_uid.values()), [], groups, 9001, "calfuse slice classification")


def _place(judged: Judged, number: int, lesion: int = 0) -> _Place:
    position, source = next((k, one) for k, one in enumerate(judged.scan.sources) if one and one.number == number)
    assert source.path is not None
    mask = judged.finding.mask
    inside = np.argwhere(mask[..., position] == lesion) if lesion and mask is not None else np.empty((0, 2))
    return _Place(judged.headers[source.path], source.frame, (inside.mean(0) + 0.5).tolist() if len(inside) else ())


def _lesion_group(judged: Judged, lesion: Lesion, classes: Sequence[str]) -> Any:
    assert judged.segmentation is not None
    place = _place(judged, lesion.key_slice, lesion.number)
    segment = judged.segmentation.get_segment_description(lesion.number)
    sizes = [
        (codes.SCT.Volume, lesion.volume_ml, _MILLILITRE),
        (_code("WHOLE_VOLUME", "Volume of the whole lesion"), lesion.whole_ml, _MILLILITRE),
        (codes.SCT.LongAxis, lesion.longest_diameter_mm, _MILLIMETRE),
        (codes.SCT.ShortAxis, lesion.perpendicular_diameter_mm, _MILLIMETRE),
    ]
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(segment.tracking_uid, segment.tracking_id),
        referenced_segment=sr.ReferencedSegment(
            judged.segmentation.SOPClassUID,
            judged.segmentation.SOPInstanceUID,
            lesion.number,
            source_series=sr.SourceSeriesForSegmentation(place.header.SeriesInstanceUID),
        ),
        finding_type=codes.SCT.Neoplasm,
        finding_sites=[_site(lesion)],
        measurements=[
            *(sr.Measurement(name, round(value, 2), unit) for name, value, unit in sizes if value is not None),
            _share("CONFIDENCE", "the predicted class", lesion.confidence),
        ],
        qualitative_evaluations=[_prediction(lesion.prediction, classes), _suggested(lesion.prediction)],
    )
    return place.anchored(group)


def _site(lesion: Lesion) -> sr.FindingSite:
    region = _SITES.get(lesion.region) or _named_code("SITE", lesion.region)
    return sr.FindingSite(region, _SIDES.get(lesion.side), codes.SCT.Midline if lesion.side == "midline" else None)


def _answer_group(place: _Place, answer: Mapping[str, Any], classes: Sequence[str], name: str) -> Any:
    flags = [_flag(name, answer[name]) for name in ("defer", "unfamiliar") if name in answer]
    shares = [_share(f"P{k}", one, answer[f"p_{one}"]) for k, one in enumerate(classes)]
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(highdicom.UID(), name),
        source_images=[place.source()],
        measurements=shares,
        qualitative_evaluations=[_prediction(answer["prediction"], classes), *flags],
    )
    return place.anchored(group)


def _flag(name: str, is_set: bool) -> sr.QualitativeEvaluation:
    return sr.QualitativeEvaluation(_code(name.upper(), name), codes.SCT.Yes if is_set else codes.SCT.No)


def _share(code: str, of: str, probability: float) -> sr.Measurement:
    return sr.Measurement(_code(code, f"Probability of {of}"), probability, codes.UCUM.NoUnits)


def _prediction(name: str, classes: Sequence[str]) -> sr.QualitativeEvaluation:
    value = f"CLASS{classes.index(name)}" if name in classes else name.upper()
    return sr.QualitativeEvaluation(_code("PREDICTION", "Predicted class"), _code(value, name))


def _suggested(name: str) -> sr.QualitativeEvaluation:
    return sr.QualitativeEvaluation(_code("TYPE", "Suggested type"), _named_code("TYPE", describe_type(name)))


def _code(value: str, text: str) -> sr.CodedConcept:
    """No standard scheme covers a user's own classes, so the codes are private."""
    return sr.CodedConcept(value, "99CALFUSE", meaning(text))


def _named_code(prefix: str, text: str) -> sr.CodedConcept:
    """One text has one code, whichever model or atlas gave it."""
    return _code(f"{prefix}{zlib.crc32(text.encode()):08X}", text)


def _report(images: list[Dataset], segmentations: list[Any], groups: list[Any], number: int, title: str) -> Dataset:
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=["calfuse"]), name="calfuse")
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=codes.LN.MRIUnspecifiedBodyRegion,
        imaging_measurements=groups,
    )
    content[0].ContentSequence.insert(len(content[0].ContentSequence) - 1, _image_library(images))
    return sr.ComprehensiveSR([*images, *segmentations], content, **new_series(number, title))


def _image_library(images: Sequence[Dataset]) -> sr.ContainerContentItem:
    """The bare list. highdicom's own also describes each image, which fails on a header that lacks a value."""
    entries = [
        sr.ImageContentItem(codes.SCT.Source, one.SOPClassUID, one.SOPInstanceUID, relationship_type=_CONTAINS)
        for one in images
    ]
    group = _container(codes.DCM.ImageLibraryGroup, entries, continuous=True)
    return _container(codes.DCM.ImageLibrary, [group], continuous=True)
