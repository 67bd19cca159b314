"""Train, validation and test splits that keep groups whole."""

import numpy as np
import pandas as pd

from calfuse.errors import CalfuseError


def assign_splits(table: pd.DataFrame, units: np.ndarray, fractions: dict[str, float], seed: int) -> np.ndarray:
    """Move whole units out of `train` until each named split holds about its fraction of every class.

    Splits that the table already gives are kept. Each split is drawn in turn, so a later fraction never changes an
    earlier split.
    """
    splits = table["split"].replace("", "train").to_numpy(dtype=object, copy=True)
    labels = table["label"].to_numpy()
    for step, (name, fraction) in enumerate(fractions.items()):
        if not fraction or name in splits:
            continue
        rows = np.flatnonzero(splits == "train")
        counts = pd.DataFrame({"unit": units[rows], "label": labels[rows]}).value_counts().unstack(fill_value=0)
        counts = counts.sort_index().sort_index(axis=1)
        targets = fraction * table["label"].value_counts()[counts.columns].to_numpy()
        taken = _draw(counts.to_numpy(), targets, np.random.default_rng([seed, step]))
        if not taken:
            raise CalfuseError(
                f"Too few separate patients to hold out a {name} split: {len(rows)} slices form {len(counts)} groups. "
                "Add patients, correct their numbers in a table, or pass --split_by image."
            )
        splits[rows[np.isin(units[rows], counts.index[taken])]] = name
    return splits


def _draw(counts: np.ndarray, targets: np.ndarray, random: np.random.Generator) -> list[int]:
    """Choose rows of a unit-by-class table whose sum comes near `targets`, leaving every class a unit to train on."""
    held, totals, taken = np.zeros_like(counts[0]), counts.sum(0), set()
    order = random.permutation(len(counts))
    for unit in order:
        after = held + counts[unit]
        if np.abs(after - targets).sum() < np.abs(held - targets).sum() and (after < totals).all():
            held = after
            taken.add(int(unit))
    # A class whose every unit overshoots its target still gets its smallest.
    for unit in order[np.argsort(counts[order].sum(1), kind="stable")]:
        after = held + counts[unit]
        if not held[counts[unit].argmax()] and (after < totals).all():
            held = after
            taken.add(int(unit))
    return sorted(taken)


def assign_folds(table: pd.DataFrame, folds: int | str, seed: int) -> np.ndarray:
    """Folds from 1 that keep each `group` whole: so many, alike in their classes, or one for each value of a column."""
    if isinstance(folds, str):
        values = table[folds].fillna("")
        if (values == "").any() or values.nunique() < 2:
            raise CalfuseError(f"To leave one {folds} out, every row needs one, and there must be two or more.")
        if len(crossing := table[values.groupby(table["group"]).transform("nunique") > 1]):
            raise CalfuseError(f"The patient or the copies of {crossing['path'].iloc[0]} lie in more than one {folds}.")
        return pd.factorize(values, sort=True)[0] + 1
    if table["group"].nunique() < folds:
        raise CalfuseError(f"{folds} folds need as many separate patients, and there are {table['group'].nunique()}.")
    from sklearn.model_selection import StratifiedGroupKFold  # It takes half a second.

    numbers = np.zeros(len(table), int)
    drawn = StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(table, table["label"], table["group"])
    for number, (_, held) in enumerate(drawn, 1):
        numbers[held] = number
    return numbers
