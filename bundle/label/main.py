"""A MONAI Label app for one calfuse bundle. It loads strictly, adds the two flags, and takes whole volumes."""

from pathlib import Path
from typing import Any

import torch
from fastapi import HTTPException
from monai.data import MetaTensor
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferType
from monailabel.tasks.infer.bundle import BundleInferTask

from calfuse import CalfuseError
from calfuse.export.bundle import BUNDLE_NAME
from calfuse.reading.reader import read_scan
from calfuse.transforms.head import Survey

Data = dict[str, Any]


class ClassifySlices(BundleInferTask):
    def __init__(self, path: str, conf: dict[str, str]) -> None:
        super().__init__(path, conf, type=InferType.CLASSIFICATION, add_post_restore=False, load_strict=True)

    def __call__(self, request: Data, callbacks: Any = None) -> tuple[None, Data]:
        """One answer for an image or a named `slice`; for a whole volume, a list of them under `slices`."""
        try:
            scan = read_scan(Path(request["image"]))
        except CalfuseError as error:
            raise HTTPException(400, f"The image {error}.") from error
        slices = scan.slices
        request = {**request, "survey": Survey(list(slices.values())), "spacing": scan.spacing}
        wanted = [number for number in slices if request.get("slice") is None or str(number) == str(request["slice"])]
        if not wanted:
            raise HTTPException(400, f"The image has slices 0 to {len(slices) - 1}, and no slice {request['slice']}.")
        classify = super().__call__
        answers = [{"slice": n, **classify({**request, "image": slices[n]}, callbacks)[1]} for n in wanted]
        return None, answers[0] if len(answers) == 1 else {"slices": answers}

    @torch.no_grad()
    def run_inferer(self, data: Data, convert_to_batch: bool = True, device: str = "cpu") -> Data:
        model = self._get_network(device, data)
        outputs = model.outputs(data["image"].as_tensor()[None].to(device))
        logits = outputs["logits"][0]
        flags = model.describe().flags(logits.double().softmax(0).max(), model.distance(outputs["features"]))
        return data | {"pred": MetaTensor(logits), "flags": {name: bool(flag) for name, flag in flags.items()}}

    def writer(self, data: Data, extension: Any = None, dtype: Any = None) -> tuple[None, Data]:
        return None, super().writer(data)[1] | data["flags"]


class CalfuseApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        torch.backends.cudnn.allow_tf32 = False  # So that a GPU answers as `calfuse predict` does.
        about = "Brain MRI slice classification. For research, not diagnosis."
        super().__init__(app_dir, studies, conf, name="calfuse", description=about)

    def init_infers(self) -> dict[str, BundleInferTask]:
        return {BUNDLE_NAME: ClassifySlices(str(Path(self.app_dir, "model", BUNDLE_NAME)), self.conf)}
