"""Fitting a checkpoint's rule for scans on whole volumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from calfuse.calibration import scans as fitting
from calfuse.inference.description import Description
from calfuse.scans.masks.mask import Mask
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import dice
from calfuse.studies.results.records import Row
from calfuse.studies.scoring.scan_scores import is_right, label_of, outline_scores
from calfuse.studies.scoring.shrinking import shrunk_cases
from calfuse.studies.verdicts.decide import decide, draw_outlines
from calfuse.studies.verdicts.finding import POSSIBLE
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.regions import Region, nearest_indices
from calfuse.studies.verdicts.rule import Rule, ScanPredictor, at_best, features, sort_regions, with_own_rule
from calfuse.studies.verdicts.study_loop import Case
from calfuse.transforms.shifts import moved

FOLDS = 10
_LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7)
# Another level must gain this much mean Dice over the checkpoint's own.
_WORTH = 0.005
# Real samples hold few small tumors, and the weights matter most for those.
_SMALL_ML = 1
Indices = tuple[np.ndarray, ...]
# A region without its maps, and whether it is a tumor.
Sample = tuple[Region, bool]


@dataclass(frozen=True, eq=False)
class Volume:
    """A volume that the network has read. Its scan keeps no voxels, and `truth` and `whole` list those of its masks.

    `samples` are what its regions teach the rule. `again` is a second reading of a volume with a tumor, turned and
    shifted a little.
    """

    path: str
    scan: Scan
    inference: Inference
    label: str
    truth: Indices
    whole: Indices
    samples: list[Sample]
    again: Inference | None = None

    @classmethod
    def of(cls, case: Case, predictor: ScanPredictor, seed: int) -> "Volume":
        description, inference = predictor.description, case.finding.inference
        again = judge(moved(case.scan, seed), predictor).inference if case.truth.outline.any() else None
        small = shrunk_cases(case, predictor, [] if inference.regions[0].thick else [_SMALL_ML])
        return cls(
            path=str(case.acquisition.entry.path),
            scan=replace(case.scan, voxels=np.empty(0)),
            inference=replace(inference, evidence=None),
            label=label_of(case, description.absent),
            truth=case.truth.outline.nonzero(),
            whole=case.truth.whole.nonzero(),
            samples=_samples(case) + [sample for _, one in small for sample in _samples(one) if sample[1]],
            again=again and replace(again, evidence=None),
        )

    def row(self, description: Description, rule: Rule) -> Row:
        """Its answer under this rule, scored as `evaluate` would."""
        finding = decide(self.scan, self.inference, description, rule)
        truth = self.masks()
        scores = outline_scores(finding, truth, distances=False)
        names = ("presence", "tumor_probability", "prediction", "confidence", "volume_ml", "measured")
        answer = {"label": self.label} | {name: getattr(finding, name) for name in names}
        answer["p_label"] = finding.probabilities.get(self.label, finding.tumor_probability)
        answer["dice"] = scores.get("dice")
        answer |= {name: scores[name] for name in ("found", "false", "whole_dice", "reference_ml") if name in scores}
        # How likely the likeliest candidate is that lies on no slice of the tumor.
        planes = self.scan.by_number(truth.whole)
        away = [one.presence for one in finding.candidates if not planes[one.key_slice].any()]
        return answer | {"false_candidate": max(away, default=0.0), "defer": finding.defer}

    def masks(self) -> Mask:
        masks = Mask(np.zeros(self.scan.grid.shape, bool), np.zeros(self.scan.grid.shape, bool))
        masks.outline[self.truth] = masks.whole[self.whole] = True
        return masks


def _samples(case: Case) -> list[Sample]:
    """The regions that some view shows, and always the likeliest. A tumor has half of its strong cells in the mask."""
    inference, true, samples = case.finding.inference, case.truth.whole, []
    for region in (one for one in inference.regions if max(one.views) >= 0 or one is inference.regions[0]):
        if region.has_map:
            is_tumor = true[tuple(nearest_indices(inference.from_cells, region.cells, true.shape).T)].mean() >= 0.5
        else:
            is_tumor = inference.grid.stack(true)[region.cells[:, 0]].any()
        samples.append((replace(region, strength=np.empty(0), core=None), bool(is_tumor)))
    return samples


def fit_rule(volumes: Sequence[Volume], description: Description, target_error: float) -> tuple[Rule, pd.DataFrame]:
    """The rule, and each volume's answer before and after. After is under weights fitted without that patient."""
    description = with_own_rule(description)
    start = Rule.of(description.rule)
    rule = _with_best_levels(volumes, description, _with_weights(volumes, description.absent, start))
    patients = pd.factorize(pd.Series([one.scan.metadata.patient or k for k, one in enumerate(volumes)]))[0] % FOLDS

    def fitted_without(fold: int) -> Rule:
        others = [one for one, own in zip(volumes, patients, strict=True) if own != fold]
        return replace(_with_weights(others, description.absent, start), level=rule.level, whole_level=rule.whole_level)

    rules = {fold: fitted_without(fold) for fold in set(patients)}
    table = pd.DataFrame(
        {"path": one.path, "patient": one.scan.metadata.patient, "stage": stage}
        | one.row(description, used)
        | (_moved(one, description, used) if stage == "after" else {})
        for one, fold in zip(volumes, patients, strict=True)
        for stage, used in (("before", start), ("after", rules[fold]))
    )
    table["right"] = is_right(table, description.classes, description.absent)
    after = table[(table["stage"] == "after") & (table["presence"] != POSSIBLE)]  # Those are deferred anyway.
    if rule.type_defer_below:  # The type has its own threshold.
        present = np.maximum(after["tumor_probability"], 1 - after["tumor_probability"])
        after = after.assign(confidence=present, right=is_right(after, [], description.absent))
    # Only confident tumors set the margin, since the follow-up calls any other's change uncertain.
    sure = after[after["tumor_probability"] >= fitting.MIN_CONFIDENCE]
    distances = np.array([one.inference.flags["distance"].median() for one in volumes])
    return replace(
        rule,
        defer_below=fitting.fit_scan_deferral(after["confidence"].to_numpy(), after["right"].to_numpy(), target_error),
        unfamiliar_above=fitting.fit_scan_familiarity(distances) if description.unfamiliar_above else None,
        change_margin=fitting.fit_change_margin(*sure[["volume_ml", "moved_ml"]].to_numpy(float).T),
        fitted_on=len(volumes),
    ), table


