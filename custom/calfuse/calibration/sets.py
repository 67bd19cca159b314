"""Conformal prediction sets, with the patient as the unit.

Slices of one patient are not exchangeable with a new patient's, but one slice drawn from each patient is (Dunn,
Wasserman and Ramdas 2023). A slice's score is one minus the probability of its true class.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from calfuse.errors import CalfuseError

_ALL = ""


def fit_set_scores(
    probabilities: ArrayLike, labels: ArrayLike, groups: ArrayLike, classes: Sequence[str]
) -> dict[str, list[float]]:
    """One score for each group, over all classes and for each class that occurs."""
    scores = 1 - np.take_along_axis(np.asarray(probabilities, float), np.asarray(labels)[:, None], 1)[:, 0]
    rows = pd.DataFrame({"score": scores, "label": labels, "group": groups}).sample(frac=1, random_state=0)
    parts = {_ALL: rows} | {classes[label]: part for label, part in rows.groupby("label")}
    return {name: sorted(part.drop_duplicates("group")["score"]) for name, part in parts.items()}


def patients_needed(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def check_coverage(scores: Mapping[str, Sequence[float]], coverage: float) -> None:
    if len(scores.get(_ALL, ())) < patients_needed(coverage):
        raise CalfuseError(
            f"A coverage of {coverage:g} needs {patients_needed(coverage)} calibration patients, and this checkpoint "
            f"records {len(scores.get(_ALL, ()))}. Lower --coverage, or run `calfuse calibrate` with more patients."
        )


def prediction_sets(
    probabilities: np.ndarray, scores: Mapping[str, Sequence[float]], classes: Sequence[str], coverage: float
) -> np.ndarray:
    """(N, C), true for the classes in each set. The guarantee is by class if every class seen has patients enough.

    The likeliest class is always in, so that no set is empty.
    """
    check_coverage(scores, coverage)
    by_class = min(map(len, scores.values())) >= patients_needed(coverage)
    used = [scores[name if by_class and name in scores else _ALL] for name in classes]
    limits = np.array([one[math.ceil((len(one) + 1) * coverage - 1e-9) - 1] for one in used])
    return (1 - probabilities <= limits) | (probabilities == probabilities.max(1, keepdims=True))
