"""Each patient's visits against each other: the change in tumor volume, and whether it is beyond noise."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from calfuse.scans.catalog.dates import as_date, in_order
from calfuse.scans.catalog.studies_table import STUDIES
from calfuse.studies.measuring.tracks import TrackPoint, track_lesions
from calfuse.studies.measuring.visits import Visit, percent_change

# The thresholds for gliomas that `crossed` names, in percent: from the smallest volume so far, and from the first.
GROWTH_THRESHOLD, SHRINKAGE_THRESHOLD = 40, -65
LARGER, SMALLER, WITHIN_NOISE, UNCERTAIN = "larger", "smaller", "within_noise", "uncertain"


@dataclass(frozen=True, eq=False)
class Change:
    """A row of changes.csv. `motion` is no column: it leads from the earlier scan's positions to the later one's."""

    patient: str
    earlier: str
    later: str
    days: int | None
    earlier_ml: float
    later_ml: float
    change_percent: float | None
    new_lesions: int | None
    change: str
    earlier_study: str
    later_study: str
    reason: str
    baseline_change_percent: float | None
    baseline_change: str
    nadir_change_percent: float | None
    nadir_change: str
    crossed: str
    margin: float | None
    motion: np.ndarray


@dataclass(frozen=True)
class FollowUp:
    """`notes` say what was not compared."""

    changes: list[Change]
    tracks: list[TrackPoint]
    notes: list[str]


@dataclass(frozen=True)
class _Comparison:
    """Two volumes, of what both scans show. `doubts` make the change uncertain, and `remarks` do not."""

    earlier_ml: float
    later_ml: float
    percent: float | None
    change: str
    doubts: list[str]
    remarks: list[str]
    beyond_noise: bool

    def crosses(self, percent: float) -> bool:
        beyond = np.sign(percent) * (self.later_ml - self.earlier_ml * (1 + percent / 100)) >= 0
        return bool(beyond) and self.beyond_noise and not self.doubts


def follow_up(visits: list[Visit], models_margin: float | None, users_margin: float | None = None) -> FollowUp:
    """A margin is the share by which two volumes of an unchanged tumor may differ.

    The user's margin comes first, and the model's applies only to the model's own masks. This empties `visits`, so that
    only one patient's scans are in memory at a time.
    """
    by_patient = defaultdict(list)
    while visits:
        by_patient[visits[0].patient].append(visits.pop(0))
    found = FollowUp([], [], [])
    for patient in list(by_patient):
        for series in _comparable_series(by_patient.pop(patient), found.notes):
            tracks = track_lesions(series)
            lost = {point.study for point in tracks if point.is_lost}
            found.tracks.extend(tracks)
            for k, later in enumerate(series[1:], 1):
                margin = models_margin if users_margin is None and not later.tool else users_margin
                found.changes.append(_change(series[:k], later, margin, lost))
    return found


def voxel_noise_ml(volume_ml: float, steps: np.ndarray) -> float:
    """What moving the surface of a ball of this volume by half a voxel adds to it."""
    radius_mm = (750 * volume_ml / np.pi) ** (1 / 3)
    return float(4 * np.pi * radius_mm**2 * steps.mean() / 2) / 1000


def direction(earlier_ml: float, later_ml: float, margin: float, noise_ml: float) -> str:
    """A change counts only beyond both the margin, which is a share of the smaller volume, and the noise."""
    low, high = sorted([earlier_ml, later_ml])
    if high - low <= noise_ml or high <= low * (1 + margin):
        return WITHIN_NOISE
    return LARGER if later_ml > earlier_ml else SMALLER


def _comparable_series(visits: list[Visit], notes: list[str]) -> list[list[Visit]]:
    """One patient's visits, in series that each have one sequence, an order, and one head."""
    by_sequence = defaultdict(list)
    for visit in visits:
        by_sequence[visit.sequence or "unknown"].append(visit)
    if len(by_sequence) > 1:
        notes.append(
            f"The studies of {visits[0].patient} differ in their sequence ({', '.join(by_sequence)}), and only those "
            f"of one sequence are compared. If that is wrong, correct `sequence` in {STUDIES}."
        )
    return [series for own in by_sequence.values() if len(own) > 1 for series in _ordered_series(own, notes)]


def _ordered_series(visits: list[Visit], notes: list[str]) -> list[list[Visit]]:
    patient = visits[0].patient
    order = in_order([visit.date for visit in visits], [visit.session for visit in visits])
    if order is None:
        notes.append(
            f"The {len(visits)} studies of {patient} are not compared, as nothing gives their order. "
            f"Give each a date, year first, in {STUDIES}, and pass that table as --dataset_dir."
        )
        return []
    series = [[visits[order[0]]]]
    for visit in (visits[place] for place in order[1:]):
        last = series[-1][-1]
        if (visit.patient_is_guessed or last.patient_is_guessed) and not visit.from_earlier(last).same_head:
            series.append([])
            notes.append(
                f"Two studies of {patient} are not compared: only their names say that they show one person, and "
                f"the heads do not match. If they do show one, remove `patient` from `guessed` in {STUDIES}."
            )
        series[-1].append(visit)
    return [one for one in series if len(one) > 1]


