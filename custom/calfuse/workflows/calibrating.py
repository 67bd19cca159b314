"""`calibrate`: a checkpoint's calibration, fitted again on a labelled sample from a new site."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to
from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.fitting import Sample, cross_fitted, fit_calibration
from calfuse.datasets.choosing import chosen_entries
from calfuse.datasets.entries import Entry
from calfuse.datasets.loading import check_labelled_volume, for_fitting, load_slices
from calfuse.datasets.slices import SliceSet
from calfuse.datasets.sources import find_labelled
from calfuse.datasets.studies import Study, sort_entries
from calfuse.datasets.tables import write_table
from calfuse.errors import CalfuseError
from calfuse.handlers.context import cache_tokens
from calfuse.inference.model import Model
from calfuse.inference.picked import run_model, sample_of
from calfuse.inference.predictor import Predictor
from calfuse.networks.folding import for_prediction
from calfuse.predictions import Predictions
from calfuse.report.page import REPORT
from calfuse.report.site import write_calibration_report
from calfuse.report.summary import METRICS
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.checkpoint import find_checkpoint, load_model, save_model
from calfuse.settings.records import Calibrating
from calfuse.workflows.scan_rule import FEWEST_OF_EACH, fit_rule, sight

logger = logging.getLogger(__name__)

_FEWEST_PATIENTS = 3


@dataclass(frozen=True)
class _BySlice:
    """The sample, and its answers before and, cross-fitted, after."""

    slices: SliceSet
    before: Predictions
    after: Predictions


def calibrate(chosen: Calibrating, bundle_root: Path) -> None:
    folder, outputs = chosen.output_dir, (run.BEST, run.PREDICTIONS, run.SCANS, METRICS, REPORT)
    run.check_unused(folder, outputs)
    checkpoint = find_checkpoint(chosen.checkpoint, bundle_root)
    parent = load_model(checkpoint, trust_code=chosen.trust_code)
    about = parent.describe()
    if chosen.dataset_dir is None:
        raise CalfuseError("Nothing to calibrate on. Pass --dataset_dir with labelled scans or slices from your site.")
    split = chosen.split.replace("auto", "validation")
    entries = find_labelled(
        chosen.dataset_dir,
        split,
        chosen.class_map,
        about.classes,
        encoding=chosen.encoding,
        mask_labels=chosen.mask_labels,
    )
    target = about.recipe.get("target_error", 0.01) if chosen.target_error is None else chosen.target_error
    model, by_slice = (parent, None) if chosen.scans_only else _fit_slices(chosen, entries, parent, checkpoint, target)
    model, by_scan = _fit_scans(chosen, entries, model, target)

    with run.claim(folder, outputs):
        if by_slice:
            Fingerprints.of(by_slice.slices).save(folder / run.FINGERPRINTS)
            lineage.pass_on_fingerprints(checkpoint, parent, folder)
            by_slice.after.write(folder / run.PREDICTIONS)
            run.write_unreadable(by_slice.slices.unreadable, folder)
        else:
            lineage.copy_fingerprints(checkpoint, folder)
        save_model(model, folder / run.BEST, about.recipe.get("half_precision", False))
        if by_scan is not None:
            write_table(by_scan, folder / run.SCANS)
        tables = (by_slice.before, by_slice.after) if by_slice else None
        sentences, page = write_calibration_report(folder, tables, by_scan, model.describe())
    logger.info("%s\nModel: %s\nReport: %s", "\n".join(sentences), folder / run.BEST, page)


def _fit_scans(
    chosen: Calibrating, entries: list[Entry], model: Model, target: float
) -> tuple[Model, pd.DataFrame | None]:
    about = model.describe()
    studies = [item for item in sort_entries(entries) if isinstance(item, Study) and item.volumes]
    for study in studies:
        check_labelled_volume(study.volumes[0].entry, about.absent if about.absent in about.classes else None)
    volumes = sight(studies, _predictor(model, chosen), chosen.series) if studies else []
    tumors = sum(one.label != about.absent for one in volumes)
    if min(tumors, len(volumes) - tumors) >= FEWEST_OF_EACH:
        rule, table = fit_rule(volumes, about, target)
        return model.described_as(replace(about, rule=rule)), table
    problem = (
        f"The rule for scans needs {FEWEST_OF_EACH} whole volumes with a tumor and {FEWEST_OF_EACH} without, and the "
        f"sample has {tumors} and {len(volumes) - tumors}."
    )
    if chosen.scans_only:
        raise CalfuseError(problem)
    if studies:
        logger.warning("Warning: %s It stays as it was.", problem)
    return model, None


def _fit_slices(
    chosen: Calibrating, entries: list[Entry], parent: Model, checkpoint: Path, target: float
) -> tuple[Model, _BySlice]:
    about, slices = parent.describe(), _read_sample(chosen, entries, parent)
    about = replace(about, kinds=lineage.kinds_of(slices.table, about.absent, parent))
    raw = Model(parent.network, replace(about, temperature=1.0, class_shifts=[]))
    sample = sample_of(slices.table, run_model(_predictor(raw, chosen), slices), about)

    seen, complete = lineage.seen_by(checkpoint, about)
    recipe = about.recipe | {
        "target_error": target,
        "site_patients": len(sample.groups.unique()),
        "ancestry_known": complete,
    }
    counts = slices.table["label"].value_counts().reindex(about.classes, fill_value=0).to_dict()
    described = replace(
        about, recipe=recipe, counts=about.counts | {"validation": counts}, split_digest=run.split_digest(slices.table)
    )
    model = lineage.calibrated_model(parent.network, described, fit_calibration(sample, "priors", target), parent)

    rows = slices.table.assign(link=link_to(Fingerprints.of(slices), seen)["link"] if seen else "unknown")
    before = Predictions.build(rows, parent.calibrate(sample.logits).double().softmax(1), about.classes, slices.extra)
    probabilities = cross_fitted(sample)
    rows = rows.assign(defer=_deferred(sample, probabilities, target))
    return model, _BySlice(slices, before, Predictions.build(rows, probabilities, about.classes, slices.extra))


def _predictor(model: Model, chosen: Calibrating) -> Predictor:
    ready = for_prediction(model, chosen.device)
    cache_tokens(ready, chosen.cache_dir)
    return Predictor(ready)


def _read_sample(chosen: Calibrating, entries: list[Entry], model: Model) -> SliceSet:
    about = model.describe()
    absent = about.absent if about.absent in about.classes else None
    slices = for_fitting(
        load_slices(
            chosen_entries(entries, chosen.series, about.kinds), model.pipeline(), chosen.cache_dir, absent=absent
        )
    )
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
