"""The predictions table, which metrics, comparisons and reports read in place of a network."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from calfuse.calibration.temperature import rescaled
from calfuse.errors import CalfuseError
from calfuse.evaluation.slices_table import FIRST, LAST, is_ours, slices_table, with_answers
from calfuse.scans.catalog.classes import class_names
from calfuse.scans.catalog.columns import LINKS, patient_column, users_column
from calfuse.scans.masks.pairing import UNTYPED_TUMOR
from calfuse.scans.tables import read_table, write_table

_FLAGS = ("defer", "unfamiliar", "estimated")
# Four classes rounded to two decimals can miss 1 by this much.
_ROUNDING = 0.021


@dataclass(frozen=True)
class Predictions:
    """`remark` is something that a reader of the figures should know about the table."""

    table: pd.DataFrame
    classes: list[str]
    remark: str = ""

    @classmethod
    def build(
        cls, rows: pd.DataFrame, probabilities: Tensor | np.ndarray, classes: Sequence[str], extra: Sequence[str] = ()
    ) -> "Predictions":
        return cls(with_answers(rows, np.asarray(probabilities), classes, extra), list(classes))

    @classmethod
    def of(cls, rows: pd.DataFrame, classes: Sequence[str], extra: Sequence[str] = ()) -> "Predictions":
        """From rows that hold their own probabilities."""
        return cls(slices_table(rows, classes, extra), list(classes))

    @classmethod
    def read(cls, path: Path, class_map: Mapping[str, str] | None = None, encoding: str | None = None) -> "Predictions":
        """Any model's table, with a `label` column and a `p_CLASS` or `logit_CLASS` column for each class."""
        table = read_table(path, ["label"], [*FIRST, *LAST], encoding)
        columns = _class_columns(table, "p") or _class_columns(table, "logits?")
        names = class_names(list(columns), class_map)
        by_class = {names[name]: column for name, column in columns.items()}
        if len(by_class) < max(2, len(columns)):
            raise CalfuseError(
                f"{path} needs one probability column for each class, such as p_glioma, or else its logits, such as "
                f"logit_glioma; it has {list(columns.values())}."
            )
        classes = sorted(by_class)
        numbers = table[[by_class[name] for name in classes]].apply(_numbers)
        probabilities, remark = (_probabilities if _class_columns(table, "p") else _softmax)(numbers, path)
        _require(table["label"] != "", path, "the label is empty")
        table["label"] = table["label"].map(class_names(table["label"], class_map, with_unknown_type(classes)))
        if "set" in table and not set("|".join(table["set"]).split("|")) <= set(classes):
            table = table.rename(columns={"set": users_column("set")})
        table = _typed(table, path)
        built = cls.build(table, probabilities, classes, list(table))
        if not len((scored := replace(built, remark=remark).scored()).table):
            raise CalfuseError(f"{path} has no slice that a network read and that shows a head.")
        return scored

    def scored(self, absent: str = "no_tumor") -> "Predictions":
        """Without air, and slices that the network skipped. If a label is only `tumor`, the types become that class."""
        kept = self.where(self.table["left_out"] != "no head") if "left_out" in self.table else self
        kept = kept.where(~kept.table["estimated"]) if "estimated" in kept.table else kept
        if set(kept.table["label"]) <= set(self.classes):
            return kept
        free = kept.probabilities[:, self.classes.index(absent)]
        rows = kept.table.assign(label=kept.table["label"].where(kept.table["label"] == absent, UNTYPED_TUMOR))
        probabilities, classes = torch.stack([free, 1 - free], 1), [absent, UNTYPED_TUMOR]
        merged = self.build(rows.drop(columns="set", errors="ignore"), probabilities, classes, self.extra)
        remark = "Some labels give no type, so the slices are scored as tumor or none."
        return replace(merged, remark=f"{self.remark} {remark}".strip())

    @property
    def extra(self) -> list[str]:
        """The user's own columns."""
        return [name for name in self.table if not is_ours(name)]

    def write(self, path: Path) -> None:
        write_table(self.table, path)

    @property
    def probabilities(self) -> Tensor:
        return torch.tensor(self.table[[f"p_{name}" for name in self.classes]].to_numpy(float))

    @property
    def labels(self) -> Tensor:
        return torch.tensor(pd.Index(self.classes).get_indexer(self.table["label"]), dtype=torch.long)

    @property
    def groups(self) -> Tensor:
        """What to resample: the audit's groups, else patients, else single rows."""
        return group_numbers(self.table.get("group", self.table.get("patient", pd.Series("", self.table.index))))

    def scaled(self, temperature: float) -> "Predictions":
        """With the logits divided by this. The flags and the sets, which followed the old confidence, are dropped."""
        rows = self.table.drop(columns=["defer", "set"], errors="ignore")
        built = self.build(rows, rescaled(self.probabilities, (temperature, ())), self.classes, self.extra)
        return replace(built, remark=self.remark)

    def where(self, mask: pd.Series | np.ndarray) -> "Predictions":
        return replace(self, table=self.table[mask].reset_index(drop=True))