def _change(before: list[Visit], later: Visit, margin: float | None, lost: Collection[str]) -> Change:
    """`lost` has the studies in which the model does not see an earlier lesion."""
    earlier, whole = before[-1], _needs_whole_lesions([*before, later])
    smallest = min(before, key=lambda visit: visit.volume_ml(whole))
    # A doubtful scan may be the smallest only because its outline is wrong.
    nadir = min(before, key=lambda visit: (bool(visit.size_doubts) or visit.study in lost, visit.volume_ml(whole)))
    from_last, from_first, from_nadir = (_compare(one, later, margin, lost) for one in (earlier, before[0], nadir))

    reasons = [*from_last.doubts, *from_last.remarks]
    if nadir.volume_ml(whole) > smallest.volume_ml(whole):
        reasons.append(f"the nadir is {nadir.name}, as the smaller volume of {smallest.name} is in doubt")
    crossed = []
    if from_nadir.crosses(GROWTH_THRESHOLD):
        crossed.append(f"{GROWTH_THRESHOLD}% above the smallest (a threshold for gliomas)")
    if from_first.crosses(SHRINKAGE_THRESHOLD):
        crossed.append(f"{-SHRINKAGE_THRESHOLD}% below the first (a threshold for gliomas)")
    motion = later.from_earlier(earlier).motion
    start, end = as_date(earlier.date), as_date(later.date)
    return Change(
        patient=later.patient,
        earlier=earlier.name,
        later=later.name,
        days=(end - start).days if start and end else None,
        earlier_ml=from_last.earlier_ml,
        later_ml=from_last.later_ml,
        change_percent=from_last.percent,
        new_lesions=None if motion is None else len(later.image.new_lesions(earlier.image, motion)),
        change=from_last.change,
        earlier_study=earlier.study,
        later_study=later.study,
        reason="; ".join(reasons),
        baseline_change_percent=from_first.percent,
        baseline_change=from_first.change,
        nadir_change_percent=from_nadir.percent,
        nadir_change=from_nadir.change,
        crossed="; ".join(crossed),
        margin=margin,
        motion=np.eye(4) if motion is None else motion,
    )


def _compare(earlier: Visit, later: Visit, margin: float | None, lost: Collection[str]) -> _Comparison:
    whole = _needs_whole_lesions([earlier, later])
    earlier_ml, later_ml = earlier.volume_ml(whole), later.volume_ml(whole)
    doubts, remarks = _doubts(earlier, later, lost), _remarks(later, whole, margin)
    if (motion := later.from_earlier(earlier).motion) is None:
        return _Comparison(earlier_ml, later_ml, None, UNCERTAIN, doubts, remarks, beyond_noise=False)

    first, second = earlier.image, later.image
    noise_ml = voxel_noise_ml((earlier_ml + later_ml) / 2, max(first.grid.steps, second.grid.steps, key=np.mean))
    earlier_share = second.share_shown(first.whole if whole else first.outline, motion)
    later_share = first.share_shown(second.whole if whole else second.outline, np.linalg.inv(motion))
    if max((1 - earlier_share) * earlier_ml, (1 - later_share) * later_ml) > noise_ml / 2:
        earlier_ml, later_ml = earlier_share * earlier_ml, later_share * later_ml
        lacking = 1 - min(earlier_share, later_share)
        doubts.append(f"one scan lacks {lacking:.0%} of the other's tumor, so only the rest is compared")

    change = direction(earlier_ml, later_ml, margin or 0, noise_ml)
    beyond_noise = change != WITHIN_NOISE
    if doubts:
        change = UNCERTAIN
    elif margin is None and not later.tool:
        change = ""
    percent = percent_change(earlier_ml, later_ml)
    return _Comparison(earlier_ml, later_ml, percent, change, doubts, remarks, beyond_noise)


def _doubts(earlier: Visit, later: Visit, lost: Collection[str]) -> list[str]:
    doubts = []
    for name, visit in (("earlier", earlier), ("later", later)):
        if visit.study in lost:
            doubts.append(f"a known lesion is not seen in the {name} scan")
        elif visit.size_doubts:
            doubts.append(f"the {name} scan is flagged: {visit.size_doubts[0]}")
    if earlier.tool != later.tool:
        doubts.append("the two outlines are of different tools")
    registration = later.from_earlier(earlier)
    if registration.motion is None:
        doubts.append(f"the visits could not be aligned: {registration.problem}")
    elif not registration.same_head:
        doubts.append("the heads do not match, which may mean another scanner or another person")
    return doubts


def _remarks(later: Visit, whole: bool, margin: float | None) -> list[str]:
    remarks = ["whole lesions are compared, as not every lesion has a core"] if whole else []
    if margin is None and later.tool:
        remarks.append("only the voxel size counts as noise; give the masks' own noise as --change_margin")
    elif margin is None:
        remarks.append("this model's own noise was never measured; `calfuse calibrate` on whole volumes does that")
    return remarks


def _needs_whole_lesions(visits: Sequence[Visit]) -> bool:
    """A core cannot be compared with a whole lesion."""
    return len({lesion.measured for visit in visits for lesion in visit.lesions} - {""}) > 1
