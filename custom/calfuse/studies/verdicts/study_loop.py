"""The one loop: batch the studies, choose their series, read them, and judge them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from calfuse.errors import TOO_LARGE, CalfuseError, is_out_of_memory
from calfuse.processes import cores
from calfuse.scans.catalog.series_selection import describe_sequence, is_never_judged, select_series
from calfuse.scans.catalog.studies import Acquisition, Study, short_key
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.masks.mask import Mask, check_outlined, mask_for
from calfuse.scans.scan import Scan
from calfuse.scans.sequences import Contrast, sequence_from_pixels
from calfuse.studies.measuring.lesions import connected_lesions, match_lesions
from calfuse.studies.verdicts.external_mask import ExternalMask
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.judge import judge_together
from calfuse.studies.verdicts.planes import NoHead
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.verdict import study_finding

_MAX_MISSED = 20
_NO_MASK = Mask(np.zeros(0, bool), np.zeros(0, bool))
T = TypeVar("T")
# A study with a larger series is judged alone, so that the limit on one scan still bounds the memory.
_MAX_VOXELS = 2**26


@dataclass(frozen=True, eq=False)
class Case:
    """One scan with its verdict. `name` is for its files: the study's key, and more where every series is judged.

    `truth` is its reference mask. That is empty if the scan has none, or if none was asked for.
    """

    name: str
    acquisition: Acquisition
    scan: Scan
    finding: Finding
    truth: Mask = _NO_MASK

    def missed_lesions(self) -> list[np.ndarray]:
        """Those of a whole scan's reference that no outline finds, the largest first."""
        mask, grid = self.finding.mask, self.scan.grid
        if not self.truth.outline.any() or grid.depth == 1:
            return []
        true = connected_lesions(self.truth.outline, grid)
        sizes = np.bincount(true[true > 0])
        if mask is not None:
            outline = self.truth.counted(mask) > 0
            sizes[list(match_lesions(connected_lesions(outline, grid), true))] = 0
        return [true == number for number in np.argsort(-sizes, kind="stable")[:_MAX_MISSED] if sizes[number]]


@dataclass(frozen=True, eq=False)
class JudgedStudy:
    """`passed_over` has the reason for each series with no verdict, and `failed` the cause for each unreadable one.

    `outranked` are those of the passed over that were judged, since they too could have been the contrast T1.
    """

    study: Study
    cases: list[Case] = field(default_factory=list)
    passed_over: dict[Acquisition, str] = field(default_factory=dict)
    failed: dict[Acquisition, str] = field(default_factory=dict)
    outranked: list[Case] = field(default_factory=list)

    @property
    def why_none(self) -> str:
        """For a study that got no verdict."""
        return [*(f"{one.entry.path} {why}" for one, why in self.failed.items()), *self.passed_over.values()][0]


class _Ready(NamedTuple):
    judged: JudgedStudy
    acquisition: Acquisition
    scan: Scan
    truth: Mask
    given: ExternalMask | None


def judge_studies(
    studies: Sequence[Study], predictor: ScanPredictor, wanted: str = "auto", references: bool = False
) -> Iterator[JudgedStudy]:
    """Batch by batch, so not in the studies' order."""
    for batch in batches(studies, predictor.batch_size):
        yield from judge_batch(batch, predictor, wanted, references)


def judge_batch(studies: Sequence[Study], predictor: ScanPredictor, wanted: str, references: bool) -> list[JudgedStudy]:
    """If a chosen series cannot be read, or turns out to be no scan of a head, the next best takes its place."""
    judged_studies, read_file = [JudgedStudy(study) for study in studies], lru_cache(1)(read_scan)
    left = {judged: judged.study.acquisitions for judged in judged_studies}
    while left:
        choices = {judged: select_series(own, wanted, predictor.description.sequences) for judged, own in left.items()}
        chosen = [(judged, one) for judged, choice in choices.items() for one in choice.judged]
        for group in [chosen] if studies[0].is_slice else [[pair] for pair in chosen]:
            _judge(group, predictor, wanted, references, read_file)
        left = {one: [*choice.passed_over] for one, choice in choices.items() if choice.judged and not one.cases}
        for judged in choices.keys() - left.keys():
            judged.passed_over.update(choices[judged].passed_over)
    return [_one_verdict(one) if wanted == "auto" and one.cases else one for one in judged_studies]


def read_acquisition(one: Acquisition, read_file: Callable[[Path, int | None], Scan] = read_scan) -> Scan:
    """With all that the catalog knows of it. The error's message follows the file's name."""
    if one.problem:
        raise CalfuseError(one.problem)
    entry, identity = one.entry, one.identity
    scan = one.series.read() if one.series and entry.slice is None else read_file(entry.path, entry.frame)
    seen = scan.metadata.sequence or sequence_from_pixels(scan.survey.sample)
    sequence = seen if scan.metadata.sequence == "screenshot" and identity.sequence.guessed else one.sequence or seen
    known = {"patient": identity.patient.value, "date": identity.date.value, "series": one.name, "sequence": sequence}
    scan = replace(scan, metadata=replace(scan.metadata, **known))  # type: ignore[arg-type]
    return scan if entry.slice is None or (scan.grid.depth, entry.slice) == (1, 0) else scan.pick(entry.slice)


