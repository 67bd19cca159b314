"""One number for each lesion through all of a patient's visits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calfuse.measuring.change import nearness, share_shown
from calfuse.results.rows import Row
from calfuse.workflows.visits import Visit


@dataclass(frozen=True)
class _Track:
    """Where a lesion was last seen: the visit, and its numbers there."""

    visit: Visit
    lesions: list[int]

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([self.visit.seen.lesions.get(one, np.empty((0, 3))) for one in self.lesions])


def track_lesions(visits: Sequence[Visit], lesions: Mapping[Any, Row]) -> list[Row]:
    """Lesions that merge go on as one of their tracks, and the parts of one that splits share its track.

    A track gets a row with no lesion and 0 ml where a scan shows its place and nothing there.
    """
    tracks: dict[int, _Track] = {}
    rows = []
    for visit in visits:
        found, gone, unaligned = _followed(tracks, visit)
        scan = visit.row
        known = {name: scan[name] for name in ("patient", "study")} | {"date": visit.name, "flagged": visit.is_flagged}
        numbers = range(1, scan["lesions"] + 1)
        for number in numbers:
            doubted = unaligned and number not in found
            track = found.setdefault(number, max([0, *tracks, *found.values()]) + 1)
            lesion = lesions[scan["study"], scan["path"], scan["series"], number]
            sizes = {name: lesion.get(name) for name in ("volume_ml", "longest_diameter_mm", "measured")}
            reason = "it may be an earlier lesion, as the visits could not be aligned" if doubted else ""
            rows.append(known | {"track": track, "lesion": number, **sizes, "reason": reason})
        rows += [known | {"track": track, "volume_ml": 0.0, "reason": "none seen at its place"} for track in gone]
        tracks |= {track: _Track(visit, [one for one in numbers if found[one] == track]) for track in found.values()}
    return sorted(rows, key=lambda row: row["track"])


def _followed(tracks: Mapping[int, _Track], visit: Visit) -> tuple[dict[int, int], list[int], bool]:
    """The track of each lesion that has one, the tracks that are gone, and whether any could not be looked for."""
    claims, gone, unaligned = [], [], False
    for number, track in tracks.items():
        if (motion := visit.from_earlier(track.visit).motion) is None:
            unaligned = True
        elif near := nearness(track.places, track.visit.seen, visit.seen, motion):
            claims += [(-count / len(track.places), number, lesion) for lesion, count in near.items()]
        elif share_shown(track.places, motion, visit.seen) > 0.5:
            gone.append(number)
    found: dict[int, int] = {}
    for _, number, lesion in sorted(claims, key=lambda claim: (round(claim[0], 1), claim[1])):
        found.setdefault(lesion, number)
    return found, gone, unaligned
