"""`report`: metrics and a report from any model's predictions or masks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from calfuse.calibration.temperature import fit_temperature, logits_of
from calfuse.errors import CalfuseError
from calfuse.evaluation.comparison import compare_models, scaling_table
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import METRICS, summarise
from calfuse.report.comparison import scaling_section, write_comparison
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT, Page
from calfuse.report.phrases import count
from calfuse.report.pictures import Gallery, distinct_names, short_path
from calfuse.runs.folder import PREDICTIONS, check_unused, claim
from calfuse.scans.catalog.columns import check_column
from calfuse.scans.catalog.lists import labels_in
from calfuse.scans.masks.labels import as_labels
from calfuse.scans.masks.mask_sets import find_masks
from calfuse.scans.tables import write_table
from calfuse.settings.records import ReportSettings
from calfuse.studies.pages.tools import write_tools_report
from calfuse.studies.scoring.tools import compare_tools, with_checked_labels

T = TypeVar("T")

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
    outputs = (METRICS, REPORT, PREDICTIONS) if chosen.validation else (METRICS, REPORT)
    check_unused(folder, outputs)
    tables = [Predictions.read(path, chosen.class_map, chosen.encoding) for path in paths]
    scaling = None
    if chosen.validation:
        temperatures = _fitted_temperatures(chosen, tables)
        scaled = [table.scaled(one) for table, one in zip(tables, temperatures, strict=True)]
        runs = zip(tables, scaled, temperatures, strict=True)
        scaling = scaling_section(scaling_table(_by_model(paths, runs)))
        tables, note = scaled, f"{note} Every figure is after temperature scaling.".strip()
    by = chosen.by
    check_column(by, tables[0].table[tables[0].extra].to_dict("records"))
    with claim(folder, outputs):
        if len(tables) == 1:
            summary = summarise(tables[0], by)
            gallery = Gallery(paths[0].parent) if chosen.show_images else None
            subtitle = short_path(str(paths[0])) if gallery else "One table."
            paragraph = methods(summary)
            if scaling:
                summary["temperature"] = temperatures[0]
                paragraph += f" The logits were divided by {temperatures[0]:g},"
                paragraph += " which was fitted on other slices by NLL."
                tables[0].write(folder / PREDICTIONS)
            write_evaluation_report(Page(folder, subtitle, note, gallery), tables[0], summary, paragraph, [scaling])
        else:
            page = Page(folder, f"{len(tables)} predictions tables.", note)
            write_comparison(page, compare_models(_by_model(paths, tables), by), by, [scaling])


def _fitted_temperatures(chosen: ReportSettings, tables: Sequence[Predictions]) -> list[float]:
    paths, temperatures = chosen.validation or [], []
    if len(paths) != len(tables):
        raise CalfuseError(f"validation needs a table for each of the {len(tables)} in predictions, in their order.")
    for path, table in zip(paths, tables, strict=True):
        sample = Predictions.read(path, chosen.class_map, chosen.encoding)
        if sample.classes != table.classes:
            raise CalfuseError(f"{path} has the classes {', '.join(sample.classes)}, which its model's table has not.")
        if sample.table.equals(table.table):
            raise CalfuseError(f"{path} is the table to be scored. A temperature must be fitted on other slices.")
        temperatures.append(fit_temperature(logits_of(sample.probabilities), sample.labels))
    return temperatures


def _by_model(paths: list[Path], runs: Iterable[T]) -> dict[str, list[T]]:
    """Paths that differ only in `-seedN` are runs of one model."""
    models = defaultdict(list)
    for name, one in zip(distinct_names(paths), runs, strict=True):
        models[re.sub(r"(-seed\d+)?((/evaluation)?/predictions)?\.\w+$", "", name)].append(one)
    return models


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
        subtitle = f"{count(len(tools), 'tool')} against one reference."
        gallery = Gallery() if chosen.show_images else None
        write_tools_report(Page(folder, subtitle, chosen.note, gallery, [f"Cases: {folder / _CASES}"]), comparison)


def _names(paths: Sequence[Path]) -> list[str]:
    """What tells the tools apart."""
    folders = [path.parent if path.name in ("masks", "scans.csv") else path for path in paths]
    return distinct_names(folders if len(set(folders)) == len(paths) else paths)
