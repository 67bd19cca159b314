"""`train`: reading and splitting the data, opening the run folder, and running the trainer."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.engines import Trainer
from monai.transforms import Compose, RandomizableTrait
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from calfuse import processes
from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups
from calfuse.datasets import public
from calfuse.datasets.entries import Entry
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.datasets.splits import assign_splits
from calfuse.datasets.tables import write_table
from calfuse.errors import CalfuseError, first_line
from calfuse.inference import parts
from calfuse.inference.description import Description, check_format
from calfuse.inference.model import Model, pipeline_of
from calfuse.inference.predictor import run_model
from calfuse.networks import AllOutputs
from calfuse.networks.folding import for_prediction
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, read_description, read_tensors, save_model
from calfuse.runs.plan import Plan
from calfuse.settings.chosen import Chosen, plain
from calfuse.settings.commands import COMMANDS
from calfuse.transforms.pipeline import papers_steps

logger = logging.getLogger(__name__)

# These say where things are or how they run, so a resumed run may change them. The data is compared by content.
LOCAL_SETTINGS = ("dataset_dir", "output_dir", "cache_dir", "class_map", "resume", "device", "compile", "num_workers")


def plan_run(chosen: Chosen) -> Plan:
    """Read, check and split the data. This writes nothing into the run folder."""
    folder = chosen["output_dir"]
    outputs = () if chosen["resume"] and (folder / run.CONFIG).exists() else (run.CONFIG, run.BEST, run.LAST, run.SPLIT)
    run.check_unused(folder, outputs, "Choose another output_dir, or pass --resume True to continue that run.")
    continuing = (folder / run.CONFIG).exists()
    if continuing:
        defaults = {name: setting.default for name, setting in COMMANDS["train"].settings().items()}
        run.check_same_settings(folder / run.CONFIG, chosen.as_config(), defaults, (*LOCAL_SETTINGS, "epochs"))
        with run.lock(folder):
            pass  # Refuse a run that is still going before anything is added to its folder.
    resumed = _last_state(folder, chosen["epochs"]) if continuing else None

    split = "train" if chosen["split"] == "auto" else chosen["split"]
    source = chosen["dataset_dir"] or public.download(public.BRISC)
    entries = find_labelled(source, split, chosen["class_map"], with_held_out=["validation", "test"])
    pipeline = pipeline_of(_transforms(chosen), chosen["image_size"])
    slices = load_slices(
        entries, pipeline, chosen["cache_dir"], masks=chosen["use_masks"], absent=str(chosen["absent_class"])
    )
    slices = slices.where(slices.shows_head() | slices.table["path"].isin(_named_by_slice(entries)))
    if chosen["use_masks"]:
        logger.info("%d slices have a mask that is not empty.", np.count_nonzero(slices.field("area")))
    slices = _with_stored_splits(slices, folder) if resumed else _with_new_splits(slices, chosen)
    for name, counts in _counts(slices.table).items():
        logger.info("%s: %d slices (%s)", name, sum(counts.values()), ", ".join(f"{c} {n}" for c, n in counts.items()))
    return Plan(folder, slices, partial(_describe, slices, chosen), resumed)


def train(chosen: Chosen, plan: Plan, trainer: Trainer, writer: SummaryWriter | None) -> None:
    """The folder is claimed only now, so that a mistake in building the trainer leaves it free for another try."""
    _check_wiring(plan, trainer, chosen)
    processes.gather(None)  # Every process has looked at the folder before the first one writes to it.
    with run.lock(plan.folder), writer or nullcontext():
        if processes.is_main():
            run.write_config(chosen.as_config() | {"resume": False}, plan.folder / run.CONFIG)
            _write_split(plan.slices, plan.folder)
        done = trainer.state.epoch
        logger.info("%s in %s", f"Continuing after epoch {done}" if done else "Starting a run", plan.folder)
        if done < trainer.state.max_epochs:  # Ignite would start a finished run again from its first epoch.
            trainer.run()
        if chosen["half_precision"] and processes.is_main():
            _calibrate_stored_weights(plan, chosen)
    processes.gather(None)
    logger.info("Finished epoch %d. The best model is %s", trainer.state.epoch, plan.folder / run.BEST)
    if own := parts.foreign([plan.description.network, plan.description.transforms]):
        logger.info("It runs %s, so loading it needs --trust_code true.", own[0])


def _check_wiring(plan: Plan, trainer: Any, chosen: Chosen) -> None:
    """Find out now, and not after the last epoch, whether the checkpoint will load and see what training saw."""
    if any("network" in at for at in chosen.wiring):
        trained = trainer.network
        while isinstance(trained, DistributedDataParallel | AllOutputs) or hasattr(trained, "_orig_mod"):
            (trained,) = trained.children()
        try:
            with torch.random.fork_rng(devices=[]):
                parts.build(plan.description.network).load_state_dict(trained.state_dict())
        except Exception as error:  # The network is the user's, and may raise anything.
            raise CalfuseError(
                f"The checkpoint could not rebuild this network from network_def: {first_line(error)}"
            ) from error
    transform = getattr(trainer.data_loader.dataset, "transform", None)
    for step in Compose(transform).flatten().transforms:
        if not isinstance(step, RandomizableTrait):
            name = type(step).__name__
            logger.warning(
                "Warning: %s runs in training only. To run it everywhere, add it to preprocessing#transforms.", name
            )


def _calibrate_stored_weights(plan: Plan, chosen: Chosen) -> None:
    """Rounding changed the weights, so their validation figures and calibration are measured again."""
    stored = load_model(plan.folder / run.BEST, trust_code=True)
    unscaled = for_prediction(Model(stored.network, plan.description), chosen["device"])
    model = plan.calibrated(stored.network, stored.describe().epoch, run_model(unscaled, plan.part("validation")))
    save_model(model, plan.folder / run.BEST, half_precision=True)


def _last_state(folder: Path, epochs: int) -> dict[str, Any] | None:
    if not (folder / run.LAST).exists():
        if (folder / run.BEST).exists() and read_description(folder / run.BEST).epoch > 1:
            raise CalfuseError(f"{folder} has lost its {run.LAST}, so it cannot continue. Use a new output_dir.")
        return None
    state = read_tensors(folder / run.LAST)
    if "epoch" not in state or "format_version" not in state:
        raise CalfuseError(f"{folder / run.LAST} is not the training state of a calfuse run.")
    check_format(state["format_version"])
    if state["epoch"] > epochs:
        raise CalfuseError(f"epochs is {epochs}, but the run in {folder} has already finished {state['epoch']}.")
    if state["processes"] != processes.count():
        raise CalfuseError(f"The run in {folder} had {state['processes']} processes, and now has {processes.count()}.")
    return state


def _with_stored_splits(slices: SliceSet, folder: Path) -> SliceSet:
    stored = Fingerprints.load(folder / run.FINGERPRINTS).table
    run.check_same_data(folder, stored, slices.table)
    given = slices.table["split"]
    if len(moved := slices.table["path"][~given.isin(["", "train"]) & (given != stored["split"])]):
        raise CalfuseError(f"Cannot continue in {folder}: {moved.iloc[0]} has moved to another split.")
    return replace(slices, table=slices.table.assign(group=stored["group"], split=stored["split"]))


def _with_new_splits(slices: SliceSet, chosen: Chosen) -> SliceSet:
    table = slices.table
    classes = sorted(set(table["label"][table["split"].isin(["", "train"])]))
    if len(classes) < 2:
        raise CalfuseError(f"Training needs two or more classes, and found only {classes}. Give each class a folder.")
    if untrained := sorted({*table["label"], *slices.unreadable["label"]} - set(classes)):
        raise CalfuseError(f"The class {untrained[0]!r} has no readable training image.")
    groups = find_groups(Fingerprints.of(slices))
    units = groups if chosen["split_by"] == "patient" else np.arange(len(table))
    fractions = {"test": chosen["test_fraction"], "validation": chosen["validation_fraction"]}
    table = table.assign(group=groups, split=assign_splits(table, units, fractions, chosen["split_seed"]))
    leaked = (table["split"] != "train") & table["group"].isin(table["group"][table["split"] == "train"])
    if leaked.any():
        logger.warning("Warning: %d held-out slices share a patient or a copy with training slices.", leaked.sum())
    return replace(slices, table=table)


def _describe(slices: SliceSet, chosen: Chosen) -> Description:
    table = slices.table
    recipe = {name: plain(value) for name, value in chosen.settings.items() if name not in (*LOCAL_SETTINGS, "note")}
    recipe |= {"pretrained": bool(chosen["pretrained"]), "processes": processes.count()}
    recipe |= {"changed_wiring": sorted(chosen.wiring), "unreadable": len(slices.unreadable)}
    return Description(
        architecture=chosen["architecture"],
        classes=sorted(set(table["label"])),
        image_size=chosen["image_size"],
        mirror_average=chosen["mirror_average"],
        note=str(chosen["note"]),
        split_digest=run.split_digest(table),
        recipe=recipe,
        public_slices=sum(bool(public.public_patient(digest)) for digest in table["digest"]),
        counts=_counts(table),
        network=chosen.written("network_def"),
        transforms=_transforms(chosen),
    )


def _counts(table: pd.DataFrame) -> dict[str, dict[str, int]]:
    counts = pd.crosstab(table["split"], table["label"])
    return {name: counts.loc[name].to_dict() for name in ("train", "validation", "test") if name in counts.index}


def _transforms(chosen: Chosen) -> list[dict[str, Any]]:
    return chosen.written("preprocessing::transforms") or papers_steps(chosen["image_size"])


def _named_by_slice(entries: list[Entry]) -> set[str]:
    """A slice that a table names is used whatever it shows. Of a whole volume, those with no head are not."""
    return {str(entry.path) for entry in entries if entry.slice is not None and not entry.series}


def _write_split(slices: SliceSet, folder: Path) -> None:
    Fingerprints.of(slices).save(folder / run.FINGERPRINTS)
    columns = ["path", "label", "patient", "group", "split"] + ["slice"] * int(slices.table["slice"].notna().any())
    write_table(slices.table[columns], folder / run.SPLIT)
    run.write_unreadable(slices.unreadable, folder)