def _judge(
    group: list[tuple[JudgedStudy, Acquisition]],
    predictor: ScanPredictor,
    wanted: str,
    references: bool,
    read_file: Callable[[Path, int | None], Scan],
) -> None:
    """Each of the group ends in its answer's cases, passed over or failed. Only single slices come several at once."""
    ready = []
    try:
        for judged, one in group:
            try:
                scan = read_acquisition(one, read_file)
                truth = _truth(one, scan, predictor.description.absent) if references else _NO_MASK
                given = None
                if (entry := one.entry).outlined_by and entry.masks:
                    given = ExternalMask.of(_mask(one, scan), scan, entry.mask_labels, entry.outlined_by)
            except CalfuseError as error:
                judged.failed[one] = str(error)
                continue
            may_pass_over = wanted == "auto" and not (one.is_slice or entry.forced)
            if may_pass_over and (reason := _no_scan(one, scan, predictor)):
                judged.passed_over[one] = reason
            else:
                ready.append(_Ready(judged, one, scan, truth, given))
        findings = judge_together([(one.scan, one.given) for one in ready], predictor)
    except NoHead as error:
        group[0][0].passed_over[group[0][1]] = str(error)
        return
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        for judged, one in group:
            judged.failed.setdefault(one, TOO_LARGE)
        return
    for (judged, one, scan, truth, given), finding in zip(ready, findings, strict=True):
        if one.entry.outlined_by and not given:
            finding = finding.with_note("it has no mask, so the outline is the model's own")
        own = "" if wanted == "auto" else "-" + short_key(f"{one.entry.volume} {one.name}", one.entry.path.parent)[:6]
        judged.cases.append(Case(judged.study.key + own, one, scan, finding, truth))


def _mask(one: Acquisition, scan: Scan) -> Mask:
    """A picked slice has its part of the volume's."""
    volume = scan.context or scan
    mask = mask_for(volume, one.entry.masks, one.entry.mask_labels)
    if not scan.context:
        return mask
    arrays = [each for each in (mask.outline, mask.whole, mask.ignored) if each is not None]
    return Mask(*(replace(volume, voxels=each).pick(*scan.slices).voxels for each in arrays))  # type: ignore[arg-type]


def _truth(one: Acquisition, scan: Scan, absent: str) -> Mask:
    mask, entry = _mask(one, scan), one.entry
    if entry.masks and entry.label not in ("", absent) and not (one.is_slice or entry.label_from_mask):
        check_outlined(mask, entry.label)
    return mask


def _no_scan(one: Acquisition, scan: Scan, predictor: ScanPredictor) -> str:
    """Why its pixels rule it out, if they do. A name alone does not."""
    known, sequence = predictor.description.sequences or (), scan.metadata.sequence
    if is_never_judged(one.sequence, known) and one.identity.sequence.guessed:
        sequence = sequence_from_pixels(scan.survey.sample)
    return describe_sequence(sequence) if is_never_judged(sequence, known) else ""


def _one_verdict(judged: JudgedStudy) -> JudgedStudy:
    """The study with one case. Its other cases are passed over, each with what it showed."""
    has_contrast = judged.cases[0].acquisition.identity.contrast >= Contrast.AFTER
    place, finding = study_finding([case.finding for case in judged.cases], has_contrast, bool(judged.failed))
    others = judged.cases[:place] + judged.cases[place + 1 :]
    also = {case.acquisition: f"it could be the contrast T1 too, and gave {case.finding.presence}" for case in others}
    kept = replace(judged.cases[place], finding=finding)
    return replace(judged, cases=[kept], passed_over=judged.passed_over | also, outranked=others)


def prefetched(work: Callable[[list[Study]], T], batches: Sequence[list[Study]]) -> Iterator[T]:
    """The results, in the batches' order. After an error or an interrupt, only what has begun is finished."""
    if len(batches) < 2 or cores() == 1:
        yield from map(work, batches)
        return
    begun: deque[Future[T]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batches:
            shares = _fits_beside_another(batch)
            while len(begun) > int(shares):
                yield begun.popleft().result()
            begun.append(pool.submit(work, batch))
            if not shares:
                yield begun.pop().result()
        for future in begun:
            yield future.result()


def _fits_beside_another(batch: list[Study]) -> bool:
    """Single slices do not: their size is unknown until they are read."""
    grids = [one.series.grid for study in batch for one in study.acquisitions if one.series]
    return not batch[0].is_slice and all(math.prod(grid.shape) <= _MAX_VOXELS for grid in grids)


def batches(studies: Sequence[Study], size: int) -> list[list[Study]]:
    """A whole scan alone, and single slices together. Those picked from one volume share its decoding."""

    def volume(study: Study) -> str:
        entry = study.acquisitions[0].entry
        return "" if entry.slice is None else entry.volume

    singles = sorted((study for study in studies if study.is_slice), key=volume)
    runs = [list(run) for _, run in groupby(singles, volume)]
    together = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    return together + [[study] for study in studies if not study.is_slice]
