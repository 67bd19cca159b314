"""Fitting a checkpoint's rule for scans on whole volumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import yaml
from nibabel.affines import apply_affine

from calfuse.calibration.scans import (
    MIN_CONFIDENCE,
    fit_change_margin,
    fit_possible,
    fit_presence,
    fit_scan_deferral,
    fit_scan_familiarity,
)
from calfuse.inference.description import Description
from calfuse.locations import CONFIGS
from calfuse.scans.scan import Scan
from calfuse.studies.results.records import Row
from calfuse.studies.scoring.scan_scores import is_right, label_of, outline_scores, whole_of
from calfuse.studies.scoring.shrinking import shrunk_cases
from calfuse.studies.verdicts.decide import decide
from calfuse.studies.verdicts.finding import POSSIBLE
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.predictor import ScanPredictor
from calfuse.studies.verdicts.regions import find_regions
from calfuse.studies.verdicts.rule import Rule, scan_rule, with_own_rule
from calfuse.studies.verdicts.study_loop import Case
from calfuse.transforms.shifts import moved

FOLDS = 10
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7)
# Another level must gain this much mean Dice over the checkpoint's own.
_WORTH = 0.005
# Real samples hold few small tumors, and the odds matter most for those.
_SMALL_ML = 1
_SCORING = ("by_peak", "size_weight", "even_at", "spread", "thick_even_at", "thick_spread")
Indices = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class Volume:
    """A volume that the network has read. Its scan keeps no voxels, and `truth` and `whole` list those of its masks.

    `samples` are what its regions teach the odds. `again` is a second reading of a volume with a tumor, turned and
    shifted a little.
    """

    path: str
    scan: Scan
    inference: Inference
    label: str
    truth: Indices
    whole: Indices | None
    samples: list[Row]
    again: Inference | None = None

    @classmethod
    def of(cls, case: Case, predictor: ScanPredictor, seed: int) -> "Volume":
        assert case.reference is not None
        description, inference = predictor.description, case.finding.inference
        again = judge(moved(case.scan, seed), predictor).inference if case.reference.any() else None
        small = shrunk_cases(case, predictor, [_SMALL_ML] if inference.evidence.voted else [])
        samples = _samples(case, predictor.rule)
        samples += [row for _, one in small for row in _samples(one, predictor.rule) if row["tumor"]]
        return cls(
            path=str(case.acquisition.entry.path),
            scan=replace(case.scan, voxels=np.empty(0)),
            inference=inference,
            label=label_of(case, description.absent),
            truth=case.reference.nonzero(),
            whole=None if case.whole_reference is None else case.whole_reference.nonzero(),
            samples=samples,
            again=again,
        )

    def row(self, description: Description, rule: Rule) -> Row:
        """Its answer under this rule, scored as `evaluate` would."""
        finding = decide(self.scan, self.inference, description, rule)
        whole = self._mask(self.whole) if self.whole else None
        scores = outline_scores(finding, self._mask(self.truth), whole, distances=False)
        names = ("presence", "tumor_probability", "prediction", "confidence", "volume_ml", "measured")
        answer = {"label": self.label} | {name: getattr(finding, name) for name in names}
        answer |= {
            "p_label": finding.probabilities.get(self.label, finding.tumor_probability),
            "dice": scores.get("dice"),
        }
        answer |= {name: scores[name] for name in ("found", "false", "whole_dice", "reference_ml") if name in scores}
        # How likely the likeliest candidate is that lies on no slice of the tumor.
        slices = {
            number for number, plane in self.scan.by_number(self._mask(self.whole or self.truth)).items() if plane.any()
        }
        away = [one.presence for one in finding.candidates if one.key_slice not in slices]
        return answer | {"false_candidate": max(away, default=0.0), "defer": finding.defer}

    def _mask(self, indices: Indices) -> np.ndarray:
        mask = np.zeros(self.scan.grid.shape, bool)
        mask[indices] = True
        return mask


def starting_rule(rule: Rule) -> Rule:
    """A rule that asks a map's regions for a size gives way to the recipe's, which goes by their peaks."""
    if rule.scoring.span or rule.scoring.by_peak:
        return rule
    recipe = yaml.safe_load((CONFIGS / "outline.yaml").read_bytes())["scan_rule"]
    return rule.updated(core_ml=0, **{name: recipe[name] for name in _SCORING})


def _samples(case: Case, rule: Rule) -> list[Row]:
    """The best score of a region on the true tumor, and of one elsewhere.

    Tumor-free volumes seldom have had contrast, so the rest of a patient's head is the harder test. Before its vote, a
    thin scan is like a thick one, and so it teaches both.
    """
    inference, rows = case.finding.inference, []
    cells = np.rint(apply_affine(np.linalg.inv(inference.from_cells), np.argwhere(whole_of(case)))).astype(int)  # type: ignore[arg-type]
    true = np.zeros(inference.evidence.map.shape, bool)
    true[tuple(cells.clip(0, np.array(true.shape) - 1).T)] = True
    unvoted = [replace(inference.evidence, confirmations=None)] if inference.evidence.voted else []
    for evidence in [inference.evidence, *unvoted]:
        regions = reversed(find_regions(evidence, rule))
        best = {bool(one.strength[true[one.start : one.start + len(one.strength)]].any()): one.score for one in regions}
        thick = rule.sampling.other_planes and not evidence.voted
        rows += [{"thick": thick, "tumor": tumor, "score": score} for tumor, score in best.items()]
    return rows


def fit_rule(volumes: Sequence[Volume], description: Description, target_error: float) -> tuple[Rule, pd.DataFrame]:
    """The rule, and each volume's answer before and after. After is under odds fitted without that patient."""
    description = with_own_rule(description)
    rule = _with_best_levels(volumes, description, starting_rule(scan_rule(description)))
    patients = pd.factorize(pd.Series([one.scan.metadata.patient or k for k, one in enumerate(volumes)]))[0] % FOLDS

    def fitted(among: np.ndarray) -> Rule:
        return _with_odds([one for one, used in zip(volumes, among, strict=True) if used], description.absent, rule)

    rules = {fold: fitted(patients != fold) for fold in set(patients)}
    table = pd.DataFrame(
        {"path": one.path, "patient": one.scan.metadata.patient, "stage": stage}
        | one.row(description, used)
        | _moved(one, description, used)
        for one, fold in zip(volumes, patients, strict=True)
        for stage, used in (("before", scan_rule(description)), ("after", rules[fold]))
    )
    table["right"] = is_right(table, description.classes, description.absent)
    after = table[(table["stage"] == "after") & (table["presence"] != POSSIBLE)]  # Those are deferred anyway.
    if rule.typing.type_defer_below:  # The type has its own threshold.
        present = np.maximum(after["tumor_probability"], 1 - after["tumor_probability"])
        after = after.assign(confidence=present, right=is_right(after, [], description.absent))
    # Only confident tumors set the margin, since the follow-up calls any other's change uncertain.
    sure = after[after["tumor_probability"] >= MIN_CONFIDENCE]
    distances = np.array([one.inference.flags["distance"].median() for one in volumes])
    return fitted(patients >= 0).updated(
        defer_below=fit_scan_deferral(after["confidence"].to_numpy(), after["right"].to_numpy(), target_error),
        unfamiliar_above=fit_scan_familiarity(distances) if description.unfamiliar_above else None,
        change_margin=fit_change_margin(*sure[["volume_ml", "moved_ml"]].to_numpy(float).T),
        fitted_on=len(volumes),
    ), table


