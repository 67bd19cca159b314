"""`calibrate`, on a labelled sample from a new site. Training on whole volumes ends by fitting the same rule."""

from collections.abc import Sequence
from pathlib import Path

from calfuse.calibration.scans import UNNAMED
from calfuse.datasets.slices import check_labelled
from calfuse.errors import CalfuseError
from calfuse.evaluation.predictions import with_unknown_type
from calfuse.evaluation.summary import METRICS
from calfuse.locations import find_checkpoint
from calfuse.report.page import REPORT
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.runs.onnx_export import add_graph
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.series_selection import check_series_setting
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.tables import write_table
from calfuse.settings.records import CalibrateSettings, TrainSettings
from calfuse.studies.pages.calibration import write_calibration_report
from calfuse.studies.scoring.scan_calibration import (
    fit_scans,
    fit_slices,
    read_volumes,
    why_too_few,
    with_fitted_rule,
    with_fitted_types,
    with_slice_threshold,
)

_BY_SCAN = "by_scan"
_FEW_VOLUMES = "Warning: validation has few volumes. Fit the rule on more with `calfuse calibrate --scans_only`."


def calibrate(chosen: CalibrateSettings, bundle_root: Path) -> None:
    folder, outputs = chosen.output_dir, (run.BEST, run.PREDICTIONS, run.SCANS, METRICS, REPORT)
    run.check_unused(folder, outputs)
    checkpoint = find_checkpoint(chosen.checkpoint, bundle_root)
    parent = load_model(checkpoint, trust_code=chosen.trust_code)
    description = parent.describe()
    if chosen.scans_only and chosen.types_only:
        raise CalfuseError("Choose one of scans_only and types_only.")
    if chosen.dataset_dir is None:
        raise CalfuseError("Nothing to calibrate on. Pass --dataset_dir with labelled scans or slices from your site.")
    split = chosen.split.replace("auto", "validation")
    # The rule for scans needs no types, so there a label may say only that there is a tumor.
    labels = with_unknown_type(description.classes, description.absent) if chosen.scans_only else description.classes
    labels = [*description.classes, UNNAMED] if chosen.types_only else labels
    entries = find_labelled(chosen.dataset_dir, split, classes=labels, **chosen.reading)
    target = description.recipe.get("target_error", 0.01) if chosen.target_error is None else chosen.target_error
    studies = find_studies(entries)
    check_series_setting(studies, chosen.series)
    model, by_slice, by_scan, by_type = parent, None, None, None
    if chosen.types_only:
        model, by_type = with_fitted_types(studies, parent, chosen, target)
    else:
        check_labelled(studies, description.absent if description.absent in description.classes else None)
        if not chosen.scans_only:
            model, by_slice = fit_slices(chosen, studies, parent, checkpoint, target)
        model, by_scan = fit_scans(chosen, [study for study in studies if not study.is_slice], model, target)
        model = with_slice_threshold(studies, model, chosen)

    with run.claim(folder, outputs):
        if by_slice:
            by_slice.images.save(folder / run.FINGERPRINTS)
            lineage.pass_on_fingerprints(checkpoint, parent, folder)
            by_slice.after.write(folder / run.PREDICTIONS)
            run.write_unreadable(by_slice.unreadable, folder)
        else:
            lineage.copy_beside(checkpoint, folder, run.FINGERPRINTS, run.EARLIER, run.PATIENTS)
        save_model(model, folder / run.BEST, description.recipe.get("half_precision", False))
        add_graph(folder / run.BEST)
        for table in (table for table in (by_scan, by_type) if table is not None):
            write_table(table, folder / run.SCANS)
        tables = (by_slice.before, by_slice.after) if by_slice else None
        write_calibration_report(folder, tables, by_scan, model.describe(), by_type, [f"Model: {folder / run.BEST}"])


def fit_rule_of_run(folder: Path, entries: Sequence[Entry], chosen: TrainSettings) -> None:
    """New weights have no rule yet, so even a few volumes are used."""
    model = load_model(folder / run.BEST, trust_code=True)
    if model.describe().rule.get("fitted_on") or not (volumes := read_volumes(find_studies(entries), model, chosen)):
        return
    model, table = with_fitted_rule(model, volumes, chosen.target_error)
    write_table(table, folder / _BY_SCAN / run.SCANS)
    closing = [_FEW_VOLUMES] if why_too_few(volumes, model.describe().absent) else []
    write_calibration_report(folder / _BY_SCAN, None, table, model.describe(), closing=closing)
    save_model(model, folder / run.BEST, chosen.half_precision)
