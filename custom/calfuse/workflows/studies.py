"""What `predict` and `evaluate` share: checking the studies, and writing each one's answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calfuse.calibration.sets import check_coverage
from calfuse.calibration.temperature import TEMPERATURE_BOUNDS
from calfuse.errors import TOO_LARGE, is_out_of_memory
from calfuse.inference.description import Description
from calfuse.inference.predictor import Network
from calfuse.locations import ROOT
from calfuse.report.page import Page
from calfuse.report.pictures import short_path
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.columns import check_column
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.series_selection import check_series_setting
from calfuse.scans.catalog.sources import log_unreadable
from calfuse.scans.catalog.studies import Study, find_studies
from calfuse.scans.catalog.studies_table import listed_rows
from calfuse.settings.records import EvaluateSettings, InferenceSettings, PredictSettings
from calfuse.studies.measuring.atlas import Atlas
from calfuse.studies.pages.viewer_files import MarkedGallery, write_pictures
from calfuse.studies.results.records import Results
from calfuse.studies.results.writing import remove_files, write_findings
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import JudgedStudy


@dataclass(frozen=True)
class Inputs:
    """Every study in the input's order, and those that are `pending`."""

    studies: Sequence[Study]
    pending: Sequence[Study]


def checked_studies(
    entries: Sequence[Entry], chosen: InferenceSettings, description: Description, source: Path
) -> list[Study]:
    check_column(chosen.by, (dict(entry.extra) for entry in entries))
    if chosen.coverage:
        check_coverage(description.set_scores, chosen.coverage)
    studies = find_studies(entries, source if source.is_dir() else source.parent)
    check_series_setting(studies, chosen.series)
    return studies


def predictor_with(network: Network, chosen: InferenceSettings) -> ScanPredictor:
    atlas = Atlas(chosen.atlas)
    if chosen.atlas:
        atlas.region(np.zeros((1, 3)))  # A mistake in it must show now, and not at the first tumor.
    return ScanPredictor(network, batch_size=chosen.batch_size, coverage=chosen.coverage, atlas=atlas)


def write_study(
    judged: JudgedStudy,
    chosen: InferenceSettings,
    description: Description,
    score: Callable[[Results, JudgedStudy], Results] | None = None,
) -> Results:
    folder = chosen.output_dir
    try:
        results = write_findings(judged, description, folder)
        if chosen.show_images and not (score and judged.study.is_slice):
            results.files.extend(path for case in judged.cases for path in write_pictures(case, folder))
        results = score(results, judged) if score else results
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remove_files(judged.study.key, folder)
        results = Results.of(replace(judged, cases=[], failed={case.acquisition: TOO_LARGE for case in judged.cases}))
    log_unreadable(results.problems)
    return replace(results, studies=listed_rows(judged.study, chosen.series, description.sequences))


def page_for(chosen: PredictSettings | EvaluateSettings, predictor: ScanPredictor) -> Page:
    model = predictor.description
    text = f"Model: {model.architecture} at {model.image_size} px, epoch {model.epoch}"
    if model.temperature != 1:
        text += f", temperature {model.temperature:g}"
        text += " (at its bound)" if model.temperature in TEMPERATURE_BOUNDS else ""
    if chosen.dataset_dir and chosen.show_images:
        text += f". Data: {short_path(str(chosen.dataset_dir))}"
    gallery = MarkedGallery(predictor=predictor) if chosen.show_images else None
    return Page(chosen.output_dir, f"{text}.", model.note, gallery)


def network_for(chosen: InferenceSettings, bundle_root: Path = ROOT) -> Network:
    names = ("checkpoint", "device", "precision", "runtime", "trust_code", "cache_dir")
    return open_network(**{name: getattr(chosen, name) for name in names}, bundle_root=bundle_root)
