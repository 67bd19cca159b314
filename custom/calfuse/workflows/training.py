"""`train`: opening the run folder, and running the trainer."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from monai.engines import Trainer
from monai.transforms import Compose, RandomizableTrait
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from calfuse import processes
from calfuse.datasets.batches import SliceDataset
from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.training_images import TrainingImages
from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.inference import parts
from calfuse.inference.model import Model
from calfuse.inference.torch_network import TorchNetwork
from calfuse.networks import AllOutputs
from calfuse.networks.context import cache_tokens
from calfuse.networks.folding import for_prediction
from calfuse.report.comparison import write_comparison
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.runs.finishing import Imitations, finish_model
from calfuse.runs.lineage import pass_on_fingerprints, stored_fingerprints
from calfuse.runs.onnx_export import add_graph
from calfuse.runs.paths import find_checkpoint
from calfuse.runs.plan import Plan, slice_rows
from calfuse.runs.planning import plan_run
from calfuse.runs.resuming import write_config
from calfuse.scans.tables import write_table
from calfuse.settings.records import TrainSettings

__all__ = ["plan_run", "train"]

logger = logging.getLogger(__name__)


def train(
    chosen: TrainSettings,
    plan: Plan,
    trainer: Trainer,
    writer: SummaryWriter | None,
    imitations: Imitations | None = None,
) -> None:
    """The folder is claimed only now, so that a mistake in building the trainer leaves it free for another try."""
    _check_wiring(plan, trainer)
    processes.gather(None)  # Every process has looked at the folder before the first one writes to it.
    with run.lock(plan.folder), writer or nullcontext(), run.logged(plan.folder):
        if processes.is_main():
            write_config({**chosen.config} | {"resume": False}, plan.folder / run.CONFIG)
            _write_split(plan.slices, plan.folder)
            if plan.parent:
                pass_on_fingerprints(find_checkpoint(chosen.checkpoint), plan.parent, plan.folder)
        done = trainer.state.epoch
        logger.info("%s in %s", f"Continuing after epoch {done}" if done else "Starting a run", plan.folder)
        if done < trainer.state.max_epochs:  # Ignite would start a finished run again from its first epoch.
            trainer.run()
        if (chosen.half_precision or plan.other_sequences() or imitations) and processes.is_main():
            _finish_stored_model(plan, trainer, imitations or {}, chosen)
        if processes.is_main():
            _answer_by_scan(plan, chosen)
            add_graph(plan.folder / run.BEST)
        if plan.parent and processes.is_main():
            _report_before_and_after(plan, plan.parent, chosen)
    processes.gather(None)
    logger.info("Finished epoch %d. The best model is %s", trainer.state.epoch, plan.folder / run.BEST)
    if own := parts.untrusted_targets([plan.description.network, plan.description.transforms]):
        logger.info("It runs %s, so loading it needs --trust_code true.", own[0])


def _answer_by_scan(plan: Plan, chosen: TrainSettings) -> None:
    """Slices' accuracy says little of scans, and a rule that was fitted to other weights may lose every tumor."""
    entries, trained_on = plan.volumes_to_fit()
    if any(entry.label != plan.description.absent for entry in entries):
        from calfuse.workflows.rule_fitting import fit_rule_of_run

        fit_rule_of_run(plan.folder, entries, trained_on, chosen)
    elif plan.parent:
        logger.warning(
            "Warning: the data has no whole volume with a tumor, so the rule for scans is still the earlier "
            "model's. Before you use it on scans, fit it with `calfuse calibrate --scans_only`."
        )


def _report_before_and_after(plan: Plan, parent: Model, chosen: TrainSettings) -> None:
    split = "test" if "test" in plan.description.counts else "validation"
    held_out, tables = plan.part(split), {}
    models = {"before": parent} if parent.describe().classes == plan.classes else {}
    links = _seen_before(plan, parent, split, chosen).audit(Fingerprints.of(held_out)).drop(columns="group")
    for name, model in (models | {"after": load_model(plan.folder / run.BEST, trust_code=True)}).items():
        rows = slice_rows(TorchNetwork(for_prediction(model, chosen.device)), held_out).assign(**links)
        tables[name] = [Predictions.of(rows, plan.classes, held_out.extra)]
        tables[name][0].write(plan.folder / f"{name}.csv")
    subtitle = f"Before and after fine-tuning, on the {split} split."
    if split == "validation":
        subtitle += (
            " It chose the epoch and fitted the calibration, which flatters the result: --test_fraction avoids that."
        )
    sentences, page = write_comparison(plan.folder, compare_models(tables), subtitle, plan.description.note)
    logger.info("%s\n%s\nReport: %s", subtitle, "\n".join(sentences), page)


def _seen_before(plan: Plan, parent: Model, split: str, chosen: TrainSettings) -> TrainingImages:
    """What either model had seen before it was scored on this split."""
    earlier, complete = stored_fingerprints(find_checkpoint(chosen.checkpoint), parent.describe())
    own = Fingerprints.of(plan.slices.where(~plan.slices.table["split"].isin([split, "test"])))
    return TrainingImages(Fingerprints.join([own, earlier] if earlier else [own]), complete)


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
        from calfuse.workflows.rule_fitting import check_rule

        check_rule(plan.description.rule)
    dataset = trainer.data_loader.dataset
    if isinstance(dataset, SliceDataset) and len(dataset.by_slice) < len(
        getattr(trainer.prepare_batch, "by_slice", ())
    ):
        raise CalfuseError(
            "MONAI's transforms in train#augmentations need that list as train#dataset#augmentations too."
        )
    transform = getattr(dataset, "transform", None)
    for step in Compose(transform).flatten().transforms:
        if not isinstance(step, RandomizableTrait):
            name = type(step).__name__
            logger.warning(
                "Warning: %s runs in training only. To run it everywhere, add it to preprocessing#transforms.", name
            )


def _finish_stored_model(plan: Plan, trainer: Any, imitations: Imitations, chosen: TrainSettings) -> None:
    stored = load_model(plan.folder / run.BEST, trust_code=True)
    unscaled = for_prediction(Model(stored.network, plan.description), chosen.device)
    cache_tokens(unscaled, chosen.cache_dir)
    model = finish_model(plan, stored, TorchNetwork(unscaled), trainer.data_loader.dataset, imitations)
    save_model(model, plan.folder / run.BEST, chosen.half_precision)


def _write_split(slices: SliceSet, folder: Path) -> None:
    Fingerprints.of(slices).save(folder / run.FINGERPRINTS)
    columns = ["path", "label", "patient", "group", "split"]
    columns += [
        name for name in ("slice", "frame", "mask") if (slices.table[name].astype("string").fillna("") != "").any()
    ]
    columns += [name for name in slices.extra if name not in columns]
    write_table(slices.table[columns], folder / run.SPLIT)
    run.write_unreadable(slices.unreadable, folder)
