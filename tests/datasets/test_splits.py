import numpy as np
import pandas as pd
import pytest

from calfuse import CalfuseError
from calfuse.datasets.splits import assign_folds, assign_splits

UNITS = np.repeat(np.arange(200), np.random.default_rng(0).integers(1, 15, 200))
TABLE = pd.DataFrame({"label": (UNITS % 4).astype(str), "split": ""})


@pytest.mark.parametrize("seed", range(3))
def test_units_stay_whole_and_each_class_gets_its_fraction(seed):
    splits = assign_splits(TABLE, UNITS, {"test": 0.2, "validation": 0.1}, seed)
    assert pd.Series(splits).groupby(UNITS).nunique().max() == 1
    shares = pd.crosstab(TABLE["label"], splits, normalize="index")
    np.testing.assert_allclose(shares[["test", "validation"]], [[0.2, 0.1]] * 4, atol=0.02)


def test_the_test_split_depends_on_the_seed_and_not_on_the_validation_fraction():
    first, same, other = (
        assign_splits(TABLE, UNITS, {"test": 0.2, "validation": fraction}, seed) == "test"
        for fraction, seed in ((0.1, 1), (0.3, 1), (0.1, 2))
    )
    assert (first == same).all() and (first != other).any()


def test_a_users_own_splits_are_kept():
    table = TABLE.assign(split=np.where(UNITS < 10, "validation", "train"))
    assert assign_splits(table, UNITS, {"validation": 0.3}, 0).tolist() == table["split"].tolist()


def test_one_patient_for_each_class_cannot_be_split():
    with pytest.raises(CalfuseError, match="Too few separate patients"):
        assign_splits(TABLE, UNITS % 4, {"validation": 0.1}, 0)


def test_folds_keep_patients_whole_and_classes_even():
    table = pd.DataFrame({"group": np.arange(120) // 3, "label": np.arange(120) // 3 % 2, "path": "a"})
    table["fold"] = assign_folds(table, 5, seed=0)
    assert table.groupby("group")["fold"].nunique().max() == 1
    assert pd.crosstab(table["fold"], table["label"]).to_numpy().tolist() == [[12, 12]] * 5
    with pytest.raises(CalfuseError, match="more than one site"):
        assign_folds(table.assign(site=(np.arange(120) > 40).astype(str)), "site", seed=0)
