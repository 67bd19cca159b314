"""The shipped model's rule, and those of earlier checkpoint formats as they are read today."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec
from scipy.special import expit, logit

from calfuse import legacy
from calfuse.inference.description import Description
from calfuse.inference.predictor import FAR_FROM_TRAINING
from calfuse.locations import find_checkpoint
from calfuse.runs.checkpoint import read_description
from calfuse.scans.grid import FROM_LPS, Grid
from calfuse.scans.masks.mask import Mask
from calfuse.scans.scan import Metadata, Scan
from calfuse.studies.measuring.registration import Alignment
from calfuse.studies.verdicts.decide import decide, guided_filter
from calfuse.studies.verdicts.external_mask import ExternalMask, with_external_mask
from calfuse.studies.verdicts.infer import Inference, find_regions
from calfuse.studies.verdicts.localize import with_place
from calfuse.studies.verdicts.regions import Evidence, Region, core_score
from calfuse.studies.verdicts.rule import Rule, probability
from calfuse.studies.verdicts.verdict import study_finding

DESCRIPTION = Description("any", ["glioma", "meningioma", "no_tumor"], 24)
SHIPPED = Rule.of(read_description(find_checkpoint(None)).rule)
FORMAT_3 = Rule.of(legacy.rule({"span": 0, "core_ml": 0.5, "even_at": 2.2, "level": 0.5}))
BY_PEAK = Rule(by_peak=True, span=0, weights={"bias": -2, "peak": 1, "gland": -4}, level=0.5)
THREE = replace(DESCRIPTION, classes=["glioma", "meningioma", "no_tumor", "pituitary"])
AT_SELLA, ELSEWHERE = (Alignment(to_mni=from_matvec(np.eye(3), [78, 80, up])) for up in (-47, 20))
GLIOMA, MENINGIOMA = (0.99, 0.01), (0.01, 0.99)
LARGE, SMALL = np.s_[2:12, 2:12], np.s_[18:22, 18:22]
each_rule = pytest.mark.parametrize("rule", [Rule(), FORMAT_3, SHIPPED], ids=["format 2", "format 3", "shipped"])


def finding(
    rule, *spots, count=24, thickness=5.0, cores=None, description=DESCRIPTION, alignment=None, second_view=None
):
    """Each spot has its slices, its cells, its logit and its types' probabilities. A cell is a voxel 4 mm wide."""
    tumor, types = np.full((count, 24, 24), -8.0), np.zeros((count, len(description.types), 24, 24))
    for slices, cells, strength, shares in spots:
        for number in slices:
            tumor[number][cells] = strength
            types[number][(slice(None), *cells)] = np.log(shares)[:, None, None]
    grid = Grid((24, 24, count), FROM_LPS @ np.diag([4, 4, thickness, 1]), 2)
    core = None if cores is None else np.full_like(tumor, -8)
    for place in cores or ():
        core[place] = 6
    views = np.stack([tumor] if second_view is None else [tumor, tumor.clip(max=second_view)])
    evidence = Evidence(views.mean(0), views.mean(0), types, thickness, grid.voxel_ml, core, views)
    regions = [replace(one, thick=thickness > 2.5) for one in find_regions(evidence, rule)]
    rows, flags = pd.DataFrame({"estimated": [False] * count, "reason": ""}), pd.DataFrame({"reason": [""]})
    inference = Inference(regions, grid, np.tile(np.eye(2, 3), (count, 1, 1)), grid.from_stack, rows, flags)
    inference = replace(inference, alignment=alignment, evidence=evidence)
    inference = replace(inference, regions=[with_place(one, inference, description) for one in regions])
    return decide(Scan.of_volume(np.empty(grid.shape), grid, Metadata()), inference, description, rule)


@each_rule
def test_nothing_seen_is_no_tumor(rule):
    found = finding(rule)
    assert (found.prediction, found.lesions, found.defer, found.volume_ml) == ("no_tumor", [], False, 0)
    assert found.presence == "none_seen" and not found.candidates
    assert found.confidence > 0.95 and not found.mask.any()


