"""The results of whole scans as the visits that the follow-up compares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import Acquisition, Study, find_studies
from calfuse.scans.formats.reader import read_scan
from calfuse.studies.measuring.follow_up import FollowUp
from calfuse.studies.measuring.visits import Visit, VisitImage
from calfuse.studies.results.records import Results, ScanResult
from calfuse.studies.verdicts.finding import Doubt
from calfuse.studies.verdicts.study_loop import read_acquisition


def visits_of(results: Results, studies: Sequence[Study], folder: Path) -> list[Visit]:
    """One for each study that has a patient and a known voxel size. Its masks lie in `folder`."""
    known = {(study.key, str(one.entry.path), one.name): one for study in studies for one in study.acquisitions}
    visits = []
    for scan in _first_of_each_study(results):
        verdict = scan.verdict
        size_doubts = [doubt.text for doubt in verdict.all_doubts if doubt.affects_size]
        if verdict.unfamiliar and not verdict.opinion:
            size_doubts.append(verdict.unfamiliar_reason)
        visit = Visit(
            patient=scan.patient,
            patient_is_guessed=scan.patient_is_guessed,
            study=scan.study,
            date=scan.date,
            session=scan.session,
            sequence=scan.sequence,
            tool=scan.outlined_by if verdict.opinion else "",
            lesions=verdict.lesions,
            whole_ml=verdict.whole_ml,
            is_measured=verdict.volume_ml is not None,
            size_doubts=size_doubts,
            load=partial(_load, scan, known.get((scan.study, scan.path, scan.series)), folder),
        )
        visits.append(visit)
    return visits


def with_follow_up(results: Results, followed: FollowUp) -> Results:
    """Each lesion gets its track, and a scan in which the model has lost an earlier lesion needs review."""
    changed = {}
    for scan in _first_of_each_study(results):
        points = [point for point in followed.tracks if point.study == scan.study]
        lost = [Doubt(f"lesion {point.track} of an earlier visit is not seen") for point in points if point.is_lost]
        tracks = {point.lesion: point.track for point in points if point.lesion}
        changed[id(scan)] = replace(scan, verdict=scan.verdict.with_doubts(*lost), tracks=tracks)
    return replace(results, scans=[changed.get(id(scan), scan) for scan in results.scans])


def _first_of_each_study(results: Results) -> list[ScanResult]:
    first: dict[str, ScanResult] = {}
    for scan in results.volumes:
        if scan.patient and scan.verdict.outlined and (scan.verdict.volume_ml is not None or scan.verdict.coverage):
            first.setdefault(scan.study, scan)
    return list(first.values())


def _load(result: ScanResult, acquisition: Acquisition | None, folder: Path) -> VisitImage:
    """There is no `acquisition` for a scan that an earlier run into the folder judged."""
    scan = read_acquisition(acquisition or _find_again(result))
    mask = read_scan(folder / result.mask).voxels
    if mask.shape != scan.grid.shape:
        raise CalfuseError("an earlier run's scan has changed")
    whole = folder / f"whole_{result.mask}"
    return VisitImage.of(scan.voxels, scan.grid, mask, read_scan(whole).voxels if whole.exists() else mask)


def _find_again(result: ScanResult) -> Acquisition:
    path = Path(result.path)
    studies = find_studies(find_unlabelled(path, frame=result.frame)) if path.exists() else []
    for one in (one for study in studies for one in study.acquisitions if one.name == result.series):
        return one
    raise CalfuseError("an earlier run's scan is gone")
