"""A MONAI Label app for one calfuse bundle: answers, outlines, active learning and fine-tuning."""

import os
from pathlib import Path
from typing import Any

from answering import ClassifySlices, OutlineTumor, Served
from archive import name_segments_by_value
from learning import FineTune, MostUncertain
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.random import Random

from calfuse.runs.bundle import BUNDLE_NAME

SEGMENTATION = "calfuse_segmentation"


class CalfuseApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        os.environ.pop("MONAI_LABEL_CORS_ORIGINS", None)  # Label's training process crashes on any origin.
        self.served = Served(
            Path(app_dir, "model", BUNDLE_NAME, "models", "model.pt"), conf.get("trust_code") == "true"
        )
        name_segments_by_value(self.served.labels)
        about = "Finds and classifies brain tumors in MRI. For research, not diagnosis."
        labels = list(self.served.labels) if self.served.predictor.locates else None
        super().__init__(app_dir, studies, conf, name="calfuse", description=about, labels=labels)

    def init_infers(self) -> dict[str, Any]:
        outlines = {SEGMENTATION: OutlineTumor(self.served)} if self.served.predictor.locates else {}
        return outlines | {BUNDLE_NAME: ClassifySlices(self.served)}

    def init_strategies(self) -> dict[str, Any]:
        return {"uncertain": MostUncertain(self.served), "random": Random()}

    def init_trainers(self) -> dict[str, Any]:
        runs = Path(self.conf.get("runs", "runs"))
        return {SEGMENTATION: FineTune(self.served, runs)} if self.served.predictor.locates else {}
