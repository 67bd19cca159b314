"""MONAI Label's two models: classes for slices, and an outline for a scan."""

import json
import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
import SimpleITK
from fastapi import HTTPException
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from calfuse import CalfuseError
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from calfuse.studies.results.records import Results, records
from calfuse.studies.results.tables import scans_table
from calfuse.studies.results.writing import nifti_mask
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import JudgedStudy, judge_studies

# Neither plug-in shows an answer's flags, so the label's own name must.
DOUBTFUL = "doubtful_"
Data = dict[str, Any]


class Served:
    """The checkpoint, loaded strictly, and again whenever fine-tuning has replaced it."""

    def __init__(self, path: Path, trust_code: bool) -> None:
        self.path, self.trust_code, self.version = path, trust_code, 0

    @property
    def predictor(self) -> ScanPredictor:
        if self.version != (version := self.path.stat().st_mtime_ns):
            network = open_network(self.path, "auto", trust_code=self.trust_code)
            self._predictor, self.version = ScanPredictor(network), version
        return self._predictor

    @property
    def labels(self) -> dict[str, int]:
        """Each label's value in a mask: the types, and then the same for a scan that is deferred or unfamiliar."""
        types = self.predictor.description.types
        return {name: value for value, name in enumerate([*types, *(DOUBTFUL + name for name in types)], 1)}

    def answer(self, image: str) -> JudgedStudy:
        """For a volume file, or the folder of a DICOM series."""
        studies = [study for study in find_studies(find_unlabelled(Path(image))) if not study.is_slice]
        if not studies:
            raise CalfuseError("The image gets no outline: it is a single slice.")
        (answer,) = judge_studies(studies[:1], self.predictor)
        if not answer.cases:
            reasons = [*(f"it {problem}" for problem in answer.failed.values()), *answer.passed_over.values()]
            raise CalfuseError(f"The image gets no outline: {reasons[0]}.")
        return answer


class ClassifySlices(InferTask):
    def __init__(self, served: Served) -> None:
        classes = dict(enumerate(served.predictor.description.classes))
        super().__init__(InferType.CLASSIFICATION, classes, 2, "Each slice's class, with its flags.")
        self.served = served

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Data) -> tuple[None, Data]:
        """One answer for an image or a named `slice`; for a whole volume, a list of them under `slices`."""
        try:
            rows = self._rows(request)
        except CalfuseError as error:
            raise HTTPException(400, f"The image {error}.") from error
        answers = [self._answer(row) for row in records(rows)]
        return None, answers[0] if len(answers) == 1 else {"slices": answers}

    def _rows(self, request: Data) -> pd.DataFrame:
        scan, wanted = read_scan(Path(request["image"]), request.get("frame")), request.get("slice")
        if wanted is not None:
            scan = scan.pick(int(wanted) if str(wanted).isdigit() else wanted)
        return judge(scan, self.served.predictor).slices

    def _answer(self, row: Data) -> Data:
        scores = [{"idx": k, "label": name, "score": row[f"p_{name}"]} for k, name in self.labels.items()]
        known = {name: row[name] for name in ("slice", "defer", "unfamiliar", "distance", "reason") if name in row}
        return known | {"prediction": scores}


class OutlineTumor(InferTask):
    """3D Slicer and OHIF list a model of this type. Each lesion has its own type's value in the mask."""

    def __init__(self, served: Served) -> None:
        text = "A verdict for a contrast T1 scan, and the outline of each tumor."
        super().__init__(InferType.SEGMENTATION, served.labels, 3, text)
        self.served = served

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Data) -> tuple[str, Data]:
        try:
            answer = self.served.answer(request["image"])
        except CalfuseError as error:
            raise HTTPException(400, str(error)) from error
        case, table = answer.cases[0], scans_table(Results.of(answer).scans, self.served.predictor.description.classes)
        mask = nifti_mask(self._by_label(case.finding).astype(request.get("result_dtype") or "uint8"), case.scan)
        verdict = json.loads(table.drop(columns=["path", "mask"]).iloc[0].to_json(double_precision=15))
        return _saved(mask, request), verdict | {"label_names": self.served.labels}

    def _by_label(self, finding: Finding) -> np.ndarray:
        prefix = DOUBTFUL if finding.defer or finding.unfamiliar else ""
        return np.array([0, *(self.served.labels[prefix + one.prediction] for one in finding.lesions)], np.uint8)[
            finding.mask
        ]


def _saved(mask: nibabel.Nifti1Image, request: Data) -> str:
    """Label deletes the file once it is sent. Both plug-ins ask for NRRD."""
    nrrd = str(request.get("result_extension")).endswith("nrrd")
    with tempfile.NamedTemporaryFile(suffix=".nrrd" if nrrd else ".nii.gz", delete=False) as file:
        path = file.name
    with tempfile.TemporaryDirectory() as folder:
        nibabel.save(mask, f"{folder}/mask.nii" if nrrd else path)
        if nrrd:
            SimpleITK.WriteImage(SimpleITK.ReadImage(f"{folder}/mask.nii"), path, bool(request.get("result_compress")))
    return path
