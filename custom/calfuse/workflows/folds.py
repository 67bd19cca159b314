"""`train --folds`: cross-validation by patient or by a column, continuing from whatever is already there."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse import processes
from calfuse.datasets.slices import load_slices
from calfuse.datasets.splits import assign_folds
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import summarise
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT, Page
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import read_description
from calfuse.runs.planning import training_entries
from calfuse.scans.catalog.classes import absent_among
from calfuse.scans.catalog.columns import MAX_VALUES, own_column
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.series_selection import selected_entries
from calfuse.scans.tables import write_table
from calfuse.settings.commands import LOCAL_SETTINGS
from calfuse.settings.records import TrainSettings
from calfuse.workflows.launch import launch

logger = logging.getLogger(__name__)

_FOLDS = "folds.csv"


def cross_validate(chosen: TrainSettings) -> None:
    folder = chosen.output_dir
    continuing = chosen.resume and (folder / _FOLDS).exists()
    taken = (run.CONFIG, run.BEST, run.PREDICTIONS, REPORT)
    run.check_unused(folder, () if continuing else taken, "Choose another output_dir, or pass --resume True.")
    rows, config = _rows_by_fold(chosen), folder / run.CONFIG
    if continuing:
        run.check_same_settings(config, run.stored_config(config, "train"), chosen.config, *LOCAL_SETTINGS)
        run.check_same_data(folder, run.read_images(folder / _FOLDS), rows)
    places = [folder / f"fold-{number}" for number in range(1, rows["fold"].max() + 1)]
    processes.gather(None)
    with run.lock(folder):
        if processes.is_main():
            run.write_config({**chosen.config} | {"resume": False}, config)
            write_table(rows, folder / _FOLDS)
        for number, place in enumerate(places, 1):
            _run_fold(chosen, rows.assign(split=np.where(rows["fold"] == number, "test", "train")), place)
        if processes.is_main():
            _pool(chosen, places)


def _rows_by_fold(chosen: TrainSettings) -> pd.DataFrame:
    """The user's entries as a table, each with its patient as found, its `group` and its `fold` from 1."""
    entries = selected_entries(training_entries(chosen, held_out=["validation"]), chosen.series)
    slices = load_slices(entries, 1, chosen.cache_dir, absent=chosen.absent_class)
    table = slices.table.assign(group=find_groups(Fingerprints.of(slices)))
    folds = own_column("folds", chosen.folds, slices.extra) if isinstance(chosen.folds, str) else chosen.folds or 0
    table["fold"] = assign_folds(table, folds, chosen.split_seed)
    known = table.drop_duplicates("entry").set_index("entry")[["patient", "digest", "group", "fold"]].to_dict("index")
    rows = pd.DataFrame([_as_row(entry) | known[k] for k, entry in enumerate(entries) if k in known])
    return rows[~(rows.duplicated("path") & rows["path"].map(lambda path: Path(path).is_dir()))].reset_index(drop=True)


def _as_row(entry: Entry) -> dict[str, object]:
    cells = {"path": entry.path, "label": entry.label, "slice": entry.slice, "frame": entry.frame}
    cells["mask"] = entry.masks[0] if len(entry.masks) == 1 else None
    return dict(entry.extra) | {name: "" if value is None else str(value) for name, value in cells.items()}


def _run_fold(chosen: TrainSettings, rows: pd.DataFrame, place: Path) -> None:
    if processes.gather((place / "evaluation" / REPORT).exists())[0]:
        logger.info("%s is already tested.", place.name)
        return
    table = place.with_suffix(".csv")
    if processes.is_main():
        write_table(rows.drop(columns=["digest", "group"]), table)
    processes.gather(None)
    shared = {"dataset_dir": table, "class_map": None, "encoding": None, "device": chosen.config["device"]}
    shared |= {"series": "all", "mask_labels": chosen.mask_labels}
    own = {"folds": None, "split": "train", "test_fraction": 0, "output_dir": place, "resume": True}
    as_asked = {name: chosen.config[name] for name in ("precision", "num_workers")}
    launch("train", {**chosen.config, **chosen.settings, **as_asked, **shared, **own}, finalize=False)
    own = {"checkpoint": place, "split": "test", "output_dir": place / "evaluation", "trust_code": True}
    if processes.is_main():
        shutil.rmtree(place / "evaluation", ignore_errors=True)  # What a stop left half written.
    processes.gather(None)
    launch("evaluate", shared | own | {"show_images": False}, finalize=False)


def _pool(chosen: TrainSettings, places: list[Path]) -> None:
    parts = [Predictions.read(place / "evaluation" / run.PREDICTIONS) for place in places]
    tables = [part.table.assign(group=part.table["fold"] + "-" + part.table["group"]) for part in parts]
    pooled = replace(parts[0], table=pd.concat(tables, ignore_index=True))
    pooled.write(chosen.output_dir / run.PREDICTIONS)
    by_column = isinstance(chosen.folds, str)
    by = None if len(places) > MAX_VALUES else str(chosen.folds) if by_column else "fold"
    summary = summarise(pooled, by, absent_among(pooled.classes, chosen.absent_class))
    design = f"one {chosen.folds} left out in turn" if by_column else f"{len(places)} folds by patient"
    subtitle = f"Cross-validation with {design}. Each slice was predicted by a model that had not seen its patient."
    paragraph = f"{methods(summary, read_description(places[0] / run.BEST))} {subtitle}"
    write_evaluation_report(Page(chosen.output_dir, subtitle, chosen.note), pooled, summary, paragraph)
