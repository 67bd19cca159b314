"""The one loop: choose each study's series, read them, and judge them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calfuse.catalog.choosing import choose
from calfuse.catalog.studies import Acquisition, Study, short_key
from calfuse.errors import CalfuseError, is_out_of_memory
from calfuse.inference.finding import POSSIBLE, SEEN, Finding
from calfuse.inference.given import Given
from calfuse.inference.judge import judge_together
from calfuse.inference.predictor import Predictor
from calfuse.inference.preprocess import NoHead
from calfuse.preprocessing.head import Survey
from calfuse.reading.failures import TOO_LARGE
from calfuse.reading.kinds import NOT_SCANS, Contrast, kind_from_pixels
from calfuse.reading.masks import Mask, check_outlined, mask_for
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import Scan


@dataclass(frozen=True, eq=False)
class Case:
    """One scan with its verdict. `name` is for its files: the study's key, and more where every series is judged.

    `reference` is its true mask, if that was asked for. It is empty where the scan has none. `whole_reference` has
    the mask's other values too, where `mask_labels` leaves some out. No score counts what is `ignored`.
    """

    name: str
    acquisition: Acquisition
    scan: Scan
    finding: Finding
    reference: np.ndarray | None = None
    whole_reference: np.ndarray | None = None
    ignored: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Answer:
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
    answer: Answer
    acquisition: Acquisition
    scan: Scan
    references: list[Any]
    given: Given | None


def batches(studies: Sequence[Study], size: int) -> list[list[Study]]:
    """A whole scan alone, and single slices together. Those picked from one volume share its decoding."""

    def volume(study: Study) -> str:
        entry = study.acquisitions[0].entry
        return "" if entry.slice is None else entry.volume

    singles = sorted((study for study in studies if study.is_slice), key=volume)
    runs = [list(run) for _, run in groupby(singles, volume)]
    together = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    return together + [[study] for study in studies if not study.is_slice]


def answer_all(
    studies: Sequence[Study], predictor: Predictor, wanted: str = "auto", references: bool = False
) -> Iterator[Answer]:
    """Batch by batch, so not in the studies' order."""
    for batch in batches(studies, predictor.batch_size):
        yield from answer_batch(batch, predictor, wanted, references)


def answer_batch(studies: Sequence[Study], predictor: Predictor, wanted: str, references: bool) -> list[Answer]:
    """If a chosen series cannot be read, or turns out to be no scan of a head, the next best takes its place."""
    answers, read_file = [Answer(study) for study in studies], lru_cache(1)(read_scan)
    left = {answer: answer.study.acquisitions for answer in answers}
    while left:
        choices = {answer: choose(own, wanted, predictor.description.kinds) for answer, own in left.items()}
        chosen = [(answer, one) for answer, choice in choices.items() for one in choice.judged]
        for group in [chosen] if studies[0].is_slice else [[pair] for pair in chosen]:
            _judge(group, predictor, wanted, references, read_file)
        left = {one: [*choice.passed_over] for one, choice in choices.items() if choice.judged and not one.cases}
        for answer in choices.keys() - left.keys():
            answer.passed_over.update(choices[answer].passed_over)
    return [_one_verdict(one) if wanted == "auto" and one.cases else one for one in answers]


def read(one: Acquisition, read_file: Callable[[Path, int | None], Scan] = read_scan) -> Scan:
    """With all that the catalog knows of it. The error's message follows the file's name."""
    if one.problem:
        raise CalfuseError(one.problem)
    entry, identity = one.entry, one.identity
    scan = one.series.read() if one.series and entry.slice is None else read_file(entry.path, entry.frame)
    seen = scan.metadata.kind or kind_from_pixels(Survey(list(scan.slices.values())).sample)
    kind = seen if scan.metadata.kind == "screenshot" and identity.kind.guessed else one.kind or seen
    known = {"patient": identity.patient.value, "date": identity.date.value, "series": one.name, "kind": kind}
    scan = replace(scan, metadata=replace(scan.metadata, **known))  # type: ignore[arg-type]
    return scan if entry.slice is None or (scan.grid.depth, entry.slice) == (1, 0) else scan.pick(entry.slice)


