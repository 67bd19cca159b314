"""Fitting a checkpoint's rule for scans on whole volumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from calfuse.calibration.scans import fit_change_margin, fit_presence, fit_scan_deferral, fit_scan_familiarity
from calfuse.datasets.choosing import choose
from calfuse.datasets.loading import log_unreadable
from calfuse.datasets.studies import Study
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.finding import Finding
from calfuse.inference.judging import decide
from calfuse.inference.looking import NoHead, Sighting, look, readable
from calfuse.inference.predictor import Predictor
from calfuse.inference.rule import Rule
from calfuse.inference.verdict import find_regions
from calfuse.reading.scan import Scan
from calfuse.transforms.shifts import moved
from calfuse.workflows.inputs import share_of
from calfuse.workflows.scoring import References, label_of

FEWEST_OF_EACH = 3
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
# Another level must gain this much mean Dice over the checkpoint's own.
_WORTH = 0.005
_FOLDS = 10


@dataclass(frozen=True, eq=False)
class Sighted:
    """A volume that the network has read. Its scan keeps no voxels, and `truth` lists those of its mask.

    `again` is a second reading of a volume with a tumor, turned and shifted a little.
    """

    scan: Scan
    sighting: Sighting
    label: str
    truth: tuple[np.ndarray, ...]
    again: Sighting | None = None

    def finding(self, about: Description, rule: Rule) -> Finding:
        return decide(self.scan, self.sighting, about, rule)

    def scores(self, rule: Rule) -> dict[bool, float]:
        """The best score of a region on the true tumor, and of one elsewhere.

        Tumor-free volumes seldom have had contrast, so the rest of a patient's head is the harder test.
        """
        evidence = self.sighting.evidence
        cells = np.rint(apply_affine(np.linalg.inv(self.sighting.from_cells), np.transpose(self.truth))).astype(int)
        true = np.zeros(evidence.map.shape, bool)
        true[tuple(cells.clip(0, np.array(true.shape) - 1).T)] = True
        regions = reversed(find_regions(evidence, rule))
        return {bool(one.strength[true[one.start : one.start + len(one.strength)]].any()): one.score for one in regions}

    def dice(self, finding: Finding) -> float:
        assert finding.mask is not None
        return 2 * np.count_nonzero(finding.mask[self.truth]) / (np.count_nonzero(finding.mask) + len(self.truth[0]))

    def is_right(self, finding: Finding) -> bool:
        elsewhere = finding.mask is not None and len(self.truth[0]) and not finding.mask[self.truth].any()
        return finding.prediction == self.label and not elsewhere


def sight(studies: Sequence[Study], predictor: Predictor, series: str, twice: bool = True) -> list[Sighted]:
    about, sighted = predictor.description, list[Sighted]()
    for study in share_of(studies):
        for volume in choose(study.volumes, series, about.kinds).judged[: 1 if series == "auto" else None]:
            references = References()
            try:
                scan = references.read(volume)
            except CalfuseError as error:
                log_unreadable(str(volume.entry.path), str(error))
                continue
            truth = references.masks[volume]
            copies = [scan, moved(scan, len(sighted))] if twice and truth.any() else [scan]
            try:
                first, *again = (look(one, readable(one, about.rule), predictor, about.rule) for one in copies)
            except NoHead:
                continue
            label = label_of(volume, truth, about.absent)
            sighted.append(Sighted(replace(scan, voxels=np.empty(0)), first, label, truth.nonzero(), *again))
    return sighted


def fit_rule(volumes: Sequence[Sighted], about: Description, target_error: float) -> tuple[Rule, pd.DataFrame]:
    """The rule, and each volume's answer before and after. After is under odds fitted without that patient."""
    rule = replace(about.rule, level=_best_level([one for one in volumes if one.label != about.absent], about))
    patients = pd.factorize(pd.Series([one.scan.about.patient or k for k, one in enumerate(volumes)]))[0] % _FOLDS
    scores = [one.scores(rule) for one in volumes]

    def fitted(among: np.ndarray) -> Rule:
        tumor, score = np.array([pair for k in np.flatnonzero(among) for pair in scores[k].items()]).T
        even_at, spread = fit_presence(score, tumor > 0, rule.even_at, rule.spread)
        return replace(rule, even_at=even_at, spread=spread)

    rules = {fold: fitted(patients != fold) for fold in set(patients)}
    rows = [
        {"patient": one.scan.about.patient, "label": one.label, "stage": stage} | _answer(one, about, used)
        for one, fold in zip(volumes, patients, strict=True)
        for stage, used in (("before", about.rule), ("after", rules[fold]))
    ]
    after = (table := pd.DataFrame(rows)).query("stage == 'after'")
    distances = np.array([one.sighting.flags["distance"].median() for one in volumes])
    return replace(
        fitted(patients >= 0),
        defer_below=fit_scan_deferral(after["confidence"].to_numpy(), after["right"].to_numpy(), target_error),
        unfamiliar_above=fit_scan_familiarity(distances) if about.unfamiliar_above else None,
        change_margin=fit_change_margin(*after[["volume_ml", "moved_ml"]].to_numpy(float).T),
        fitted_on=len(volumes),
    ), table


def _answer(volume: Sighted, about: Description, rule: Rule) -> dict[str, object]:
    finding = volume.finding(about, rule)
    dice = volume.dice(finding) if finding.mask is not None and volume.label != about.absent else None
    answer = {"prediction": finding.prediction, "confidence": finding.confidence, "right": volume.is_right(finding)}
    answer |= {"p_label": finding.probabilities[volume.label], "dice": dice, "volume_ml": finding.volume_ml}
    again = volume.again and decide(volume.scan, volume.again, about, rule)
    return answer | {"moved_prediction": again and again.prediction, "moved_ml": again and again.volume_ml}


def _best_level(tumors: Sequence[Sighted], about: Description) -> float:
    own = about.rule.level
    if tumors[0].sighting.evidence.map[0].size == 1:
        return own
    dice = {
        level: np.mean([one.dice(one.finding(about, replace(about.rule, level=level))) for one in tumors])
        for level in {*_LEVELS, own}
    }
    return max(sorted(dice), key=lambda level: dice[level] + (_WORTH if level == own else 0))
