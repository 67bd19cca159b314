"""The lines with which `predict` ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN
from calfuse.report.changes import Change
from calfuse.report.phrases import FLAGS, count, size_of, verdict
from calfuse.report.pictures import image_name, short
from calfuse.results.rows import Rows

_MOST_LINES = 40


def describe_answer(row: Mapping[str, Any], model: Description) -> str:
    """A slice's or a scan's verdict, size and flags."""
    parts = [verdict(row, model)]
    if row.get("lesions"):
        lesions = size_of(row) + (" in " if row["volume_ml"] is not None else "") + count(row["lesions"], "lesion")
        parts.append(", ".join(filter(None, [lesions, f"{row.get('side') or ''} {row.get('region') or ''}".strip()])))
    parts += filter(None, [", ".join(flag for flag in FLAGS if row.get(flag))])
    return "; ".join(parts) + (f" ({row['reason']})" if row.get("reason") else "")


def closing_lines(rows: Rows, model: Description, changes: Sequence[Change] = ()) -> list[str]:
    """What was passed over, then the verdicts. Of a long list, the tumors and the flagged are kept."""
    passed = [f"Passed over {row['series']} of {short(row['path'])}: {row['reason']}." for row in rows.passed_over]
    if len(passed) > _MOST_LINES // 4:
        passed = [f"Passed over {len(passed):,} series, as passed_over.csv lists."]
    visits = [f"{one.patient}, {one.earlier} to {one.later}: {one.summary}" for one in changes[:_MOST_LINES]]
    return [*passed, *_verdicts(rows.scans, model), *visits]


def _verdicts(scans: list[dict[str, Any]], model: Description) -> list[str]:
    if len(scans) > _MOST_LINES:
        scans = sorted(scans, key=lambda row: (row.get("presence") == NONE_SEEN, not row.get("defer")))
    named = [
        (" ".join(filter(None, [row.get("patient"), row.get("date"), short(image_name(row))])), row) for row in scans
    ]
    lines = [
        f"{name}: {describe_answer(row, model) if row.get('prediction') else 'not read; it ' + row['reason']}"
        for name, row in named[:_MOST_LINES]
    ]
    return [*lines, f"And {len(named) - _MOST_LINES:,} more, in scans.csv."] if len(named) > _MOST_LINES else lines