@each_rule
def test_two_tumors_are_two_lesions_each_with_its_type_even_on_the_same_slices(rule):
    found = finding(rule, (range(5, 9), SMALL, 11, MENINGIOMA), (range(4, 11), LARGE, 7, GLIOMA))
    assert [(one.number, one.prediction) for one in found.lesions] == [(1, "glioma"), (2, "meningioma")]
    assert [one.volume_ml for one in found.lesions] == pytest.approx([100 * 7 * 0.08, 16 * 4 * 0.08])
    assert (found.mask[5, 5, 7], found.mask[20, 20, 7], found.prediction, found.key_slice) == (1, 2, "glioma", 7)


@pytest.mark.parametrize("rule", [Rule(), FORMAT_3, BY_PEAK])
def test_presence_is_decided_before_the_type(rule):
    found = finding(rule, (range(4, 11), LARGE, rule.threshold + logit(0.64), (0.55, 0.45)))
    assert found.probabilities == pytest.approx({"glioma": 0.352, "meningioma": 0.288, "no_tumor": 0.36}, abs=2e-3)
    assert found.prediction == "glioma" and found.mask.any()


@each_rule
def test_a_speck_does_not_beat_a_large_tumor(rule):
    found = finding(rule, (range(3), np.s_[20:21, 20:21], 12, MENINGIOMA), (range(6, 21), LARGE, 6, GLIOMA))
    assert (found.prediction, found.key_slice) == ("glioma", 13) and found.lesions[0].volume_ml == pytest.approx(120)


@each_rule
@pytest.mark.parametrize("cells", [LARGE, np.s_[3:5, 3:5]])
def test_a_clear_tumor_on_one_thick_slice_is_found_or_deferred(rule, cells):
    found = finding(rule, ([7], cells, 8, GLIOMA), thickness=6)
    assert found.prediction == "glioma" or (
        found.presence == "possible" and found.defer and "(slice 7" in found.reasons[0]
    )
    assert found.key_slice == 7 or found.defer


def test_format_2s_rule_asks_thin_slices_for_as_many_millimetres():
    spot = ([6, 7, 8], LARGE, 6, GLIOMA)
    assert [finding(Rule(), spot, thickness=one).prediction for one in (5, 1)] == ["glioma", "no_tumor"]


def test_a_small_plain_spot_is_a_tumor_by_its_peak_and_possible_under_a_rule_that_asks_for_size():
    spot = ([6, 7], np.s_[3:5, 3:5], 8, GLIOMA)
    assert [finding(rule, spot, thickness=1).presence for rule in (SHIPPED, FORMAT_3)] == ["tumor", "possible"]


def test_a_weak_region_defers_the_scan_and_says_where_it_is():
    found = finding(BY_PEAK, ([9], np.s_[20:21, 4:5], 1, GLIOMA), ([15], SMALL, -2, GLIOMA))
    assert (found.presence, found.prediction, found.defer, found.mask.any()) == (
        "possible",
        "indeterminate",
        True,
        False,
    )
    assert found.volume_ml is None and np.isnan(found.confidence)
    (candidate,) = found.candidates
    assert (candidate.key_slice, found.key_slice, candidate.voxel) == (9, 9, (4, 20, 9))
    assert candidate.presence == found.tumor_probability == pytest.approx(0.269, abs=1e-3)


def test_thick_slices_have_their_own_odds():
    rule, spot = replace(BY_PEAK, weights=BY_PEAK.weights | {"thick": -3}), (range(4, 11), LARGE, 4, GLIOMA)
    assert [finding(rule, spot, thickness=one).presence for one in (1, 5)] == ["tumor", "possible"]


def test_one_lesion_gives_the_scan_its_type_and_its_confidence():
    found = finding(BY_PEAK, (range(4, 11), LARGE, 2.04, GLIOMA), (range(5, 9), SMALL, 9, MENINGIOMA))
    (lesion,), (candidate,) = found.lesions, found.candidates
    assert (found.prediction, found.confidence) == ("meningioma", pytest.approx(lesion.confidence))
    assert (
        found.defer and candidate.presence == pytest.approx(0.51, abs=1e-3) and found.volume_ml == pytest.approx(5.12)
    )