def group_numbers(names: pd.Series) -> Tensor:
    """A row with no name is a group of its own."""
    names = names.fillna("").astype(str)
    return torch.tensor(np.where(names == "", len(names) + np.arange(len(names)), pd.factorize(names)[0]))


def with_unknown_type(classes: Sequence[str], absent: str = "no_tumor") -> list[str]:
    """The labels that can be scored. A mask with no label says only `tumor`, which any of the types then matches."""
    return [*classes, UNTYPED_TUMOR] if absent in classes and UNTYPED_TUMOR not in classes else list(classes)


def _class_columns(table: pd.DataFrame, prefix: str) -> dict[str, str]:
    """By the class as it is written there, its column."""
    found = (re.fullmatch(rf"(?:{prefix})[_ ](.+)", name, re.I) for name in table)
    return {one[1]: one[0] for one in found if one}


def _probabilities(numbers: pd.DataFrame, path: Path) -> tuple[np.ndarray, str]:
    """Rows that sum to 1, and a remark if they were rounded."""
    values, remark = numbers.to_numpy(float, copy=True), ""
    unit = _rounding_unit(values)
    valid = _are_probabilities(numbers, max(_ROUNDING, numbers.shape[1] * unit / 2 + 1e-9))
    advice = "Name logits as logit_CLASS, or apply softmax"
    _require(valid, path, f"the p_ columns must be numbers from 0 to 1 that sum to 1. {advice}")
    if unit and (zeros := int((values == 0).sum())):
        values[values == 0] = unit / 4  # The middle of what rounds to 0.
        remark = f"The probabilities are rounded to {unit:g}, so {zeros:,} zeros count as {unit / 4:g}. "
        remark += "NLL is approximate: export more digits."
    return values / values.sum(1, keepdims=True), remark


def _softmax(logits: pd.DataFrame, path: Path) -> tuple[np.ndarray, str]:
    _require(np.isfinite(logits.astype(float)).all(axis=1), path, "the logit_ columns must be numbers")
    if _are_probabilities(logits, _ROUNDING).all():
        raise CalfuseError(f"The logit_ columns of {path} hold probabilities. Name them as p_CLASS.")
    return special.softmax(logits.to_numpy(float), 1), ""


def _are_probabilities(numbers: pd.DataFrame, tolerance: float) -> pd.Series:
    return numbers.ge(0).all(axis=1) & numbers.le(1).all(axis=1) & (numbers.sum(axis=1) - 1).abs().le(tolerance)


def _numbers(column: pd.Series) -> pd.Series:
    """Nothing here reaches a thousand, so a comma can only be a decimal mark."""
    percent = column.str.endswith("%")
    numbers = pd.to_numeric(column.str.rstrip("% ").str.replace(",", "."), errors="coerce")
    return numbers.where(~percent, numbers / 100)


def _rounding_unit(numbers: np.ndarray) -> float:
    """0.01 for two decimals, and so on to four. 0 for more, and for hard answers of 0 and 1."""
    for unit in (1, 0.1, 0.01, 0.001, 0.0001):
        if np.allclose(numbers / unit, (numbers / unit).round(), 0, 1e-6):
            return min(0.01, unit) if unit < 1 else 0
    return 0


def _require(valid: pd.Series, path: Path, problem: str) -> None:
    if not valid.all():
        raise CalfuseError(f"{path}, line {valid.idxmin()}: {problem}.")


def _typed(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    if "patient" in table:
        table["patient"] = patient_column(table["patient"], path)
        if "link" not in table:  # Only the audit's groups outrank patients. Any other may be a study arm.
            table = table.rename(columns={"group": "given_group"})
    if "frame" in table:
        table["frame"] = _numbers(table["frame"]).round().astype("Int64")
    for name in set(_FLAGS) & set(table):
        text = table[name].str.lower()
        _require(text.isin(["true", "yes", "1", "false", "no", "0"]), path, f"{name} must be true or false")
        table[name] = text.isin(["true", "yes", "1"])
    for name in {"similarity", "distance"} & set(table):
        table[name] = _numbers(table[name])
    if "peak_in_mask" in table:
        table["peak_in_mask"] = table["peak_in_mask"].str.lower().map({"true": True, "false": False}).astype("boolean")
    if "slice" in table:
        _require(table["slice"].str.fullmatch(r"(\d{1,9}(\.0)?)?"), path, "slice must be a whole number")
        table["slice"] = _numbers(table["slice"]).astype("Int64")
    if "link" in table:
        table["link"] = table["link"].str.lower().replace("", "unknown")
        _require(table["link"].isin(LINKS), path, f"link must be one of {', '.join(LINKS)}")
    return table