def _with_weights(volumes: Sequence[Volume], absent: str, rule: Rule) -> Rule:
    if not (samples := [sample for one in volumes for sample in one.samples]):
        return rule
    table = pd.DataFrame(features(region) for region, _ in samples).reindex(columns=list(rule.weights)).fillna(0)
    is_tumor = np.array([one for _, one in samples])
    fitted = fitting.fit_weights(table.to_numpy(float), is_tumor, np.array([*rule.weights.values()]))
    weights = dict(zip(rule.weights, fitted.tolist(), strict=True))
    free = [one.inference.regions for one in volumes if one.label == absent]
    likeliest = [max(at_best(one, weights) for one in regions) for regions in free]
    return replace(rule, weights=weights, possible_above=fitting.fit_possible(np.array(likeliest), rule.possible_above))


def _moved(volume: Volume, description: Description, rule: Rule) -> Row:
    again = volume.again and decide(volume.scan, volume.again, description, rule)
    names = {"moved_presence": "presence", "moved_prediction": "prediction", "moved_ml": "volume_ml"}
    return {column: again and getattr(again, name) for column, name in names.items()}


def _with_best_levels(volumes: Sequence[Volume], description: Description, rule: Rule) -> Rule:
    """A mask of one value may be of a core or of a whole lesion, so graded masks alone count if there are any."""
    tumors = [one for one in volumes if len(one.truth[0]) and one.inference.regions[0].has_map]
    graded = [
        one for one in tumors if len(one.whole[0]) > len(one.truth[0]) and one.inference.regions[0].core is not None
    ]
    scores = []
    for one in graded or tumors:
        _, lesions, _ = sort_regions(one.inference.regions, rule)
        truth = one.masks()
        for level in {*_LEVELS, rule.level, rule.whole_level}:
            tried = replace(rule, level=level, whole_level=level)
            drawn = draw_outlines(lesions, one.inference, description.image_size, tried)
            of_whole = 0 if drawn.whole is None else dice(drawn.whole, truth.whole)
            scores.append((level, dice(drawn.mask, truth.outline), of_whole))
    means = pd.DataFrame(scores, columns=["level", "core", "whole"]).groupby("level").mean()

    def best(column: str, own: float) -> float:
        return float((means[column] + _WORTH * (means.index == own)).idxmax()) if scores else own

    whole_level = best("whole", rule.whole_level) if graded else rule.whole_level
    return replace(rule, level=best("core", rule.level), whole_level=whole_level)
