"""What `train` does before its first step: reading, checking and splitting the data."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calfuse import legacy, processes
from calfuse.datasets.slices import SliceSet, for_fitting, load_slices
from calfuse.datasets.splits import assign_splits
from calfuse.errors import CalfuseError
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups
from calfuse.inference.description import Description, check_format
from calfuse.inference.model import Model, pipeline_of
from calfuse.locations import find_checkpoint, is_shipped
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, read_description, read_tensors
from calfuse.runs.lineage import sequences_of, stored_fingerprints
from calfuse.runs.plan import Plan
from calfuse.scans.catalog import public
from calfuse.scans.catalog.classes import absent_among, class_names
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.series_selection import selected_entries
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.preprocessing.pipeline import papers_steps
from calfuse.settings.commands import COMMANDS, LOCAL_SETTINGS
from calfuse.settings.configs import merged, plain_data, shareable, stored_wiring
from calfuse.settings.fine_tuning import inherited
from calfuse.settings.records import TrainSettings

logger = logging.getLogger(__name__)


def plan_run(chosen: TrainSettings) -> Plan:
    """Read, check and split the data. This writes nothing into the run folder."""
    folder = chosen.output_dir
    has_model = any(os.path.exists(folder / name) for name in (run.BEST, run.LAST))
    # A run that ended before its first model leaves nothing to lose, and nothing to continue.
    has_crashed = not has_model and all(os.path.exists(folder / name) for name in (run.CONFIG, run.LOG))
    continuing = chosen.resume and os.path.exists(folder / run.CONFIG) and not has_crashed
    outputs = () if continuing or has_crashed else (run.CONFIG, run.BEST, run.LAST, run.SPLIT)
    run.check_unused(folder, outputs, "Choose another output_dir, or pass --resume True to continue that run.")
    parent = load_model(chosen.checkpoint, trust_code=chosen.trust_code) if chosen.checkpoint else None
    if continuing:
        _check_same_config(chosen, parent)
    if continuing or has_crashed:
        with run.lock(folder):
            pass  # Refuse a run that is still going before anything is added to its folder.
    resumed = _last_state(folder, chosen.epochs, chosen.val_interval) if continuing else None

    stored = resumed and parent and is_shipped(chosen.checkpoint) and resumed["state"]["network"].keys()
    if parent and stored and stored != parent.network.state_dict().keys():
        raise CalfuseError(f"Cannot continue in {folder}: {run.SHIPPED_MODEL_CHANGED}")
    if chosen.head_only and not parent:
        raise CalfuseError("head_only is for fine-tuning. Pass --checkpoint with the model to start from.")
    entries = selected_entries(training_entries(chosen), chosen.series, parent.describe().sequences if parent else None)
    slices = _read(chosen, entries)
    classes = sorted(set(slices.table["label"]))
    known = parent.describe().classes if parent and chosen.classes != "own" else []
    if all(absent_among(known, name) in known for name in classes):
        if lacking := sorted(set(known) - {absent_among(known, name) for name in classes}):
            logger.info("The data has no %s, which the model keeps. --classes own drops that.", " or ".join(lacking))
        classes = known
        names = class_names(slices.table["label"], classes=classes)
        entries = [replace(entry, label=names.get(entry.label, entry.label)) for entry in entries]
        slices = replace(slices, table=slices.table.assign(label=slices.table["label"].map(names)))
    slices = _with_stored_splits(slices, folder) if resumed else _with_new_splits(slices, chosen)
    for name, counts in _counts(slices.table, classes).items():
        logger.info("%s: %d slices (%s)", name, sum(counts.values()), ", ".join(f"{c} {n}" for c, n in counts.items()))
    if absent_among(classes, chosen.absent_class) not in classes:
        logger.info(
            "No class is known to mean no tumor, so the model gives only its classes. --absent_class names one."
        )
    validation = slices.where(slices.table["split"] == "validation")
    if chosen.select_by == "dice" and not (chosen.use_masks and validation.field("area").any()):
        raise CalfuseError("select_by dice needs a recipe that outlines, such as outline.yaml, and validation masks.")
    if parent:
        _name_held_out(slices.table)
    watched = {name: _read_watched(chosen, source, classes) for name, source in (chosen.watch or {}).items()}
    describe = partial(_describe, slices, classes, chosen, parent)
    return Plan(folder, slices, classes, describe, resumed, parent, entries, watched)


def _check_same_config(chosen: TrainSettings, parent: Model | None) -> None:
    path = chosen.output_dir / run.CONFIG
    stored = run.stored_config(path, "train")
    if parent:
        overlay = inherited(stored, parent.describe().network, parent.describe().transforms)
        stored = merged(stored, stored_wiring(overlay))
    run.check_same_settings(path, stored, chosen.config, *LOCAL_SETTINGS, "epochs", "scan_rule")


def _name_held_out(table: pd.DataFrame) -> None:
    """Whoever fine-tunes on a few corrected scans expects each of them to be learned from."""
    for split, rows in table[table["split"] != "train"].groupby("split"):
        names = rows[["patient", "volume", "path"]].apply(lambda cells: next(filter(None, cells)), axis=1).unique()
        listed = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
        advice = "A split column in the table chooses otherwise."
        logger.info("Held out for %s, and so not trained on: %s. %s", split, listed, advice)


def _read(chosen: TrainSettings, entries: list[Entry]) -> SliceSet:
    pipeline, masks = pipeline_of(_transforms(chosen), chosen.image_size), chosen.use_masks
    slices = load_slices(
        entries, pipeline, chosen.cache_dir, masks=masks, two_maps=chosen.two_maps, absent=chosen.absent_class
    )
    if masks:
        logger.info("%d slices have a mask that is not empty.", np.count_nonzero(slices.field("area")))
    return for_fitting(slices)


def _read_watched(chosen: TrainSettings, source: Path, classes: list[str]) -> SliceSet:
    """The part of a set that `evaluate` would score."""
    entries = find_labelled(source, "test", classes=classes, **chosen.reading)
    return _read(replace(chosen, use_masks=False), selected_entries(entries, chosen.series))


def training_entries(chosen: TrainSettings, held_out: Sequence[str] = ("validation", "test")) -> list[Entry]:
    lists = {"train": chosen.written("train::dataset::data"), "validation": chosen.written("validate::dataset::data")}
    if (data := {split: items for split, items in lists.items() if items is not None}) and "train" not in data:
        raise CalfuseError("validate#dataset#data needs train#dataset#data beside it.")
    source = chosen.dataset_dir or (Path.cwd() if data else public.download(public.BRISC))
    return find_labelled(source, chosen.split.replace("auto", "train"), held_out=held_out, data=data, **chosen.reading)


def _transforms(chosen: TrainSettings) -> list[dict[str, Any]]:
    return chosen.written("preprocessing::transforms") or papers_steps(chosen.image_size)


def _last_state(folder: Path, epochs: int, val_interval: int) -> dict[str, Any] | None:
    if not (folder / run.LAST).exists():
        if (folder / run.BEST).exists() and read_description(folder / run.BEST).epoch > val_interval:
            raise CalfuseError(f"{folder} has lost its {run.LAST}, so it cannot continue. Use a new output_dir.")
        return None
    if not (folder / run.BEST).exists():
        raise CalfuseError(f"{folder} has lost its {run.BEST}. Restore it from a copy, or use a new output_dir.")
    read_description(folder / run.BEST)  # It may outlast every epoch to come, so it must be sound.
    state = read_tensors(folder / run.LAST)
    if "epoch" not in state or "format_version" not in state:
        raise CalfuseError(f"{folder / run.LAST} is not the training state of a calfuse run.")
    check_format(state["format_version"])
    if state["epoch"] > epochs:
        raise CalfuseError(f"epochs is {epochs}, but the run in {folder} has already finished {state['epoch']}.")
    if state["processes"] != processes.count():
        raise CalfuseError(f"The run in {folder} had {state['processes']} processes, and now has {processes.count()}.")
    return legacy.training_state(state)


def _with_stored_splits(slices: SliceSet, folder: Path) -> SliceSet:
    stored = Fingerprints.load(folder / run.FINGERPRINTS).table
    if len(stored) == len(slices):
        slices = replace(slices, table=slices.table.assign(patient=legacy.patients_of_split(stored, slices.table)))
    run.check_same_data(folder, stored, slices.table)
    given = slices.table["split"]
    if len(moved := slices.table["path"][~given.isin(["", "train"]) & (given != stored["split"])]):
        raise CalfuseError(f"Cannot continue in {folder}: {moved.iloc[0]} has moved to another split.")
    return replace(slices, table=slices.table.assign(group=stored["group"], split=stored["split"]))


def _with_new_splits(slices: SliceSet, chosen: TrainSettings) -> SliceSet:
    table = slices.table
    classes = sorted(set(table["label"][table["split"].isin(["", "train"])]))
    if len(classes) < 2:
        raise CalfuseError(f"Training needs two or more classes, and found only {classes}. Give each class a folder.")
    if untrained := sorted({*table["label"], *slices.unreadable["label"]} - set(classes)):
        raise CalfuseError(f"The class {untrained[0]!r} has no readable training image.")
    groups = find_groups(Fingerprints.of(slices))
    units = groups if chosen.split_by == "patient" else np.arange(len(table))
    fractions = {"test": chosen.test_fraction, "validation": chosen.validation_fraction}
    table = table.assign(group=groups, split=assign_splits(table, units, fractions, chosen.split_seed))
    leaked = (table["split"] != "train") & table["group"].isin(table["group"][table["split"] == "train"])
    if leaked.any():
        logger.warning("Warning: %d held-out slices share a patient or a copy with training slices.", leaked.sum())
    return replace(slices, table=table)


def _describe(slices: SliceSet, classes: list[str], chosen: TrainSettings, parent: Model | None) -> Description:
    table = slices.table
    local = (*LOCAL_SETTINGS, "note")
    recipe = {name: plain_data(value) for name, value in chosen.settings.items() if name not in local}
    recipe |= {"pretrained": bool(chosen.pretrained), "processes": processes.count()}
    overlay, withheld = shareable(COMMANDS["train"].wiring(chosen.config))
    recipe |= {"overlay": overlay, "withheld": withheld, "unreadable": len(slices.unreadable)}
    recipe |= {"distinct_slices": len(table[table["split"] == "train"].drop_duplicates(["digest", "slice", "frame"]))}
    if not (chosen.data_name or chosen.dataset_dir or chosen.written("train::dataset::data")):
        recipe["data_name"] = "BRISC2025"
    public_slices = sum(bool(public.public_patient(digest)) for digest in table["digest"])
    if parent:  # The terms of the earlier data and weights still apply.
        earlier = parent.describe()
        known = stored_fingerprints(find_checkpoint(chosen.checkpoint), earlier)[1]
        recipe |= {"fine_tuned": True, "pretrained": earlier.recipe.get("pretrained", False), "ancestry_known": known}
        public_slices += earlier.public_slices
    return Description(
        architecture=chosen.architecture,
        classes=classes,
        image_size=chosen.image_size,
        mirror_average=chosen.mirror_average,
        note=chosen.note,
        split_digest=run.split_digest(table),
        recipe=recipe,
        public_slices=public_slices,
        counts=_counts(table, classes),
        sequences=sequences_of(table, absent_among(classes, chosen.absent_class), parent),
        # A packaged train.json has its trained model as network_def, which is where `monai.bundle.load` looks.
        network=chosen.written("untrained_def") or chosen.written("network_def"),
        transforms=_transforms(chosen),
        rule=(parent.describe().rule_for_new_weights() if parent else {})
        | legacy.rule(chosen.written("scan_rule") or {}),
    )


def _counts(table: pd.DataFrame, classes: list[str]) -> dict[str, dict[str, int]]:
    counts = pd.crosstab(table["split"], table["label"]).reindex(columns=classes, fill_value=0)
    return {name: counts.loc[name].to_dict() for name in ("train", "validation", "test") if name in counts.index}
