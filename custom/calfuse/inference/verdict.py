"""Slices joined into one answer for their scan. Pure functions of the model's outputs."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

_NOTHING = -20.0


@dataclass(frozen=True)
class Rule:
    """Chosen on validation volumes; docs/results.md has the table.

    Evidence must hold through most of `span` millimetres, and three slices at least. The scan's odds of a tumor are
    even where that evidence has the logit `even_at`. The outline follows `level` times the map's peak.
    """

    span: float = 10.0
    even_at: float = 1.0
    level: float = 0.2


@dataclass(frozen=True)
class Verdict:
    """`key` is the position of the slice that shows most. `cells` (K, h, w) are 1 or more inside the outline."""

    probabilities: np.ndarray
    key: int
    cells: np.ndarray | None = None


def judge(
    probabilities: np.ndarray, maps: np.ndarray | None, absent: int | None, thickness: float, rule: Rule
) -> Verdict:
    """From the slices' calibrated probabilities (K, C) and the logits of their maps (K, h, w), in order of position."""
    if absent is None:
        mean = probabilities.mean(0)
        return Verdict(mean, int(probabilities[:, mean.argmax()].argmax()))
    kinds = np.delete(probabilities, absent, 1) + 1e-300
    present = np.log(kinds.sum(1) / (probabilities[:, absent] + 1e-300)).clip(_NOTHING, -_NOTHING)
    shapes = np.zeros((len(present), 1, 1)) if maps is None else maps - maps.max((1, 2), keepdims=True)
    # Each slice's map, at the height of its calibrated answer, and let move by a cell from one slice to the next.
    evidence = ndimage.maximum_filter(shapes + present[:, None, None], (1, 3, 3))
    reach = max(1, round((rule.span / thickness - 1) / 2)) if thickness > 0 else 1
    window = min(2 * reach + 1, len(present) - 1 + len(present) % 2)
    joined = ndimage.median_filter(evidence, (window, 1, 1), mode="constant", cval=_NOTHING)

    peak = float(joined.max())
    parts = ndimage.label(joined >= min(peak, max(rule.even_at, 0)) - 1)[0]
    region = parts == parts.flat[joined.argmax()]
    strength = special.expit(evidence if maps is None else maps) * region
    weights = strength.sum((1, 2)) + 1e-300
    tumor = special.expit(peak - rule.even_at)
    kind = weights @ (kinds / kinds.sum(1, keepdims=True)) / weights.sum()
    answer = np.insert(tumor * kind, absent, 1 - tumor)
    found = maps is not None and answer.argmax() != absent
    cells = None if maps is None else strength / (rule.level * strength.max() + 1e-300) * found
    return Verdict(answer, int(weights.argmax()), cells)
