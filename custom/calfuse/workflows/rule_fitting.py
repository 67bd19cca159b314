"""The end of a training run whose data has whole volumes: fitting the rule for scans."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calfuse.calibration.scans import MIN_OF_EACH
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.tables import write_table
from calfuse.settings.records import TrainSettings
from calfuse.studies.pages.calibration import write_calibration_report
from calfuse.studies.scoring.scan_calibration import read_volumes, with_fitted_rule
from calfuse.studies.verdicts.rule import Rule

logger = logging.getLogger(__name__)

_BY_SCAN = "by_scan"


def check_rule(numbers: Mapping[str, Any]) -> None:
    """Refuse a mistyped name in a config's `scan_rule`."""
    Rule.of(numbers)


def fit_rule_of_run(folder: Path, entries: Sequence[Entry], chosen: TrainSettings) -> None:
    model = load_model(folder / run.BEST, trust_code=True)
    if model.describe().rule.get("fitted_on") or not (volumes := read_volumes(find_studies(entries), model, chosen)):
        return
    model, table = with_fitted_rule(model, volumes, chosen.target_error)
    write_table(table, folder / _BY_SCAN / run.SCANS)
    sentences, page = write_calibration_report(folder / _BY_SCAN, None, table, model.describe())
    save_model(model, folder / run.BEST, chosen.half_precision)
    if min(tumors := sum(one.label != model.describe().absent for one in volumes), len(volumes) - tumors) < MIN_OF_EACH:
        sentences.append(
            "Warning: validation has few volumes. Fit the rule on more with `calfuse calibrate --scans_only`."
        )
    logger.info("%s\nReport by scan: %s", "\n".join(sentences), page)
