"""What `predict` and `evaluate` share: checking the studies, and writing each one's answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calfuse.calibration.sets import check_coverage
from calfuse.calibration.temperature import BOUNDS
from calfuse.catalog.choosing import check_wanted
from calfuse.catalog.columns import check_column
from calfuse.catalog.entries import Entry
from calfuse.catalog.listing import listed_rows
from calfuse.catalog.studies import Acquisition, Study, find_studies
from calfuse.catalog.unreadable import log_unreadable
from calfuse.errors import is_out_of_memory
from calfuse.export.answers import remove_files, write_answer
from calfuse.inference.description import Description
from calfuse.inference.network import Network
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import Answer
from calfuse.locations import ROOT
from calfuse.measuring.atlas import Atlas
from calfuse.reading.failures import TOO_LARGE
from calfuse.report.case_files import write_pictures
from calfuse.report.pictures import Gallery, short
from calfuse.results.rows import Rows
from calfuse.runtime.choosing import Running
from calfuse.settings.records import Evaluating, Judging, Predicting


@dataclass(frozen=True)
class Inputs:
    """Every study in the input's order, and those that are `pending`."""

    studies: Sequence[Study]
    pending: Sequence[Study]


def checked_studies(entries: Sequence[Entry], chosen: Judging, description: Description, source: Path) -> list[Study]:
    check_column(chosen.by, (dict(entry.extra) for entry in entries))
    if chosen.coverage:
        check_coverage(description.set_scores, chosen.coverage)
    studies = find_studies(entries, source if source.is_dir() else source.parent)
    check_wanted(studies, chosen.series)
    return studies


def running(chosen: Judging, bundle_root: Path = ROOT) -> Running:
    names = ("checkpoint", "device", "precision", "runtime", "trust_code", "cache_dir")
    return Running(**{name: getattr(chosen, name) for name in names}, bundle_root=bundle_root)


def predictor_with(network: Network, chosen: Judging) -> Predictor:
    atlas = Atlas(chosen.atlas)
    if chosen.atlas:
        atlas.region(np.zeros((1, 3)))  # A mistake in it must show now, and not at the first tumor.
    return Predictor(network, batch_size=chosen.batch_size, coverage=chosen.coverage, atlas=atlas)


def write_study(
    answer: Answer, chosen: Judging, description: Description, score: Callable[[Rows, Answer], Rows] | None = None
) -> Rows:
    folder = chosen.output_dir
    try:
        rows = write_answer(answer, description, folder)
        if chosen.show_images and not (score and answer.study.is_slice):
            rows.files.extend(path for case in answer.cases for path in write_pictures(case, folder))
        rows = score(rows, answer) if score else rows
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remove_files(answer.study.key, folder)
        rows = Rows.of(replace(answer, cases=[], failed={case.acquisition: TOO_LARGE for case in answer.cases}))
    log_unreadable(rows.unreadable)
    return replace(rows, studies=listed_rows(answer.study, chosen.series, description.kinds))


def gallery_for(chosen: Judging, predictor: Predictor, outlined: Sequence[Acquisition] = ()) -> Gallery | None:
    return Gallery(predictor=predictor, outlined=outlined) if chosen.show_images else None


def subtitle(description: Description, chosen: Predicting | Evaluating) -> str:
    text = f"Model: {description.architecture} at {description.image_size} px, epoch {description.epoch}"
    if description.temperature != 1:
        text += f", temperature {description.temperature:g}"
        text += " (at its bound)" if description.temperature in BOUNDS else ""
    return (
        f"{text}. Data: {short(str(chosen.dataset_dir))}." if chosen.dataset_dir and chosen.show_images else f"{text}."
    )
