"""`report`: metrics and a report from any model's predictions or masks."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from calfuse.errors import CalfuseError
from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import METRICS, summarise, write_summary
from calfuse.evaluation.tools import compare_tools, with_checked_labels
from calfuse.report.comparison import write_comparison
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, short_path
from calfuse.report.slice_conclusions import findings
from calfuse.report.tools import write_tools_report
from calfuse.results.folder import check_unused, claim
from calfuse.scans.catalog.columns import check_column
from calfuse.scans.catalog.lists import labels_in
from calfuse.scans.masks.labels import as_labels
from calfuse.scans.masks.mask_sets import find_masks
from calfuse.scans.tables import write_table
from calfuse.settings.records import ReportSettings

logger = logging.getLogger(__name__)

_CASES, _UNMATCHED = "cases.csv", "unmatched.csv"


def report(chosen: ReportSettings) -> None:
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
            sentences, subtitle = (
                findings(tables[0], summary)[0],
                short_path(str(paths[0])) if gallery else "One table.",
            )
            page = write_evaluation_report(
                folder, tables[0], summary, subtitle, gallery, note=note, methods=methods(summary)
            )
        else:
            models = defaultdict(list)
            for name, table in zip(_model_names(paths), tables, strict=True):
                models[name].append(table)
            sentences, page = write_comparison(
                folder, compare_models(models, by), f"{len(tables)} predictions tables.", note, by=by
            )
    logger.info("%s\nReport: %s", "\n".join(sentences), page)


def _model_names(paths: list[Path]) -> list[str]:
    """What tells the paths apart. Those that differ only in `-seedN` are runs of one model."""
    return [re.sub(r"(-seed\d+)?((/evaluation)?/predictions)?\.\w+$", "", name) for name in _tails(paths)]


def _tails(paths: Sequence[PurePath]) -> list[str]:
    """Each without the folders that all share. On two Windows drives, they share none."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))
    return [type(path)(*path.parts[shared:]).as_posix() for path in paths]


def report_masks(chosen: ReportSettings) -> None:
    if not chosen.masks or not chosen.reference:
        raise CalfuseError("Masks are scored with both --masks and --reference, each a folder or a table.")
    folder, outputs = chosen.output_dir, (_CASES, METRICS, REPORT)
    check_unused(folder, outputs)
    split = chosen.split.replace("auto", "all")
    names, own = _names(chosen.masks), chosen.tool_labels or {}
    if strangers := sorted(own.keys() - set(names)):
        raise CalfuseError(f"tool_labels names {strangers[0]}, and the tools are {', '.join(names)}.")
    labels = as_labels(chosen.mask_labels)
    reference = with_checked_labels(find_masks(chosen.reference, split, chosen.encoding), labels)
    check_column(chosen.by, (dict(case.extra) for case in reference.values()))
    tools = {}
    for name, path in zip(names, chosen.masks, strict=True):
        tools_labels = labels_in({"mask_labels": own[name]}) if name in own else labels
        tools[name] = with_checked_labels(find_masks(path, split, chosen.encoding), tools_labels)
    comparison = compare_tools(reference, tools, chosen.by)
    with claim(folder, outputs):
        write_table(comparison.cases, folder / _CASES)
        if len(comparison.unmatched):
            write_table(comparison.unmatched, folder / _UNMATCHED)
        sentences, page = write_tools_report(folder, comparison, chosen.note, chosen.show_images)
    logger.info("%s\nCases: %s\nReport: %s", "\n".join(sentences), folder / _CASES, page)


def _names(paths: Sequence[Path]) -> list[str]:
    """What tells the tools apart."""
    folders = [path.parent if path.name in ("masks", "scans.csv") else path for path in paths]
    return _tails(folders if len(set(folders)) == len(paths) else paths)
