"""One patient's visits, aligned with each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from calfuse.errors import CalfuseError, anonymous
from calfuse.scans.grid import Grid
from calfuse.studies.measuring.coarse_head import CoarseHead, voxel_positions
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.measuring.registration import is_same_head, to_other_visit

# A lesion this near an earlier one is the same, since neither the outlines nor the alignment are exact.
_SAME_WITHIN_MM = 5


@dataclass(frozen=True, eq=False)
class VisitImage:
    """As much of a scan as comparing it needs. `lesions`, `outline` and `whole` are samples of positions in mm."""

    head: CoarseHead
    grid: Grid
    # False where the scan was blanked, as by skull stripping or cropping.
    shown: np.ndarray
    lesions: dict[int, np.ndarray]
    outline: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, grid: Grid, mask: np.ndarray, whole: np.ndarray) -> "VisitImage":
        return cls(
            head=CoarseHead.of(voxels, grid),
            grid=grid,
            shown=ndimage.binary_fill_holes(voxels > np.nanmin(voxels)),
            lesions={int(number): voxel_positions(mask == number, grid) for number in np.unique(mask[mask > 0])},
            outline=voxel_positions(mask, grid, 20_000),
            whole=voxel_positions(whole, grid, 20_000),
        )

    def share_shown(self, positions: np.ndarray, motion: np.ndarray) -> float:
        """The share of another visit's positions that this scan shows. `motion` leads from that visit to this."""
        if not len(positions):
            return 1.0
        index = apply_affine(np.linalg.inv(self.grid.affine) @ motion, positions)
        return float(ndimage.map_coordinates(self.shown, index.T, order=0, mode="grid-constant").mean())

    def lesions_near(self, positions: np.ndarray, other: "VisitImage", motion: np.ndarray) -> dict[int, int]:
        """For each of this scan's lesions, how many of the `other` visit's positions come near it, if any do."""
        reach = _SAME_WITHIN_MM + max(self.grid.steps.max(), other.grid.steps.max()) / 2
        moved = apply_affine(motion, positions)
        apart = {one: KDTree(own).query(moved, distance_upper_bound=reach)[0] for one, own in self.lesions.items()}
        return {number: count for number, own in apart.items() if (count := int(np.isfinite(own).sum()))}

    def new_lesions(self, earlier: "VisitImage", motion: np.ndarray) -> list[int]:
        """The numbers of the lesions at whose place the earlier scan shows none."""
        known = {number for own in earlier.lesions.values() for number in self.lesions_near(own, earlier, motion)}
        unknown = {number: own for number, own in self.lesions.items() if number not in known}
        return [number for number, own in unknown.items() if earlier.share_shown(own, np.linalg.inv(motion)) > 0.5]


@dataclass(frozen=True)
class Registration:
    """`motion` leads from the earlier visit's positions to the later one's. Without one, `problem` says why."""

    motion: np.ndarray | None = None
    same_head: bool = False
    problem: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Visit:
    """`tool` drew the outlines, and is empty if the model did. `size_doubts` say why its volumes may be wrong."""

    patient: str
    study: str
    lesions: Sequence[Lesion]
    load: Callable[[], VisitImage]
    patient_is_guessed: bool = False
    date: str = ""
    session: str = ""
    sequence: str = ""
    tool: str = ""
    whole_ml: float | None = None
    size_doubts: Sequence[str] = ()
    # A possible tumor has no outline, and so no volume.
    is_measured: bool = True
    _registrations: dict["Visit", Registration] = field(default_factory=dict, init=False)

    @property
    def name(self) -> str:
        return self.date or self.session

    @cached_property
    def image(self) -> VisitImage:
        return self.load()

    def volume_ml(self, whole: bool = False) -> float:
        if whole and self.whole_ml is not None:
            return self.whole_ml
        return sum(lesion.volume_ml or 0 for lesion in self.lesions) if self.is_measured else np.nan

    def from_earlier(self, earlier: "Visit") -> Registration:
        if earlier not in self._registrations:
            try:
                motion = to_other_visit(earlier.image.head, self.image.head)
                registration = Registration(motion, is_same_head(earlier.image.head, self.image.head, motion))
            except CalfuseError as error:
                registration = Registration(problem=anonymous(str(error)))
            self._registrations[earlier] = registration
        return self._registrations[earlier]


def percent_change(earlier_ml: float | None, later_ml: float | None) -> float | None:
    if not earlier_ml or later_ml is None or np.isnan(earlier_ml + later_ml):
        return None
    return round(100 * (later_ml / earlier_ml - 1), 1)
