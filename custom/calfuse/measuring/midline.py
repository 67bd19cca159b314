"""The plane about which a head is most nearly its own mirror image, and which side of it a lesion is on."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from calfuse.measuring.coarse import Coarse

# A lesion with less than this share on either side, or with its centre this near the plane, is on the midline.
_ONE_SIDE, _NEAR_MM = 0.75, 3.0
_TURNS = np.radians([-24, -12, 0, 12, 24])


@dataclass(frozen=True)
class Midline:
    """`normal` points to the patient's right."""

    point: np.ndarray
    normal: np.ndarray

    def distance(self, places: np.ndarray) -> np.ndarray:
        return (places - self.point) @ self.normal

    def side(self, places: np.ndarray) -> str:
        distances = self.distance(places)
        right = np.mean(distances > 0)
        if abs(distances.mean()) < _NEAR_MM or max(right, 1 - right) < _ONE_SIDE:
            return "midline"
        return "right" if right > 0.5 else "left"


def find_midline(head: Coarse) -> Midline:
    """The search starts from the scanner's own left and right, so a head may lie turned by up to about 35 degrees."""
    places = head.cranium[np.random.default_rng(0).integers(len(head.cranium), size=3000)]
    values, centre = head.at(places), head.cranium.mean(0)

    def plane(numbers: np.ndarray) -> Midline:
        normal = np.array([1, *np.tan(numbers[:2].clip(-0.7, 0.7))])
        return Midline(centre + [100 * numbers[2], 0, 0], normal / np.linalg.norm(normal))

    def asymmetry(numbers: np.ndarray) -> float:
        midline = plane(numbers)
        difference = np.abs(values - head.at(places - 2 * midline.distance(places)[:, None] * midline.normal))
        return float(np.nan_to_num(difference, nan=0.15).mean())

    start = min((np.array([yaw, roll, 0]) for yaw in _TURNS for roll in _TURNS), key=asymmetry)
    options = {"initial_simplex": np.vstack([start, start + 0.06 * np.eye(3)]), "xatol": 2e-3, "fatol": 1e-4}
    return plane(minimize(asymmetry, start, method="Nelder-Mead", options=options).x)
