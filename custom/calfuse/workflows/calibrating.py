"""`calibrate`: a checkpoint's calibration, fitted again on a labelled sample from a new site."""

import logging
from pathlib import Path

from calfuse.calibration.tumor_types import UNNAMED
from calfuse.datasets.slices import check_labelled
from calfuse.errors import CalfuseError
from calfuse.evaluation.predictions import with_unknown_type
from calfuse.evaluation.summary import METRICS
from calfuse.report.page import REPORT
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.runs.onnx_export import add_graph
from calfuse.runs.paths import find_checkpoint
from calfuse.scans.catalog.series_selection import check_series_setting
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.tables import write_table
from calfuse.settings.records import CalibrateSettings
from calfuse.studies.pages.calibration import write_calibration_report
from calfuse.studies.scoring.scan_calibration import with_fitted_types, with_slice_threshold
from calfuse.studies.scoring.site_calibration import fit_scans, fit_slices

logger = logging.getLogger(__name__)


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
    entries = find_labelled(
        chosen.dataset_dir,
        split,
        chosen.class_map,
        [*description.classes, UNNAMED] if chosen.types_only else labels,
        encoding=chosen.encoding,
        mask_labels=chosen.mask_labels,
    )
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
            lineage.copy_fingerprints(checkpoint, folder)
        save_model(model, folder / run.BEST, description.recipe.get("half_precision", False))
        add_graph(folder / run.BEST)
        for table in (table for table in (by_scan, by_type) if table is not None):
            write_table(table, folder / run.SCANS)
        tables = (by_slice.before, by_slice.after) if by_slice else None
        sentences, page = write_calibration_report(folder, tables, by_scan, model.describe(), by_type)
    logger.info("%s\nModel: %s\nReport: %s", "\n".join(sentences), folder / run.BEST, page)
