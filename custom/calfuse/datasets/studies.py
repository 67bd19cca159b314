"""Which of a study's series a model should judge."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from calfuse.datasets.masks import stem
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import CONTRAST_T1, NOT_SCANS, T1, family, kind_from_name


def list_scans(table: pd.DataFrame, shows_head: pd.Series, wanted: str, known: Collection[str] | None) -> pd.DataFrame:
    """A row for each volume in the image table, with the reason why it is `passed_over`, or nothing.

    `wanted` is `auto` for the best series of each study, `all`, or text to look for in descriptions and file names.
    `known` are the kinds of image that the model was trained on.
    """
    slices = table.assign(size=shows_head)[table["whole"].astype(bool)]
    scans = slices.drop_duplicates("volume").set_index("volume")
    scans["size"] = slices.groupby("volume")["size"].sum()
    scans["series"] = [series or stem(Path(path)) for series, path in zip(scans["series"], scans["path"], strict=True)]
    scans["study"] = [f"{row.patient} {row.study or _study_of(Path(row.path), row.kind)}" for row in scans.itertuples()]
    reasons = pd.Series("", scans.index, dtype=object)
    if wanted not in ("auto", "all"):
        reasons[~scans["series"].str.contains(wanted, case=False, regex=False)] = f"its name lacks {wanted!r}"
        if len(scans) and (reasons != "").all():
            raise CalfuseError(f"No series matches {wanted!r}. There are: {', '.join(scans['series'].unique()[:20])}.")
    elif wanted == "auto":
        reasons = reasons.mask(scans["kind"].isin(NOT_SCANS), "it is a " + scans["kind"])
    reasons[scans["size"] == 0] = "no slice shows a head"
    if wanted == "auto":
        ranked = scans[reasons == ""].assign(rank=lambda rows: [_rank(kind, known) for kind in rows["kind"]])
        for _, study in ranked.sort_values(["rank", "size"], ascending=[True, False], kind="stable").groupby("study"):
            best = study["kind"].iloc[0] or "another series"
            reasons[study.index[1:]] = [
                f"it is {kind or 'of an unknown kind'}, and {best} was preferred" for kind in study["kind"][1:]
            ]
    return scans.assign(passed_over=reasons)


def _rank(kind: str, known: Collection[str] | None) -> tuple[bool, int]:
    order = [CONTRAST_T1, T1, ""]
    return bool(known) and family(kind) not in (known or ()), order.index(kind) if kind in order else len(order)


def _study_of(path: Path, kind: str) -> str:
    """Volumes of one folder make a study if their names differ only in the words that name a sequence."""
    if not kind:
        return str(path)
    words = re.split(r"[\s_.]+", stem(path))
    if words[0].startswith("sub-"):  # BIDS
        return " ".join([str(path.parents[1]), *(word for word in words if word.startswith(("sub-", "ses-")))])
    parts = re.split(r"[\W_]+", stem(path))
    rest = [
        part for part in parts if not kind_from_name(part) and not re.fullmatch(r"(?i)pre|post|gd|gad|ce|c|ax|3d", part)
    ]
    return " ".join([str(path.parent), *rest])