def test_the_mask_is_the_core_or_else_the_whole_lesion():
    spots = (range(4, 11), LARGE, 7, GLIOMA), (range(5, 9), SMALL, 9, GLIOMA)
    found = finding(BY_PEAK, *spots, cores=[np.s_[6:9, 3:9, 3:9]])
    assert [one.measured for one in found.lesions] == ["core", "whole"] and found.measured == "mixed"
    sizes = [(one.volume_ml, one.whole_ml) for one in found.lesions]
    assert sizes == [pytest.approx((108 * 0.08, 700 * 0.08)), pytest.approx((64 * 0.08, 64 * 0.08))]
    assert np.count_nonzero(found.mask) == 108 + 64 and np.count_nonzero(found.whole) == 700 + 64


def test_two_cores_in_one_field_of_edema_are_two_lesions():
    field = (range(4, 11), np.s_[2:8, 2:22], 7, GLIOMA)
    found = finding(BY_PEAK, field, cores=[np.s_[6:9, 3:7, 3:7], np.s_[6:9, 3:6, 17:20]])
    assert [one.volume_ml for one in found.lesions] == pytest.approx([48 * 0.08, 27 * 0.08])
    assert found.whole_ml == pytest.approx(7 * 120 * 0.08)


def test_only_a_lesion_at_the_sella_is_pituitary():
    spot = (range(4, 7), SMALL, 9, (0.02, 0.01, 0.97))
    found = [
        finding(BY_PEAK, spot, thickness=2, description=THREE, alignment=one) for one in (AT_SELLA, ELSEWHERE, None)
    ]
    assert [(one.prediction, one.defer) for one in found[::2]] == [("pituitary", False), ("pituitary", True)]
    assert found[1].probabilities["pituitary"] < 1e-9 and found[1].type_confidence == pytest.approx(0.505, abs=1e-3)


def test_on_thick_slices_what_may_be_the_normal_gland_is_never_a_confident_answer():
    gland, glioma = (range(4, 7), SMALL, 7, (0.02, 0.01, 0.97)), (range(4, 11), LARGE, 9, (0.98, 0.01, 0.01))
    alone, beside = (
        finding(BY_PEAK, *spots, description=THREE, alignment=AT_SELLA) for spots in ([gland], [gland, glioma])
    )
    assert alone.prediction == "pituitary" and alone.defer and "normal pituitary gland" in alone.reasons[0]
    assert [one.prediction for one in beside.lesions] == ["glioma"] and len(beside.candidates) == 1 and beside.defer


def test_a_spot_of_the_normal_glands_size_is_listed_as_such_alone_or_beside_a_tumor():
    gland, glioma = (range(5, 7), SMALL, 2.5, (0.02, 0.01, 0.97)), (range(4, 11), LARGE, 7, (0.98, 0.01, 0.01))
    alone = finding(BY_PEAK, gland, description=THREE, alignment=AT_SELLA)
    beside, elsewhere = (
        finding(BY_PEAK, gland, glioma, description=THREE, alignment=one) for one in (AT_SELLA, ELSEWHERE)
    )
    named = [[one.probably for one in found.candidates] for found in (alone, beside, elsewhere)]
    assert named == [["normal pituitary gland"], ["normal pituitary gland"], ["glioma"]]
    assert alone.presence == "possible" and not beside.defer and elsewhere.defer


def test_every_candidate_is_listed():
    spots = [([number], SMALL, 1, MENINGIOMA) for number in range(0, 24, 2)]
    found = finding(BY_PEAK, *spots)
    assert sorted(one.key_slice for one in found.candidates) == list(range(0, 24, 2))
    assert {one.probably for one in found.candidates} == {"meningioma"}


@pytest.mark.parametrize("peak, other_view", [(12, -1), (4, -8)], ids=["likely on average", "faint on average"])
def test_a_region_that_only_one_view_shows_is_a_candidate(peak, other_view):
    spot = (range(4, 11), LARGE, peak, GLIOMA)
    assert [finding(BY_PEAK, spot, second_view=one).presence for one in (peak, other_view)] == ["tumor", "possible"]


