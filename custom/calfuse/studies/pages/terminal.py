"""The findings that `predict` prints."""

from collections.abc import Sequence

from calfuse.inference.description import Description
from calfuse.report.phrases import count
from calfuse.report.pictures import image_name, short_path
from calfuse.studies.measuring.follow_up import Change
from calfuse.studies.pages.follow_up import describe_change
from calfuse.studies.pages.phrases import describe_place, describe_size, describe_verdict
from calfuse.studies.results.records import Results, ScanResult, Unreadable
from calfuse.studies.verdicts.finding import NONE_SEEN

_MAX_LINES = 40


def describe_answer(scan: ScanResult) -> str:
    """A slice's or a scan's verdict, size and flags."""
    verdict = scan.verdict
    parts = [describe_verdict(verdict)]
    if verdict.lesions:
        place = describe_place(verdict.lesions[verdict.leading])
        lesions = count(len(verdict.lesions), "lesion") + (f", {place}" if place else "")
        parts += filter(None, [lesions, describe_size(verdict, bool(verdict.opinion))])
    parts += [", ".join(verdict.flags)] if verdict.flags else []
    return "; ".join(parts) + (f" ({scan.reason()})" if scan.reason() else "")


def closing_lines(results: Results, model: Description, changes: Sequence[Change] = ()) -> list[str]:
    """What was passed over, then the verdicts. Of a long list, the tumors and the flagged scans are kept."""
    lines = [f"Passed over {one.series} of {short_path(one.path)}: {one.reason}." for one in results.passed_over]
    if len(lines) > _MAX_LINES // 4:
        lines = [f"Passed over {len(lines):,} series, as passed_over.csv lists."]
    scans = sorted(results.scans, key=_priority) if len(results.scans) > _MAX_LINES else results.scans
    lines += [_scan_line(scan) for scan in scans[:_MAX_LINES]]
    if len(scans) > _MAX_LINES:
        lines.append(f"And {len(scans) - _MAX_LINES:,} more, in scans.csv.")
    if any(scan.verdict.type_confidence for scan in results.judged):
        lines.append(f"The model suggests only these types, and a tumor may be of another: {', '.join(model.types)}.")
    return lines + [
        f"{one.patient}, {one.earlier} to {one.later}: {describe_change(one)}" for one in changes[:_MAX_LINES]
    ]


def _priority(scan: ScanResult | Unreadable) -> tuple[bool, bool]:
    if isinstance(scan, Unreadable):
        return False, True
    return scan.verdict.presence == NONE_SEEN, not scan.verdict.defer


def _scan_line(scan: ScanResult | Unreadable) -> str:
    if isinstance(scan, Unreadable):
        return f"{short_path(scan.path)}: not read; it {scan.problem}"
    name = " ".join(filter(None, [scan.patient, scan.date, short_path(image_name(vars(scan)))]))
    return f"{name}: {describe_answer(scan)}"
