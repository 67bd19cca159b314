"""The section on files that could not be read."""

import pandas as pd

from calfuse.report.page import MOST_ROWS, Section
from calfuse.report.pictures import short


def unreadable_section(unreadable: pd.DataFrame | None, named: bool) -> Section | None:
    if unreadable is None or not len(unreadable):
        return None
    table = pd.DataFrame({"File": unreadable["path"].map(short), "Cause": unreadable["problem"]})
    if not named:
        table = pd.DataFrame({"Row": range(1, len(table) + 1), "Cause": unreadable.get("_problem", "cannot be read")})
    return Section("Unreadable files", "These were left out. unreadable.csv lists them all.", [table.head(MOST_ROWS)])
