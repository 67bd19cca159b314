"""The rules that ship: that of checkpoint formats 1 and 2, and the shipped model's own."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from calfuse.inference.decide import decide
from calfuse.inference.description import Description
from calfuse.inference.infer import Inference
from calfuse.inference.regions import Evidence, core_score
from calfuse.inference.rule import Rule
from calfuse.reading.grid import FROM_LPS, Grid
from calfuse.reading.scan import Metadata, Scan
from calfuse.runs.checkpoint import find_checkpoint, read_description

DESCRIPTION = Description("any", ["glioma", "meningioma", "no_tumor"], 24)
SHIPPED = read_description(find_checkpoint(None)).rule
GLIOMA, MENINGIOMA = (0.99, 0.01), (0.01, 0.99)
LARGE, SMALL = np.s_[2:12, 2:12], np.s_[18:22, 18:22]
both_rules = pytest.mark.parametrize("rule", [Rule(), SHIPPED], ids=["format 2", "shipped"])


def finding(rule, *spots, count=24, thickness=5.0):
    """Each spot has its slices, its cells, its logit and its types' probabilities. A cell is a voxel 4 mm wide."""
    tumor, types = np.full((count, 24, 24), -8.0), np.zeros((count, 2, 24, 24))
    for slices, cells, strength, shares in spots:
        for number in slices:
            tumor[number][cells] = strength
            types[number][(slice(None), *cells)] = np.log(shares)[:, None, None]
    grid = Grid((24, 24, count), FROM_LPS @ np.diag([4, 4, thickness, 1]), 2)
    evidence = Evidence(tumor, tumor, types, thickness, grid.voxel_ml)
    rows, flags = pd.DataFrame({"estimated": [False] * count, "reason": ""}), pd.DataFrame({"reason": [""]})
    inference = Inference(evidence, grid, np.tile(np.eye(2, 3), (count, 1, 1)), grid.from_stack, rows, flags)
    return decide(Scan.of_volume(np.empty(grid.shape), grid, Metadata()), inference, DESCRIPTION, rule)


@both_rules
def test_nothing_seen_is_no_tumor(rule):
    found = finding(rule)
    assert (found.prediction, found.lesions, found.defer, found.volume_ml) == ("no_tumor", [], False, 0)
    assert found.confidence > 0.95 and not found.mask.any()


@both_rules
def test_two_tumors_are_two_lesions_each_with_its_type_even_on_the_same_slices(rule):
    found = finding(rule, (range(5, 9), SMALL, 9, MENINGIOMA), (range(4, 11), LARGE, 7, GLIOMA))
    assert [(one.number, one.prediction) for one in found.lesions] == [(1, "glioma"), (2, "meningioma")]
    assert [one.volume_ml for one in found.lesions] == pytest.approx([100 * 7 * 0.08, 16 * 4 * 0.08])
    assert (found.mask[5, 5, 7], found.mask[20, 20, 7], found.prediction, found.key_slice) == (1, 2, "glioma", 7)


@both_rules
def test_presence_is_decided_before_the_type(rule):
    found = finding(rule, (range(4, 11), LARGE, rule.even_at + rule.spread * logit(0.64), (0.55, 0.45)))
    assert found.probabilities == pytest.approx({"glioma": 0.352, "meningioma": 0.288, "no_tumor": 0.36}, abs=2e-3)
    assert found.prediction == "glioma" and found.mask.any()


@both_rules
def test_a_speck_does_not_beat_a_large_tumor(rule):
    found = finding(rule, (range(3), np.s_[20:21, 20:21], 12, MENINGIOMA), (range(6, 21), LARGE, 6, GLIOMA))
    assert (found.prediction, found.key_slice) == ("glioma", 13) and found.lesions[0].volume_ml == pytest.approx(120)


@both_rules
@pytest.mark.parametrize("cells", [LARGE, np.s_[3:5, 3:5]])
def test_a_clear_tumor_on_one_thick_slice_is_found_or_deferred(rule, cells):
    found = finding(rule, ([7], cells, 8, GLIOMA), thickness=6)
    assert found.prediction == "glioma" or (found.defer and "slice 7 shows" in found.reasons[0])
    assert found.key_slice == 7 or found.defer


def test_format_2s_rule_asks_thin_slices_for_as_many_millimetres():
    spot = ([6, 7, 8], LARGE, 6, GLIOMA)
    assert [finding(Rule(), spot, thickness=one).prediction for one in (5, 1)] == ["glioma", "no_tumor"]


def test_the_shipped_rule_asks_for_a_core_of_some_size():
    assert SHIPPED.core_ml > 0
    sizes = [finding(SHIPPED, ([6, 7], np.s_[3 : 3 + side, 3 : 3 + side], 8, GLIOMA), thickness=1) for side in (2, 6)]
    assert [one.prediction for one in sizes] == ["no_tumor", "glioma"]


def test_the_core_is_what_so_many_cells_reach():
    assert [core_score(np.array([1.0, 9, 5, 3]), cells) for cells in (0, 1, 2, 2.5)] == [9, 9, 5, 4]


def test_the_rules_own_threshold_defers():
    spot = (range(4, 11), LARGE, 9, (0.85, 0.15))
    assert [finding(replace(Rule(), defer_below=least), spot).defer for least in (0.8, 0.9)] == [False, True]
