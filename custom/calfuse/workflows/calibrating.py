"""`calibrate`: a checkpoint's calibration, fitted again on a labelled sample from a new site."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to
from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.fitting import Sample, cross_fitted, fit_calibration
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.errors import CalfuseError
from calfuse.inference.model import Model
from calfuse.inference.predictor import run_model, sample_of
from calfuse.networks.folding import for_prediction
from calfuse.predictions import Predictions
from calfuse.report.page import REPORT
from calfuse.report.site import write_calibration_report
from calfuse.report.summary import METRICS
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.checkpoint import find_checkpoint, load_model, save_model
from calfuse.settings.chosen import Chosen

logger = logging.getLogger(__name__)

_FEWEST_PATIENTS = 3


def calibrate(chosen: Chosen, bundle_root: Path) -> None:
    folder, outputs = chosen["output_dir"], (run.BEST, run.PREDICTIONS, METRICS, REPORT)
    run.check_unused(folder, outputs)
    checkpoint = find_checkpoint(chosen["checkpoint"], bundle_root)
    parent = load_model(checkpoint, trust_code=chosen["trust_code"])
    about, slices = parent.describe(), _read_sample(chosen, parent)
    about = replace(about, kinds=lineage.kinds_of(slices.table, about.absent, parent))
    raw = Model(parent.network, replace(about, temperature=1.0, class_shifts=[]))
    sample = sample_of(slices.table, run_model(for_prediction(raw, chosen["device"]), slices), about)

    target = about.recipe.get("target_error", 0.01) if chosen["target_error"] is None else chosen["target_error"]
    seen, complete = lineage.seen_by(checkpoint, about)
    recipe = about.recipe | {
        "target_error": target,
        "site_patients": len(sample.groups.unique()),
        "ancestry_known": complete,
    }
    counts = about.counts | {
        "validation": slices.table["label"].value_counts().reindex(about.classes, fill_value=0).to_dict()
    }
    described = replace(about, recipe=recipe, counts=counts, split_digest=run.split_digest(slices.table))
    model = lineage.calibrated_model(parent.network, described, fit_calibration(sample, "priors", target), parent)

    images = Fingerprints.of(slices)
    rows = slices.table.assign(link=link_to(images, seen)["link"] if seen else "unknown")
    before = Predictions.build(rows, parent.calibrate(sample.logits).double().softmax(1), about.classes, slices.extra)
    probabilities = cross_fitted(sample)
    after = Predictions.build(
        rows.assign(defer=_deferred(sample, probabilities, target)), probabilities, about.classes, slices.extra
    )
    with run.claim(folder, outputs):
        images.save(folder / run.FINGERPRINTS)
        lineage.pass_on_fingerprints(checkpoint, parent, folder)
        save_model(model, folder / run.BEST, about.recipe.get("half_precision", False))
        after.write(folder / run.PREDICTIONS)
        run.write_unreadable(slices.unreadable, folder)
        sentences, page = write_calibration_report(folder, before, after, model.describe())
    logger.info("%s\nModel: %s\nReport: %s", "\n".join(sentences), folder / run.BEST, page)


def _read_sample(chosen: Chosen, model: Model) -> SliceSet:
    if chosen["dataset_dir"] is None:
        raise CalfuseError("Nothing to calibrate on. Pass --dataset_dir with labelled slices from your site.")
    about = model.describe()
    split = chosen["split"].replace("auto", "validation")
    entries = find_labelled(
        chosen["dataset_dir"], split, chosen["class_map"], about.classes, encoding=chosen["encoding"]
    )
    slices = load_slices(entries, model.pipeline(), absent=about.absent if about.absent in about.classes else None)
    slices = slices.with_heads().with_stated_kinds()
    groups = find_groups(Fingerprints.of(slices))
    if (patients := len(set(groups))) < _FEWEST_PATIENTS:
        raise CalfuseError(
            f"The sample is too small: it needs {_FEWEST_PATIENTS} patients at the least, and has {patients}."
        )
    if slices.table["label"].nunique() < 2:
        raise CalfuseError(
            f"Every slice is {slices.table['label'][0]}, so calibration would only learn to say so. Add another class."
        )
    return replace(slices, table=slices.table.assign(group=groups, split="validation"))


def _deferred(sample: Sample, probabilities: torch.Tensor, target: float) -> np.ndarray:
    """Each patient's flags, under the threshold that the others call for."""
    flags = torch.zeros(len(probabilities), dtype=torch.bool)
    for held in sample.folds():
        flags[held] = probabilities[held].amax(1) < fit_deferral(probabilities[~held], sample.labels[~held], target)
    return flags.numpy()
