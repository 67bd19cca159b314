"""MONAI Label's two models: classes for slices, and an outline for a scan."""

import json
import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
import torch
from fastapi import HTTPException
from monai.data import MetaTensor
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.tasks.infer.bundle import BundleInferTask

from calfuse import CalfuseError
from calfuse.datasets.sources import find_unlabelled
from calfuse.export.outlines import nifti_mask
from calfuse.inference.model import Model
from calfuse.inference.predictor import flag
from calfuse.inference.scans import Judgement, assess
from calfuse.networks.folding import for_prediction
from calfuse.processes import choose_device
from calfuse.reading.kinds import kind_from_pixels
from calfuse.reading.reader import read_scan
from calfuse.runs import load_model
from calfuse.transforms.head import Survey

Data = dict[str, Any]


class Served:
    """The checkpoint, loaded strictly, and again whenever fine-tuning has replaced it."""

    def __init__(self, path: Path, trust_code: bool) -> None:
        self.path, self.trust_code, self.version = path, trust_code, 0

    @property
    def model(self) -> Model:
        if self.version != (version := self.path.stat().st_mtime_ns):
            self._model = for_prediction(load_model(self.path, trust_code=self.trust_code), choose_device("auto"))
            self.version = version
        return self._model

    @property
    def labels(self) -> dict[str, int]:
        """Each tumor class's value in a mask."""
        about = self.model.describe()
        return {name: value for value, name in enumerate((one for one in about.classes if one != about.absent), 1)}

    def judge(self, image: str) -> Judgement:
        return assess(self.model, find_unlabelled(Path(image)))[0]


class ClassifySlices(BundleInferTask):
    def __init__(self, path: str, conf: dict[str, str], served: Served) -> None:
        super().__init__(path, conf, type=InferType.CLASSIFICATION, add_post_restore=False)
        self.served = served

    def __call__(self, request: Data, callbacks: Any = None) -> tuple[None, Data]:
        """One answer for an image or a named `slice`; for a whole volume, a list of them under `slices`."""
        try:
            scan = read_scan(Path(request["image"]), request.get("frame"))
        except CalfuseError as error:
            raise HTTPException(400, f"The image {error}.") from error
        slices, survey = scan.slices, Survey(list(scan.slices.values()))
        kind = scan.about.kind or kind_from_pixels(survey.sample)
        request = {**request, "survey": survey, "spacing": scan.spacing, "kind": kind}
        wanted = [number for number in slices if request.get("slice") is None or str(number) == str(request["slice"])]
        if not wanted:
            raise HTTPException(400, f"The image has slices 0 to {len(slices) - 1}, and no slice {request['slice']}.")
        classify = super().__call__
        answers = [{"slice": n, **classify({**request, "image": slices[n]}, callbacks)[1]} for n in wanted]
        return None, answers[0] if len(answers) == 1 else {"slices": answers}

    @torch.no_grad()
    def run_inferer(self, data: Data, convert_to_batch: bool = True, device: str = "cpu") -> Data:
        model = self.served.model
        outputs = model.outputs(data["image"].as_tensor()[None].to(model.description.device))
        found = flag(model, outputs["logits"].double().softmax(1).amax(1), outputs["features"], [data["kind"]])
        flags = {name: values.item() for name, values in found.items()}
        return data | {"pred": MetaTensor(outputs["logits"][0]), "flags": flags}

    def writer(self, data: Data, extension: Any = None, dtype: Any = None) -> tuple[None, Data]:
        return None, super().writer(data)[1] | data["flags"]


class OutlineTumor(InferTask):
    """3D Slicer and OHIF list a model of this type. The mask's value is that of the verdict's class."""

    def __init__(self, served: Served) -> None:
        about = "A verdict for a contrast T1 scan, and a coarse outline of its tumor."
        super().__init__(InferType.SEGMENTATION, served.labels, 3, about)
        self.served = served

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Data) -> tuple[str, Data]:
        try:
            judgement = self.served.judge(request["image"])
        except CalfuseError as error:
            raise HTTPException(400, str(error)) from error
        if not judgement.cases:
            reasons = judgement.passed_over["reason"].tolist() or ["it is a single slice"]
            raise HTTPException(400, f"The image gets no outline: {reasons[0]}.")
        mask, verdict = (
            nifti_mask(judgement.cases[0]),
            json.loads(judgement.table().iloc[0].to_json(double_precision=15)),
        )
        values = np.asarray(mask.dataobj) * np.uint8(self.served.labels.get(verdict["prediction"], 0))
        mask = nibabel.Nifti1Image(
            values, mask.affine, mask.header, dtype=np.dtype(request.get("result_dtype") or "uint8")
        )
        answer = {name: value for name, value in verdict.items() if name not in ("path", "mask", "volume_ml")}
        return _saved(mask, request), answer | {"label_names": self.served.labels}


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
