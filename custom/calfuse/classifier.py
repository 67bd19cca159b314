"""A trained model, used from Python."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from calfuse.errors import CalfuseError, explained
from calfuse.inference.predictor import Network
from calfuse.locations import Checkpoints
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.series_selection import check_series_setting, select_series
from calfuse.scans.catalog.sources import check_some_read, find_unlabelled, log_unreadable
from calfuse.scans.catalog.studies import Study, find_studies
from calfuse.scans.formats.volumes import scan_of
from calfuse.scans.masks.labels import as_labels, checked_labels
from calfuse.scans.masks.mask import Mask
from calfuse.scans.masks.segments import of_labels, read_segments
from calfuse.scans.scan import Scan
from calfuse.settings.records import PredictSettings
from calfuse.studies.results.records import Results, ScanResult, Unreadable
from calfuse.studies.results.tables import predictions_table, scans_table
from calfuse.studies.verdicts.external_mask import ExternalMask
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import judge_studies, read_acquisition

Paths = str | Path | Iterable[str | Path]
_PATH = (str, os.PathLike)


class Classifier:
    """`Classifier.load(path).judge(scan)` gives the verdict of `calfuse predict`. It downloads nothing."""

    def __init__(self, network: Network) -> None:
        self._predictor = ScanPredictor(network)
        self.classes = self._predictor.description.classes

    @classmethod
    def load(cls, path: Checkpoints = None, device: str = "cpu", trust_code: bool = False) -> "Classifier":
        """From a `model.pt` or a run folder, or several as an ensemble; with no path, the bundle's own model.

        A checkpoint whose network or transforms come from outside calfuse, MONAI and timm needs `trust_code`.
        """
        return cls(open_network(path, device, trust_code=trust_code))

    def judge(self, image: Any, mask: Any = None, mask_labels: Sequence[int] | str | None = None) -> Finding:
        """One scan: a file, the folder of one study, a nibabel or SimpleITK image, or a `MetaTensor`.

        A `mask`, as a file or such an image, becomes the finding's outline, and the model's own is its `opinion`.
        """
        if not isinstance(image, _PATH):
            scan = scan_of(image)
            return judge(scan, self._predictor, None if mask is None else _given(mask, scan, mask_labels))
        studies = _studies(Path(image))
        scans = [study for study in studies if not study.is_slice and any(one.series for one in study.acquisitions)]
        studies = scans or studies
        if len(studies) > 1:
            raise CalfuseError(f"{image} holds {len(studies)} studies or pictures. Name one, or use predict_scans.")
        likeliest = select_series(studies[0].acquisitions, known=self._predictor.description.sequences).judged[:1]
        if mask is not None and likeliest:
            scan = read_acquisition(likeliest[0])
            return judge(scan, self._predictor, _given(mask, scan, mask_labels))
        (judged,) = judge_studies(studies, self._predictor)
        if not judged.cases:
            raise CalfuseError(f"{image} gets no verdict: {judged.why_none}.")
        return judged.cases[0].finding

    def predict(self, paths: Paths) -> pd.DataFrame:
        """A row for each slice of every series in the given files, folders and tables, as in `predictions.csv`.

        Unreadable files have no row. They are logged, and `attrs["unreadable"]` maps each to its cause.
        """
        results = self._results(_studies(paths), "all")
        if not results.slices:
            check_some_read(results.problems)
        table = predictions_table(results, self.classes)
        table.attrs["unreadable"] = results.problems
        return table

    def predict_scans(self, paths: Any, series: str = "auto") -> pd.DataFrame:
        """A row for each study, as in `scans.csv`. It takes paths, and images in memory as `judge` does.

        An image's `study` is its place in the list. `mask` is empty, since no file is written.
        """
        scans: list[ScanResult | Unreadable] = []
        for are_paths, run in groupby(enumerate(_as_list(paths)), lambda pair: isinstance(pair[1], _PATH)):
            if are_paths:
                studies = _studies([path for _, path in run])
                check_series_setting(studies, series)
                scans += self._results(studies, series).scans
            else:
                verdicts = {f"image {place}": self.judge(image).without_arrays() for place, image in run}
                scans += [ScanResult(path="", study=name, name=name, verdict=one) for name, one in verdicts.items()]
        return scans_table(scans, self.classes)

    def _results(self, studies: list[Study], series: str) -> Results:
        by_study = {judged.study: Results.of(judged) for judged in judge_studies(studies, self._predictor, series)}
        results = Results.join(by_study[study] for study in studies)
        log_unreadable(results.problems)
        return results


def _given(mask: Any, scan: Scan, mask_labels: Sequence[int] | str | None) -> ExternalMask:
    labels = as_labels(PredictSettings.declared()["mask_labels"].convert("mask_labels", mask_labels))
    image = None if isinstance(mask, _PATH) else scan_of(mask)
    with explained("The mask cannot be used:"):
        segments = of_labels(image) if image else read_segments(Path(mask))
        labels = checked_labels(labels, [segments])
        return ExternalMask.of(Mask.of(segments, labels, scan), scan, labels)


def _as_list(given: Any) -> list[Any]:
    """An image or an array can be iterated too, and is still one input."""
    is_image = hasattr(given, "affine") or hasattr(given, "GetSize") or getattr(given, "ndim", 1) > 1
    sources = [given] if is_image or isinstance(given, _PATH) or not isinstance(given, Iterable) else list(given)
    if not sources:
        raise CalfuseError("predict was given no paths.")
    return sources


def _studies(paths: Any) -> list[Study]:
    sources = _as_list(paths)
    if others := [source for source in sources if not isinstance(source, _PATH)]:
        raise CalfuseError(f"This takes paths, and was given a {type(others[0]).__name__}. Use judge for an image.")
    return find_studies([entry for source in sources for entry in find_unlabelled(Path(source), must_exist=False)])
