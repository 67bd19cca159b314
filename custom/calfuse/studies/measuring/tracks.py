"""One number for each lesion through all of a patient's visits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calfuse.studies.measuring.visits import Visit, percent_change

NOT_SEEN = "not seen"


@dataclass(frozen=True)
class TrackPoint:
    """A row of tracks.csv. `lesion` is the number in that visit's mask, and None where the track has no lesion."""

    patient: str
    track: int
    study: str
    date: str
    lesion: int | None = None
    volume_ml: float | None = None
    longest_diameter_mm: float | None = None
    measured: str = ""
    flagged: bool = False
    reason: str = ""
    baseline_change_percent: float | None = None
    nadir_change_percent: float | None = None

    @property
    def is_lost(self) -> bool:
        return self.reason == NOT_SEEN


@dataclass(frozen=True)
class _Sighting:
    """The visit in which a track was last seen, and its lesions' numbers there."""

    visit: Visit
    lesions: list[int]

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([self.visit.image.lesions.get(one, np.empty((0, 3))) for one in self.lesions])


@dataclass
class _Matches:
    """What became of the earlier tracks in one visit."""

    # By each lesion's number, its track.
    tracks: dict[int, int] = field(default_factory=dict)
    # By each track that lost its lesion to another, that other.
    merged: dict[int, int] = field(default_factory=dict)
    # The tracks at whose place the scan shows no lesion.
    absent: list[int] = field(default_factory=list)
    unaligned: bool = False


def track_lesions(visits: Sequence[Visit]) -> list[TrackPoint]:
    """Lesions that merge go on as one of their tracks, and the parts of one that splits share its track."""
    sightings: dict[int, _Sighting] = {}
    points: list[TrackPoint] = []
    for visit in visits:
        matches = _match(sightings, visit)
        last_track = max((point.track for point in points), default=0)
        points += _with_changes(_points(visit, matches, last_track), points)
        for track in matches.merged:
            del sightings[track]
        for track in set(matches.tracks.values()):
            sightings[track] = _Sighting(visit, [lesion for lesion, own in matches.tracks.items() if own == track])
    return sorted(points, key=lambda point: point.track)


def _match(sightings: Mapping[int, _Sighting], visit: Visit) -> _Matches:
    matches, claims = _Matches(), []
    for track, last in sightings.items():
        motion = visit.from_earlier(last.visit).motion
        if motion is None:
            matches.unaligned = True
        elif near := visit.image.lesions_near(last.positions, last.visit.image, motion):
            claims += [(-round(count / len(last.positions), 1), track, lesion) for lesion, count in near.items()]
        elif visit.image.share_shown(last.positions, motion) > 0.5:
            matches.absent.append(track)
    for _, track, lesion in sorted(claims):
        matches.tracks.setdefault(lesion, track)
    for _, track, lesion in sorted(claims):
        if track not in matches.tracks.values():
            matches.merged.setdefault(track, matches.tracks[lesion])
    return matches


def _points(visit: Visit, matches: _Matches, last_track: int) -> list[TrackPoint]:
    """This also gives each new lesion the next track."""
    point = TrackPoint(visit.patient, 0, visit.study, visit.name, flagged=bool(visit.size_doubts))
    points = []
    for lesion in visit.lesions:
        reasons = []
        if lesion.number not in matches.tracks:
            matches.tracks[lesion.number] = last_track = last_track + 1
            reasons += ["it may be an earlier lesion, as the visits could not be aligned"] if matches.unaligned else []
        track = matches.tracks[lesion.number]
        reasons += [f"lesion {other} has merged with it" for other, into in matches.merged.items() if into == track]
        sizes = {name: getattr(lesion, name) for name in ("volume_ml", "longest_diameter_mm", "measured")}
        points.append(replace(point, track=track, lesion=lesion.number, reason="; ".join(reasons), **sizes))
    merged = [replace(point, track=track, reason=f"merged into lesion {to}") for track, to in matches.merged.items()]
    if visit.tool:
        absent = replace(point, volume_ml=0.0, reason="not in the mask")
    else:  # The model may have missed the lesion, so its volume is unknown.
        absent = replace(point, flagged=True, reason=NOT_SEEN)
    return [*points, *merged, *(replace(absent, track=track) for track in matches.absent)]


def _with_changes(points: list[TrackPoint], earlier: list[TrackPoint]) -> list[TrackPoint]:
    """Each track's volume against its first, and against its smallest so far. A core is compared only with cores."""
    changed = []
    for point in points:
        now = list(_volumes(points, point).values()) if point.volume_ml is not None else []
        before = list(_volumes(earlier, point).values())
        if now and before:
            baseline, nadir = percent_change(before[0], now[0]), percent_change(min(before), now[0])
            point = replace(point, baseline_change_percent=baseline, nadir_change_percent=nadir)
        changed.append(point)
    return changed


def _volumes(points: list[TrackPoint], like: TrackPoint) -> dict[str, float]:
    """By study, the total volume of one track."""
    volumes: dict[str, float] = {}
    for point in points:
        comparable = point.measured == like.measured or not (point.lesion and like.lesion)
        if point.track == like.track and point.volume_ml is not None and comparable:
            volumes[point.study] = volumes.get(point.study, 0) + point.volume_ml
    return volumes
