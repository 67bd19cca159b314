"""`train`: opening the run folder, and running the trainer. A step that few runs need is imported when it comes."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Compose, RandomizableTrait
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from calfuse import processes
from calfuse.datasets.batches import SliceDataset
from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.slices_table import filled_columns
from calfuse.inference import parts
from calfuse.locations import find_checkpoint
from calfuse.networks import AllOutputs
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import read_description
from calfuse.runs.lineage import pass_on_fingerprints
from calfuse.runs.onnx_export import add_graph
from calfuse.runs.plan import Plan
from calfuse.runs.planning import plan_run
from calfuse.scans.tables import write_table
from calfuse.settings.records import TrainSettings

__all__ = ["plan_run", "train"]

logger = logging.getLogger(__name__)

_LOST_BY_FINE_TUNING = {
    "type_defer_below": ("calibration of the types", "--types_only"),
    "change_margin": ("margin for a change", "--scans_only"),
}


def train(
    chosen: TrainSettings,
    plan: Plan,
    trainer: Any,
    writer: SummaryWriter | None,
    imitations: Mapping[str, Any] | None = None,
) -> None:
    """The folder is claimed only now, so that a mistake in building the trainer leaves it free for another try."""
    _check_wiring(plan, trainer)
    processes.gather(None)  # Every process has looked at the folder before the first one writes to it.
    with run.lock(plan.folder), writer or nullcontext(), run.logged(plan.folder):
        if processes.is_main():
            run.write_config({**chosen.config} | {"resume": False}, plan.folder / run.CONFIG)
            _write_split(plan.slices, plan.folder)
            if plan.parent:
                pass_on_fingerprints(find_checkpoint(chosen.checkpoint), plan.parent, plan.folder)
        done = trainer.state.epoch
        logger.info("%s in %s", f"Continuing after epoch {done}" if done else "Starting a run", plan.folder)
        if done < trainer.state.max_epochs:  # Ignite would start a finished run again from its first epoch.
            trainer.run()
        if (chosen.half_precision or plan.other_sequences() or imitations) and processes.is_main():
            from calfuse.workflows.finishing import finish_stored_model

            finish_stored_model(plan, trainer.data_loader.dataset, imitations or {}, chosen)
        if processes.is_main():
            _answer_by_scan(plan, chosen)
            add_graph(plan.folder / run.BEST)
        if plan.parent and processes.is_main():
            from calfuse.workflows.finishing import report_before_and_after

            report_before_and_after(plan, plan.parent, chosen)
    processes.gather(None)
    logger.info("Finished epoch %d. The best model is %s", trainer.state.epoch, plan.folder / run.BEST)
    if own := parts.untrusted_targets([plan.description.network, plan.description.transforms]):
        logger.info("It runs %s, so loading it needs --trust_code true.", own[0])


def _answer_by_scan(plan: Plan, chosen: TrainSettings) -> None:
    """Slices' accuracy says little of scans, and a rule that was fitted to other weights may lose every tumor."""
    entries = plan.volumes_to_fit()
    if any(entry.label != plan.description.absent for entry in entries):
        from calfuse.workflows.calibrating import fit_rule_of_run

        fit_rule_of_run(plan.folder, entries, chosen)
    elif plan.parent or plan.slices.table["whole"].any():
        logger.warning(
            "Warning: validation has no whole volume with a tumor, so the rule for scans was not fitted to these "
            "weights. Before you use them on scans, fit it with `calfuse calibrate --scans_only`."
        )
    earlier = plan.parent.describe().rule if plan.parent else {}
    for name, (what, flag) in _LOST_BY_FINE_TUNING.items():
        if earlier.get(name) and not read_description(plan.folder / run.BEST).rule.get(name):
            logger.warning("Warning: the earlier model's %s is gone. `calfuse calibrate %s` fits it.", what, flag)


def _check_wiring(plan: Plan, trainer: Any) -> None:
    """Find out now, and not after the last epoch, whether the checkpoint will load and see what training saw."""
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
    if plan.description.rule:
        from calfuse.studies.verdicts.rule import Rule

        Rule.of(plan.description.rule)  # It refuses a mistyped name.
    dataset, by_slice = trainer.data_loader.dataset, getattr(trainer.prepare_batch, "by_slice", ())
    if isinstance(dataset, SliceDataset) and len(dataset.by_slice) < len(by_slice):
        raise CalfuseError("This train#dataloader would skip MONAI's transforms. Take its dataset from train.yaml.")
    transform = getattr(dataset, "transform", None)
    for step in Compose(transform).flatten().transforms:
        if not isinstance(step, RandomizableTrait):
            name = type(step).__name__
            logger.warning(
                "Warning: %s runs in training only. To run it everywhere, add it to preprocessing#transforms.", name
            )


def _write_split(slices: SliceSet, folder: Path) -> None:
    Fingerprints.of(slices).save(folder / run.FINGERPRINTS)
    columns = ["path", "label", "patient", "group", "split"]
    columns += filled_columns(slices.table, ["slice", "frame", "mask"])
    columns += [name for name in slices.extra if name not in columns]
    write_table(slices.table[columns], folder / run.SPLIT)
    run.write_unreadable(slices.unreadable, folder)
