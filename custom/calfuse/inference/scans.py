"""From the predictions table to the scans table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calfuse.datasets.decoding import preview_name
from calfuse.datasets.entries import Entry
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.studies import list_scans
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs, run_model, tabulate
from calfuse.inference.verdict import Rule, Verdict, judge
from calfuse.predictions import Predictions
from calfuse.reading.reader import PICTURES, file_format
from calfuse.transforms.pipeline import onto_slice


@dataclass(frozen=True)
class Case:
    """One judged scan. `answer` is its row of the scans table, and `rows` are its slices' rows in the predictions."""

    answer: dict[str, Any]
    slices: SliceSet
    rows: np.ndarray
    cells: np.ndarray | None

    @property
    def key(self) -> int:
        """The key slice's position among the scan's rows."""
        return self.slices.table["slice"].tolist().index(self.answer["key_slice"])

    def previews(self) -> list[Path]:
        assert self.slices.previews is not None
        table = self.slices.table
        frame = None if pd.isna(table["frame"][0]) else int(table["frame"][0])
        numbers = table["slice"] * (table["path"].nunique() == 1 and len(table) > 1)
        return [
            self.slices.previews / preview_name(path, frame, int(n))
            for path, n in zip(table["path"], numbers, strict=True)
        ]

    def outlines(self) -> Iterator[np.ndarray]:
        """Each slice's mask, upright and at the slice's own size."""
        assert self.cells is not None
        size = self.slices.store["pixels"].shape[1]
        for cells, affine, shape in zip(self.cells, *map(self.slices.field, ("affine", "shape")), strict=True):
            yield onto_slice(cells, affine, size, shape) >= 1 if cells.max() >= 1 else np.zeros(shape, bool)


@dataclass(frozen=True)
class Judgement:
    """`predictions` say which slices were `left_out` of the verdicts, and `passed_over` lists those series."""

    predictions: Predictions
    cases: list[Case]
    passed_over: pd.DataFrame
    failed: pd.DataFrame

    def table(self) -> pd.DataFrame:
        """A scan that could not be read has a row too, with nothing but its `reason`."""
        scores = ["prediction", "confidence", *(f"p_{name}" for name in self.predictions.classes)]
        columns = [
            "path",
            "patient",
            "series",
            *scores,
            "defer",
            "unfamiliar",
            "key_slice",
            "volume_ml",
            "mask",
            "reason",
        ]
        table = pd.DataFrame([case.answer for case in self.cases] + self.failed.to_dict("records"))
        table = table.reindex(columns=[*columns, *(name for name in table if name not in columns)])
        return table.astype({"key_slice": "Int64", "defer": "boolean", "unfamiliar": "boolean"})


def assess(
    model: Model, entries: Sequence[Entry], series: str = "auto", previews: bool = False
) -> tuple[Judgement, SliceSet]:
    """From files to verdicts, outside any engine."""
    slices = load_slices(entries, model.pipeline(), whole_volumes=True, thumbnails=False, previews=previews)
    outputs = run_model(model, slices)
    return judge_scans(model.describe(), slices, tabulate(model, slices, outputs), outputs, series), slices


def judge_scans(
    description: Description,
    slices: SliceSet,
    predictions: Predictions,
    outputs: Outputs,
    series: str,
    rule: Rule | None = None,
) -> Judgement:
    table, head = slices.table, slices.shows_head()
    scans = list_scans(table, pd.Series(head), series, description.kinds)
    cases, members = [], table.groupby("volume").indices
    for volume, scan in scans[scans["passed_over"] == ""].iterrows():
        rows = members[volume][: len(set(table["slice"][members[volume]]))]  # A table may name a volume twice.
        cases.append(_case(description, slices, predictions, outputs, scan, rows, rule or Rule()))

    passed_over = scans[scans["passed_over"] != ""]
    left_out = (
        table["volume"].map("passed over: " + passed_over["passed_over"].astype(str)).fillna(slices.rows()["left_out"])
    )
    if (left_out != "").any():
        predictions = replace(predictions, table=predictions.table.assign(left_out=left_out))
    lost = slices.unreadable[~slices.unreadable["volume"].isin(scans.index)]
    lost = (
        lost[
            [
                file_format(Path(path)) not in PICTURES and "no image in it" not in problem
                for path, problem in zip(lost["path"], lost["problem"], strict=True)
            ]
        ]
        if len(lost)
        else lost
    )
    failed = lost[(lost["volume"] == "") | ~lost["volume"].duplicated()][["path", "problem"]].rename(
        columns={"problem": "reason"}
    )
    listed = passed_over[["path", "patient", "series", "kind", "passed_over"]].rename(columns={"passed_over": "reason"})
    return Judgement(predictions, cases, listed.reset_index(drop=True), failed)


def _case(
    description: Description,
    slices: SliceSet,
    predictions: Predictions,
    outputs: Outputs,
    scan: pd.Series,
    rows: np.ndarray,
    rule: Rule,
) -> Case:
    own, classes = replace(slices, table=slices.table.iloc[rows].reset_index(drop=True)), description.classes
    verdict, judged = (
        _verdict(description, own, predictions, outputs, rows, rule),
        predictions.table.iloc[rows][own.shows_head()],
    )
    confidence, reasons = float(verdict.probabilities.max()), []
    unfamiliar = "unfamiliar" in judged and judged["unfamiliar"].mean() > 0.5
    if unfamiliar:
        reasons.append(judged["reason"][judged["unfamiliar"]].mode()[0])
    if missing := int((slices.unreadable["volume"] == scan.name).sum()):
        reasons.append(f"{missing} of its files could not be read")
    answer = {
        "path": scan["path"] if own.table["path"].nunique() == 1 else str(Path(scan["path"]).parent),
        "patient": scan["patient"],
        "series": scan["series"],
        "prediction": classes[verdict.probabilities.argmax()],
        "confidence": confidence,
        **{f"p_{name}": p for name, p in zip(classes, verdict.probabilities.tolist(), strict=True)},
        "defer": confidence < (description.defer_below or 0) or bool(missing),
        "unfamiliar": bool(unfamiliar),
        "key_slice": int(own.table["slice"][verdict.key]),
        "reason": "; ".join(reasons + [scan["warning"]] * bool(scan["warning"])),
        **({"label": scan["scan_label"]} if scan["scan_label"] else {}),
        **{name: scan[name] for name in predictions.extra if name in scan},
    }
    return Case(answer, own, rows, verdict.cells)


def _verdict(
    description: Description, own: SliceSet, predictions: Predictions, outputs: Outputs, rows: np.ndarray, rule: Rule
) -> Verdict:
    """Over the slices that show a head, and then spread again over all."""
    head, classes = np.flatnonzero(own.shows_head()), description.classes
    probabilities = predictions.table[[f"p_{name}" for name in classes]].iloc[rows[head]].to_numpy(float)
    maps = outputs["map"][rows[head], 0].numpy() if "map" in outputs else None
    absent = classes.index(description.absent) if description.absent in classes else None
    verdict = judge(probabilities, maps, absent, float(own.field("voxel")[0, 2]), rule)
    cells = None
    if verdict.cells is not None:
        cells = np.zeros((len(rows), *verdict.cells.shape[1:]), np.float32)
        cells[head] = verdict.cells
    return Verdict(verdict.probabilities, int(head[verdict.key]), cells)
