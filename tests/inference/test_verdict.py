import numpy as np
import pytest

from calfuse.inference.verdict import Rule, judge


def verdict(spots, count=20, thickness=5.0):
    """`spots` maps a slice to the cell where it is 99% sure of class 0. Class 1 is no tumor."""
    probabilities, maps = np.tile([0.005, 0.99, 0.005], (count, 1)), np.full((count, 12, 12), -8.0)
    for number, cell in spots.items():
        probabilities[number], maps[number][cell] = [0.99, 0.005, 0.005], 5
    return judge(probabilities, maps, 1, thickness, Rule(span=10, even_at=0))


@pytest.mark.parametrize("spots", [{}, {7: (3, 3)}, {0: (3, 3)}, {6: (1, 1), 7: (5, 9), 8: (10, 3)}])
def test_odd_slices_make_no_tumor(spots):
    found = verdict(spots)
    assert found.probabilities[1] > 0.9 and not found.cells.any()


def test_thin_slices_need_as_many_millimetres():
    three = dict.fromkeys([6, 7, 8], (3, 3))
    assert verdict(three).probabilities.argmax() == 0
    assert verdict(three, thickness=1).probabilities.argmax() == 1


def test_the_outline_and_the_key_slice_are_those_of_the_joined_tumor():
    found = verdict({6: (3, 3), 7: np.s_[3:5, 3:5], 8: (4, 4), 15: np.s_[8:12, 8:12]})
    assert found.key == 7 and found.probabilities == pytest.approx([0.99, 0.005, 0.005], abs=1e-3)
    assert (found.cells >= 1).sum((1, 2)).tolist() == [0] * 6 + [1, 4, 1] + [0] * 11
