"""`report`: metrics and a report from any model's predictions tables."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path

from calfuse.catalog.columns import check_column
from calfuse.errors import CalfuseError
from calfuse.report.comparison import write_comparison
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, short
from calfuse.report.summary import METRICS, summarise, write_summary
from calfuse.report.wording import findings
from calfuse.results.folder import check_unused, claim
from calfuse.results.predictions import Predictions
from calfuse.settings.records import Reporting
from calfuse.workflows.mask_reports import report_masks

logger = logging.getLogger(__name__)


def report(chosen: Reporting) -> None:
    if chosen.masks or chosen.reference:
        if chosen.predictions:
            raise CalfuseError("Pass --predictions or --masks, each in a command of its own.")
        return report_masks(chosen)
    paths, folder, note = chosen.predictions, chosen.output_dir, chosen.note
    if not paths:
        raise CalfuseError(
            "Nothing to report on. Pass --predictions with one or more tables, or --masks and --reference."
        )
    check_unused(folder, (METRICS, REPORT))
    tables = [Predictions.read(path, chosen.class_map, chosen.encoding) for path in paths]
    by = chosen.by
    check_column(by, tables[0].table[tables[0].extra].to_dict("records"))
    with claim(folder, (METRICS, REPORT)):
        if len(tables) == 1:
            summary = summarise(tables[0], by)
            write_summary(summary, folder)
            gallery = Gallery(paths[0].parent) if chosen.show_images else None
            sentences, subtitle = findings(tables[0], summary), short(str(paths[0])) if gallery else "One table."
            page = write_evaluation_report(
                folder, tables[0], summary, subtitle, gallery, note=note, methods=methods(summary)
            )
        else:
            models = defaultdict(list)
            for name, table in zip(_model_names(paths), tables, strict=True):
                models[name].append(table)
            sentences, page = write_comparison(folder, models, f"{len(tables)} predictions tables.", note, by=by)
    logger.info("%s\nReport: %s", "\n".join(sentences), page)


def _model_names(paths: list[Path]) -> list[str]:
    """What tells the paths apart. Those that differ only in `-seedN` are runs of one model."""
    common = os.path.commonpath(paths)
    names = [path.relative_to(common).as_posix() for path in paths]
    return [re.sub(r"(-seed\d+)?((/evaluation)?/predictions)?\.\w+$", "", name) for name in names]
