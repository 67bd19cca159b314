"""A change between two visits, as changes.csv and the report show it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calfuse.measuring.change import LEAST_CHANGE_ML
from calfuse.report.page import Section
from calfuse.report.phrases import count


@dataclass(frozen=True, eq=False)
class Change:
    """`motion` leads from the earlier scan's millimetres to the later one's. The rest are the table's columns."""

    patient: str
    earlier: str
    later: str
    days: int | None
    earlier_ml: float
    later_ml: float
    change_percent: float | None
    new_lesions: int | None
    change: str
    earlier_study: str
    later_study: str
    reason: str
    motion: np.ndarray

    @property
    def summary(self) -> str:
        percent = "" if self.change_percent is None else f" ({self.change_percent:+.0f}%)"
        parts = [f"{self.earlier_ml:.1f} to {self.later_ml:.1f} ml{percent}", self.change.replace("_", " ")]
        return ", ".join(filter(None, [*parts, count(self.new_lesions, "new lesion") if self.new_lesions else ""]))


def changes_table(changes: Sequence[Change]) -> pd.DataFrame:
    table = pd.DataFrame([vars(change) for change in changes]).drop(columns="motion")
    return table.astype({"days": "Int64", "new_lesions": "Int64"})


def changes_section(changes: Sequence[Change], margin: float | None, named: bool) -> Section | None:
    if not changes:
        return None
    titles = {"patient": "Patient", "earlier": "Earlier", "later": "Later"} if named else {"row": "Row of changes.csv"}
    titles |= {"days": "Days", "earlier_ml": "Earlier, ml", "later_ml": "Later, ml", "change_percent": "Change, %"}
    titles |= {"new_lesions": "New lesions", "change": "Change", "reason": "Note"}
    table = changes_table(changes).assign(row=range(1, len(changes) + 1))[list(titles)].rename(columns=titles)
    text = "This model's own noise was never measured, so no change is called real."
    if margin is not None:
        text = (
            f"A change counts if one volume exceeds the other by over {margin:.0%} and {LEAST_CHANGE_ML} ml. "
            "That margin was measured on moved copies of scans, which differ less than real rescans do."
        )
    return Section("Between visits", text, [table.astype(object).fillna("–")])
