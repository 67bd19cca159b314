"""One study: choose from its headers, decode, and judge."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from calfuse.datasets.choosing import choose
from calfuse.datasets.loading import log_unreadable
from calfuse.datasets.studies import Study, Volume, short_key
from calfuse.errors import CalfuseError
from calfuse.inference.finding import Finding
from calfuse.inference.judging import judge
from calfuse.inference.looking import NoHead
from calfuse.inference.predictor import Predictor
from calfuse.reading.kinds import NOT_SCANS, kind_from_pixels
from calfuse.reading.scan import Scan
from calfuse.transforms.head import Survey


@dataclass(frozen=True, eq=False)
class Case:
    """One scan with its verdict. `name` is for its files: the study's key, and more where every series is judged."""

    name: str
    volume: Volume
    scan: Scan
    finding: Finding


@dataclass(frozen=True)
class Answer:
    """`passed_over` has the reason for each series with no verdict, and `failed` the cause for each unreadable one.

    `outranked` are those of the passed over that were judged, since they tied with the chosen one.
    """

    study: Study
    cases: list[Case] = field(default_factory=list)
    passed_over: dict[Volume, str] = field(default_factory=dict)
    failed: dict[Path, str] = field(default_factory=dict)
    outranked: list[Case] = field(default_factory=list)


def answer_study(
    study: Study, predictor: Predictor, wanted: str = "auto", read: Callable[[Volume], Scan] = Volume.read
) -> Answer:
    """If a chosen series cannot be read, or turns out to be no scan of a head, the next best takes its place."""
    answer, left = Answer(study, failed={study.entries[0].path: study.problem} if study.problem else {}), study.volumes
    while left and not answer.cases:
        choice = choose(left, wanted, predictor.description.kinds)
        for volume in choice.judged:
            _try(volume, answer, predictor, wanted, read)
        left = list(choice.passed_over)
        if answer.cases or not choice.judged:
            answer.passed_over.update(choice.passed_over)
            break
    for path, problem in answer.failed.items():
        log_unreadable(str(path), problem)
    return _one_verdict(answer, predictor.description.absent) if wanted == "auto" and answer.cases else answer


def _try(volume: Volume, answer: Answer, predictor: Predictor, wanted: str, read: Callable[[Volume], Scan]) -> None:
    try:
        scan = read(volume)
    except CalfuseError as error:
        answer.failed[volume.entry.path] = str(error)
        return
    for path, problem in scan.unreadable.items():
        log_unreadable(str(path), problem)
    kind = scan.about.kind or kind_from_pixels(Survey(list(scan.slices.values())).sample)
    if wanted == "auto" and kind in NOT_SCANS:
        answer.passed_over[volume] = f"it is a {kind}"
        return
    own = f"{volume.series.files[0].name} {volume.series.about.series} {volume.entry.frame} {volume.entry.path.name}"
    name = answer.study.key if wanted == "auto" else f"{answer.study.key}-{short_key(own)[:6]}"
    try:
        answer.cases.append(Case(name, volume, scan, judge(scan, predictor)))
    except NoHead as error:
        answer.passed_over[volume] = str(error)


def _one_verdict(answer: Answer, absent: str) -> Answer:
    """Of several candidates, a tumor outranks none, and doubt outranks ease. So a study is free only if all are."""
    cases = sorted(answer.cases, key=lambda case: case.finding.unfamiliar)
    if tumors := [case for case in cases if case.finding.prediction != absent]:
        kept = max(tumors, key=lambda case: (not case.finding.unfamiliar, round(case.finding.confidence, 2)))
    else:
        kept = next((case for case in cases if case.finding.defer), cases[0])
    others = [case for case in answer.cases if case is not kept]
    doubts = ["a series that ranks as high or higher could not be read"] if answer.failed else []
    finding = replace(kept.finding, defer=kept.finding.defer or bool(doubts), reasons=(*kept.finding.reasons, *doubts))
    also = {
        case.volume: f"the headers do not settle which series to judge; this one gave {case.finding.prediction}"
        for case in others
    }
    return replace(
        answer, cases=[replace(kept, finding=finding)], passed_over=answer.passed_over | also, outranked=others
    )