def _judge(
    group: list[tuple[Answer, Acquisition]],
    predictor: Predictor,
    wanted: str,
    references: bool,
    read_file: Callable[[Path, int | None], Scan],
) -> None:
    """Each of the group ends in its answer's cases, passed over or failed. Only single slices come several at once."""
    ready = []
    try:
        for answer, one in group:
            try:
                scan = read(one, read_file)
                masks = _references(one, scan, predictor.description.absent) if references else []
                given = _given(one, scan) if one.entry.outlined_by and one.entry.masks else None
            except CalfuseError as error:
                answer.failed[one] = str(error)
                continue
            if wanted == "auto" and not (one.is_slice or one.entry.forced) and (kind := _no_scan(one, scan)):
                answer.passed_over[one] = f"it is a {kind}"
            else:
                ready.append(_Ready(answer, one, scan, masks, given))
        findings = judge_together([one.scan for one in ready], predictor, [one.given for one in ready])
    except NoHead as error:
        group[0][0].passed_over[group[0][1]] = str(error)
        return
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        for answer, one in group:
            answer.failed.setdefault(one, TOO_LARGE)
        return
    for (answer, one, scan, masks, given), finding in zip(ready, findings, strict=True):
        if one.entry.outlined_by and not given:
            finding = replace(finding, reasons=(*finding.reasons, "it has no mask, so the outline is the model's own"))
        own = "" if wanted == "auto" else "-" + short_key(f"{one.entry.volume} {one.name}", one.entry.path.parent)[:6]
        answer.cases.append(Case(answer.study.key + own, one, scan, finding, *masks))


def _mask(one: Acquisition, scan: Scan) -> Mask:
    """A picked slice has its part of the volume's."""
    volume = scan.context or scan
    mask = mask_for(volume, one.entry.masks, one.entry.mask_labels)
    if not scan.context:
        return mask
    arrays = (mask.outline, mask.whole, mask.ignored)
    picked: list[Any] = [
        None if each is None else replace(volume, voxels=each).pick(*scan.slices).voxels for each in arrays
    ]
    return Mask(*picked)


def _references(one: Acquisition, scan: Scan, absent: str) -> list[np.ndarray | None]:
    """The true mask, that of the whole lesion if it differs, and what is to be ignored."""
    mask, entry = _mask(one, scan), one.entry
    if entry.masks and entry.label not in ("", absent) and not (one.is_slice or entry.label_from_mask):
        check_outlined(mask, entry.label)
    return [mask.outline, None if np.array_equal(mask.outline, mask.whole) else mask.whole, mask.ignored]


def _given(one: Acquisition, scan: Scan) -> Given:
    return Given.of(_mask(one, scan), scan, one.entry.mask_labels, one.entry.outlined_by)


def _no_scan(one: Acquisition, scan: Scan) -> str:
    """What its pixels show it to be, if that is no scan. A name that says so is not enough."""
    guessed = one.kind in NOT_SCANS and one.identity.kind.guessed
    kind = kind_from_pixels(Survey(list(scan.slices.values())).sample) if guessed else scan.metadata.kind
    return kind if kind in NOT_SCANS else ""


def _one_verdict(answer: Answer) -> Answer:
    """Of several series, a tumor outranks none, and doubt outranks ease. So a study is cleared only if all are."""
    cases = sorted(answer.cases, key=lambda case: case.finding.unfamiliar)
    best, settled = cases[0], answer.cases[0].acquisition.identity.contrast >= Contrast.AFTER
    doubts = ["a series that could be the contrast T1 could not be read"] if answer.failed else []
    if tumors := [case for case in cases if case.finding.presence == SEEN]:
        kept = max(
            tumors, key=lambda case: (not case.finding.unfamiliar, settled or round(case.finding.tumor_probability, 2))
        )
        doubts += ["another series with contrast shows no tumor"] if settled and best not in tumors else []
    elif possible := [case for case in cases if case.finding.presence == POSSIBLE]:
        kept = possible[0]
    else:  # A part of the brain is no doubt beside a likelier series of the whole.
        kept = next((case for case in cases if case.finding.defer and not case.finding.extent.is_partial), best)
    others = [case for case in answer.cases if case is not kept]
    finding = replace(kept.finding, defer=kept.finding.defer or bool(doubts), reasons=(*kept.finding.reasons, *doubts))
    also = {case.acquisition: f"it could be the contrast T1 too, and gave {case.finding.presence}" for case in others}
    passed_over = answer.passed_over | also
    return replace(answer, cases=[replace(kept, finding=finding)], passed_over=passed_over, outranked=others)
