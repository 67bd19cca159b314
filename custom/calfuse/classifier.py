"""A trained model, used from Python."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from calfuse.catalog.choosing import check_wanted, choose
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import Study, find_studies
from calfuse.catalog.unreadable import check_some_read, log_unreadable
from calfuse.checkpoints import Checkpoints
from calfuse.errors import CalfuseError
from calfuse.inference.finding import Finding
from calfuse.inference.given import Given
from calfuse.inference.judge import judge
from calfuse.inference.network import Network
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import answer_all, read
from calfuse.reading.images import scan_of
from calfuse.reading.labels import as_labels, settled
from calfuse.reading.masks import Mask
from calfuse.reading.scan import Scan
from calfuse.reading.segments import of_labels, read_segments
from calfuse.results.rows import Rows
from calfuse.runtime.choosing import Running
from calfuse.settings.records import Predicting

Paths = str | Path | Iterable[str | Path]


class Classifier:
    """`Classifier.load(path).judge(scan)` gives the verdict of `calfuse predict`. It downloads nothing."""

    def __init__(self, network: Network) -> None:
        self._predictor = Predictor(network)
        self.classes = self._predictor.description.classes

    @classmethod
    def load(cls, path: Checkpoints = None, device: str = "cpu", trust_code: bool = False) -> "Classifier":
        """From a `model.pt` or a run folder, or several as an ensemble; with no path, the bundle's own model.

        A checkpoint whose network or transforms come from outside calfuse, MONAI and timm needs `trust_code`.
        """
        return cls(Running(path, device, trust_code=trust_code).network())

    def judge(self, image: Any, mask: Any = None, mask_labels: Sequence[int] | str | None = None) -> Finding:
        """One scan: a file, the folder of one study, a nibabel or SimpleITK image, or a `MetaTensor`.

        A `mask`, as a file or such an image, becomes the finding's outline, and the model's own is its `opinion`.
        """
        if not isinstance(image, str | os.PathLike):
            scan = scan_of(image)
            return judge(scan, self._predictor, None if mask is None else _given(mask, scan, mask_labels))
        studies = _studies(Path(image))
        studies = [study for study in studies if not study.is_slice and _has_scan(study)] or studies
        if len(studies) > 1:
            raise CalfuseError(f"{image} holds {len(studies)} studies or pictures. Name one, or use predict_scans.")
        likeliest = choose(studies[0].acquisitions, known=self._predictor.description.kinds).judged[:1]
        if mask is not None and likeliest:
            scan = read(likeliest[0])
            return judge(scan, self._predictor, _given(mask, scan, mask_labels))
        (answer,) = answer_all(studies, self._predictor)
        if not answer.cases:
            raise CalfuseError(f"{image} gets no verdict: {answer.why_none}.")
        return answer.cases[0].finding

    def predict(self, paths: Paths) -> pd.DataFrame:
        """A row for each slice of every series in the given files, folders and tables, as in `predictions.csv`.

        Unreadable files have no row. They are logged, and `attrs["unreadable"]` maps each to its cause.
        """
        rows = self._rows(_studies(paths), "all")
        if not rows.slices:
            check_some_read(rows.unreadable)
        table = rows.slices_table(self.classes)
        table.attrs["unreadable"] = {row["path"]: row["problem"] for row in rows.unreadable}
        return table

    def predict_scans(self, paths: Paths, series: str = "auto") -> pd.DataFrame:
        """A row for each study, as in `scans.csv`. `mask` is empty, since no file is written; `judge` gives one."""
        studies = _studies(paths)
        check_wanted(studies, series)
        return self._rows(studies, series).scans_table(self.classes)

    def _rows(self, studies: list[Study], series: str) -> Rows:
        by_study = {answer.study: Rows.of(answer) for answer in answer_all(studies, self._predictor, series)}
        rows = Rows.join(by_study[study] for study in studies)
        log_unreadable(rows.unreadable)
        return rows


def _given(mask: Any, scan: Scan, mask_labels: Sequence[int] | str | None) -> Given:
    labels = as_labels(Predicting.declared()["mask_labels"].convert("mask_labels", mask_labels))
    image = None if isinstance(mask, str | os.PathLike) else scan_of(mask)
    try:
        segments = of_labels(image) if image else read_segments(Path(mask))
        labels = settled(labels, [segments])
        return Given.of(Mask.of(segments, labels, scan), scan, labels)
    except CalfuseError as error:
        raise CalfuseError(f"The mask cannot be used: {error}") from error


def _has_scan(study: Study) -> bool:
    return any(one.series for one in study.acquisitions)


def _studies(paths: Any) -> list[Study]:
    given = [paths] if isinstance(paths, str | os.PathLike) or hasattr(paths, "affine") else paths
    sources: list[Any] = list(given) if isinstance(given, Iterable) and getattr(given, "ndim", 1) == 1 else [given]
    if not sources:
        raise CalfuseError("predict was given no paths.")
    if others := [source for source in sources if not isinstance(source, str | os.PathLike)]:
        raise CalfuseError(f"This takes paths, and was given a {type(others[0]).__name__}. Use judge for an image.")
    return find_studies([entry for source in sources for entry in find_unlabelled(Path(source), must_exist=False)])
