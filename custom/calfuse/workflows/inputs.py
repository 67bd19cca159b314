"""What `predict` and `evaluate` share: their inputs, their predictor, and the way through their studies."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from calfuse import processes
from calfuse.calibration.sets import check_coverage
from calfuse.calibration.temperature import BOUNDS
from calfuse.datasets.choosing import check_wanted, choose
from calfuse.datasets.entries import Entry
from calfuse.datasets.slices import SliceSet
from calfuse.datasets.studies import Study, sort_entries
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.picked import mark
from calfuse.inference.predictor import Predictor
from calfuse.inference.runtime import with_runtime
from calfuse.measuring.atlas import Atlas
from calfuse.report.pictures import Gallery, short
from calfuse.report.summary import check_column
from calfuse.settings.records import Judging

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Inputs(SliceSet):
    """A command's picked slices, decoded for its engine from the entries in `picked`. Whole scans stay on disk.

    `items` has every entry and study in the input's order.
    """

    items: Sequence[Entry | Study]
    picked: Sequence[Entry]
    predictor: Predictor

    @property
    def studies(self) -> list[Study]:
        return [item for item in self.items if isinstance(item, Study)]


def list_items(entries: Sequence[Entry], chosen: Judging, about: Description, source: Path) -> list[Entry | Study]:
    """Sorted into studies, once the settings are known to fit them."""
    check_column(chosen.by, (dict(entry.extra) for entry in entries))
    if chosen.coverage:
        check_coverage(about.set_scores, chosen.coverage)
    items = sort_entries(entries, source if source.is_dir() else source.parent)
    check_wanted([item for item in items if isinstance(item, Study)], chosen.series)
    return items


def predictor_for(chosen: Judging, model: Model, preprocessing: Any = None) -> Predictor:
    atlas = Atlas(chosen.atlas)
    if chosen.atlas:
        atlas.region(np.zeros((1, 3)))  # A mistake in it must show now, and not at the first tumor.
    running = {"precision": chosen.precision, "batch_size": chosen.batch_size, "coverage": chosen.coverage}
    return Predictor(model, preprocessing, atlas=atlas, **running)  # type: ignore[arg-type]


def on_runtime(inputs: Inputs, chosen: Judging, evaluator: Any) -> Predictor:
    """Give the engine and the predictor the same runtime, chosen by about how many slices all the inputs come to."""
    about, count = inputs.predictor.description, len(inputs.items) - len(inputs.studies)
    for study in inputs.studies:
        for grid in (volume.series.grid for volume in choose(study.volumes, chosen.series, about.kinds).judged):
            count += round(grid.depth / max(1, about.rule.step / grid.thickness))
    evaluator.network = with_runtime(evaluator.network, chosen.runtime, chosen.precision, count)
    return replace(inputs.predictor, runner=evaluator.network)


def share_of(studies: Sequence[Study]) -> Iterator[Study]:
    """This process's studies, under a progress bar."""
    own = studies[processes.rank() :: processes.count()]
    return iter(tqdm(own, "Studies", leave=False, delay=1, disable=None if processes.is_main() else True))


def gallery_for(chosen: Judging, predictor: Predictor) -> Gallery | None:
    return Gallery(mark=partial(mark, predictor), outlines=predictor.model.locates()) if chosen.show_images else None


def about_model(about: Description, chosen: Judging) -> str:
    text = f"Model: {about.architecture} at {about.image_size} px, epoch {about.epoch}"
    if about.temperature != 1:
        text += f", temperature {about.temperature:g}" + (" (at its bound)" if about.temperature in BOUNDS else "")
    return (
        f"{text}. Data: {short(str(chosen.dataset_dir))}." if chosen.dataset_dir and chosen.show_images else f"{text}."
    )
