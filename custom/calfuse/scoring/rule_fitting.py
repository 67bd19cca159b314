"""Fitting a checkpoint's rule for scans on whole volumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from calfuse.calibration.scans import fit_change_margin, fit_presence, fit_scan_deferral, fit_scan_familiarity
from calfuse.inference.decide import decide
from calfuse.inference.description import Description
from calfuse.inference.infer import Inference
from calfuse.inference.judge import judge
from calfuse.inference.predictor import Predictor
from calfuse.inference.regions import find_regions
from calfuse.inference.rule import Rule
from calfuse.inference.studies import Case
from calfuse.reading.scan import Scan
from calfuse.scoring.cases import is_right, label_of, outline_scores
from calfuse.transforms.shifts import moved

FEWEST_OF_EACH = 3
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
# Another level must gain this much mean Dice over the checkpoint's own.
_WORTH = 0.005
_FOLDS = 10


@dataclass(frozen=True, eq=False)
class Volume:
    """A volume that the network has read. Its scan keeps no voxels, and `truth` lists those of its mask.

    `again` is a second reading of a volume with a tumor, turned and shifted a little.
    """

    scan: Scan
    inference: Inference
    label: str
    truth: tuple[np.ndarray, ...]
    again: Inference | None = None

    @classmethod
    def of(cls, case: Case, predictor: Predictor, seed: int) -> "Volume":
        assert case.reference is not None
        again = judge(moved(case.scan, seed), predictor).inference if case.reference.any() else None
        label, scan = label_of(case, predictor.description.absent), replace(case.scan, voxels=np.empty(0))
        return cls(scan, case.finding.inference, label, case.reference.nonzero(), again)

    def row(self, description: Description, rule: Rule) -> dict[str, Any]:
        """Its answer under this rule, scored as `evaluate` would."""
        finding, reference = decide(self.scan, self.inference, description, rule), np.zeros(self.scan.grid.shape, bool)
        reference[self.truth] = True
        scores = outline_scores(finding, reference, distances=False)
        answer = {"label": self.label, "prediction": finding.prediction, "confidence": finding.confidence}
        answer |= {
            "p_label": finding.probabilities[self.label],
            "dice": scores.get("dice"),
            "volume_ml": finding.volume_ml,
        }
        return answer | {name: scores[name] for name in scores.keys() & {"found"}}

    def scores(self, rule: Rule) -> dict[bool, float]:
        """The best score of a region on the true tumor, and of one elsewhere.

        Tumor-free volumes seldom have had contrast, so the rest of a patient's head is the harder test.
        """
        evidence = self.inference.evidence
        cells = np.rint(apply_affine(np.linalg.inv(self.inference.from_cells), np.transpose(self.truth))).astype(int)
        true = np.zeros(evidence.map.shape, bool)
        true[tuple(cells.clip(0, np.array(true.shape) - 1).T)] = True
        regions = reversed(find_regions(evidence, rule))
        return {bool(one.strength[true[one.start : one.start + len(one.strength)]].any()): one.score for one in regions}


def fit_rule(volumes: Sequence[Volume], description: Description, target_error: float) -> tuple[Rule, pd.DataFrame]:
    """The rule, and each volume's answer before and after. After is under odds fitted without that patient."""
    rule = replace(
        description.rule, level=_best_level([one for one in volumes if one.label != description.absent], description)
    )
    patients = pd.factorize(pd.Series([one.scan.metadata.patient or k for k, one in enumerate(volumes)]))[0] % _FOLDS
    scores = [one.scores(rule) for one in volumes]

    def fitted(among: np.ndarray) -> Rule:
        tumor, score = np.array([pair for k in np.flatnonzero(among) for pair in scores[k].items()]).T
        even_at, spread = fit_presence(score, tumor > 0, rule.even_at, rule.spread)
        return replace(rule, even_at=even_at, spread=spread)

    rules = {fold: fitted(patients != fold) for fold in set(patients)}
    table = pd.DataFrame(
        {"patient": one.scan.metadata.patient, "stage": stage}
        | one.row(description, used)
        | _moved(one, description, used)
        for one, fold in zip(volumes, patients, strict=True)
        for stage, used in (("before", description.rule), ("after", rules[fold]))
    )
    table["right"] = is_right(table, description.classes, description.absent)
    after = table.query("stage == 'after'")
    distances = np.array([one.inference.flags["distance"].median() for one in volumes])
    return replace(
        fitted(patients >= 0),
        defer_below=fit_scan_deferral(after["confidence"].to_numpy(), after["right"].to_numpy(), target_error),
        unfamiliar_above=fit_scan_familiarity(distances) if description.unfamiliar_above else None,
        change_margin=fit_change_margin(*after[["volume_ml", "moved_ml"]].to_numpy(float).T),
        fitted_on=len(volumes),
    ), table


def _moved(volume: Volume, description: Description, rule: Rule) -> dict[str, Any]:
    again = volume.again and decide(volume.scan, volume.again, description, rule)
    return {"moved_prediction": again and again.prediction, "moved_ml": again and again.volume_ml}


def _best_level(tumors: Sequence[Volume], description: Description) -> float:
    own = description.rule.level
    if tumors[0].inference.evidence.map[0].size == 1:
        return own
    dice = {
        level: np.mean([one.row(description, replace(description.rule, level=level))["dice"] for one in tumors])
        for level in {*_LEVELS, own}
    }
    return max(sorted(dice), key=lambda level: dice[level] + (_WORTH if level == own else 0))