def test_format_5s_numbers_give_a_region_the_probability_that_they_did():
    stored = {"by_peak": True, "other_planes": True, "even_at": 3.8, "spread": 1.6}
    weights = Rule.of(legacy.rule(stored | {"thick_even_at": 8.4, "thick_spread": 3.1, "size_weight": 2})).weights
    thick = Region(0, np.ones((1, 1, 1)), None, np.ones(1), peak=7, volume_ml=5)
    assert probability(thick, weights) == pytest.approx(expit((7 + 2 * np.log(5) - 8.4) / 3.1))
    thin = replace(thick, thick=False, other_planes=(2, -3))
    assert probability(thin, weights) == pytest.approx(expit(((7 + 2 - 3) / 3 - 3.8) / 1.6))


def test_a_mistyped_number_or_weight_is_refused():
    for numbers, meant in (({"levle": 0.3}, "level"), ({"weights": {"paek": 1}}, "peak")):
        with pytest.raises(ValueError, match=f"Did you mean {meant}"):
            Rule.of(numbers)


def test_the_guided_filter_moves_an_outline_towards_the_images_edge():
    guide = np.tile(np.where(np.arange(40) < 20, 2.0, 1.0), (8, 8, 1))
    values = np.tile(expit((21.5 - np.arange(40)) / 2), (8, 8, 1))
    filtered = guided_filter(values, guide, np.ones(3))[4, 4]
    assert (values[4, 4] >= 0.6).sum() == 21 and (filtered >= 0.6).sum() == 20
    assert np.diff(filtered).argmin() == 19


def test_a_doubted_type_defers_by_its_own_threshold():
    rule = replace(BY_PEAK, type_doubt=0.4, type_defer_below=0.75, defer_below=0.9)
    sure, unsure = (finding(rule, (range(4, 11), LARGE, 9, shares)) for shares in (GLIOMA, (0.85, 0.15)))
    assert (sure.defer, sure.type_confidence) == (False, pytest.approx(0.794, abs=1e-3))
    assert unsure.defer and unsure.reasons == ("its type is uncertain",)


def test_the_core_is_what_so_many_cells_reach():
    assert [core_score(np.array([1.0, 9, 5, 3]), cells) for cells in (0, 1, 2, 2.5)] == [9, 9, 5, 4]


def test_the_rules_own_threshold_defers():
    spot = (range(4, 11), LARGE, 9, (0.85, 0.15))
    assert [finding(Rule(defer_below=least), spot).defer for least in (0.8, 0.9)] == [False, True]


def test_a_likely_place_outside_a_given_mask_defers_the_scan_and_one_inside_does_not():
    own = finding(BY_PEAK, (range(4, 9), LARGE, 8, GLIOMA), (range(15, 18), SMALL, 2.5, GLIOMA))
    scan, both = Scan.of_volume(np.empty(own.grid.shape), own.grid, Metadata()), own.mask > 0
    both[own.candidates[0].voxel] = True
    lacking, holding = (
        with_external_mask(own, ExternalMask.of(Mask(mask, mask), scan), scan, DESCRIPTION, BY_PEAK)
        for mask in (own.mask > 0, both)
    )
    assert lacking.defer and "another tumor" in lacking.reasons[0] and not lacking.opinion.disputed
    assert not holding.defer and not holding.candidates


def test_a_study_keeps_the_flag_of_a_series_that_may_be_its_contrast_t1():
    plain = finding(BY_PEAK)
    far, other = (replace(plain, unfamiliar_reason=why) for why in (FAR_FROM_TRAINING, "it looks like T2"))
    assert study_finding([far, plain], has_contrast=False, lost_series=False)[1].unfamiliar
    assert study_finding([other, plain], has_contrast=True, lost_series=False)[1].unfamiliar
    assert not study_finding([other, plain], has_contrast=False, lost_series=False)[1].unfamiliar