def _with_odds(volumes: Sequence[Volume], absent: str, rule: Rule) -> Rule:
    samples = pd.DataFrame([row for one in volumes for row in one.samples], columns=["thick", "tumor", "score"])
    odds = {False: rule.detection.sigmoid(voted=True), True: rule.detection.sigmoid(voted=False)}
    for thick, rows in samples.groupby("thick"):
        odds[bool(thick)] = fit_presence(rows["score"].to_numpy(), rows["tumor"].to_numpy(), *odds[bool(thick)])
    rule = rule.updated(threshold=odds[False][0], spread=odds[False][1])
    if rule.sampling.other_planes:
        rule = rule.updated(thick_threshold=odds[True][0], thick_spread=odds[True][1])
    free = [one.samples[0] for one in volumes if one.label == absent]
    likeliest = np.array([rule.detection.probability(row["score"], voted=not row["thick"]) for row in free])
    return rule.updated(possible_above=fit_possible(likeliest, rule.detection.possible_above))


def _moved(volume: Volume, description: Description, rule: Rule) -> Row:
    again = volume.again and decide(volume.scan, volume.again, description, rule)
    names = {"moved_presence": "presence", "moved_prediction": "prediction", "moved_ml": "volume_ml"}
    return {column: again and getattr(again, name) for column, name in names.items()}


def _with_best_levels(volumes: Sequence[Volume], description: Description, rule: Rule) -> Rule:
    """A mask of one value may be of a core or of a whole lesion, so graded masks alone count if there are any."""
    tumors = [one for one in volumes if len(one.truth[0]) and one.inference.evidence.map[0].size > 1]
    graded = [one for one in tumors if one.whole and one.inference.evidence.core is not None]
    if not tumors:
        return rule
    dice = pd.DataFrame(
        {"level": level} | one.row(description, rule.updated(level=level, whole_level=level))
        for level in sorted({*_LEVELS, rule.outlining.level, rule.outlining.whole_level})
        for one in graded or tumors
    ).groupby("level")

    def best(column: str, own: float) -> float:
        means = dice[column].mean()
        return float((means + _WORTH * (means.index == own)).idxmax())

    rule = rule.updated(level=best("dice", rule.outlining.level))
    return rule.updated(whole_level=best("whole_dice", rule.outlining.whole_level)) if graded else rule
