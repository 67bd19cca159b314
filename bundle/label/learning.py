"""Active learning in MONAI Label: which scan to outline next, and fine-tuning on the outlines so far."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
from answering import DOUBTFUL, Data, Served
from archive import final_mask, labelled_images, segment_names
from monailabel.interfaces.datastore import Datastore, DefaultLabelTag
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from calfuse import CalfuseError
from calfuse.runs.checkpoint import read_description
from calfuse.scans.files import atomic_file
from calfuse.scans.masks.segments import read_segments
from calfuse.scans.tables import read_table, write_table


class MostUncertain(Strategy):
    """Each scan is judged once for each model. One that was served and skipped waits until the rest have been."""

    def __init__(self, served: Served) -> None:
        super().__init__("The unlabelled scan whose verdict has the lowest confidence")
        self.served = served
        self.confidences: dict[tuple[str, int], float] = {}
        self.turns: dict[str, int] = {}

    def __call__(self, request: Data, datastore: Datastore) -> Data | None:
        names = datastore.get_unlabeled_images()
        ranked = sorted(
            (self.turns.get(name, 0), self._confidence(datastore.get_image_uri(name)), name) for name in names
        )
        if not ranked:
            return None
        turns, confidence, name = ranked[0]
        self.turns[name] = turns + 1
        return {"id": name, "confidence": confidence}

    def _confidence(self, image: str) -> float:
        key = image, self.served.path.stat().st_mtime_ns
        if key not in self.confidences:
            try:
                confidence = self.served.answer(image).cases[0].finding.confidence
                self.confidences[key] = confidence if pd.notna(confidence) else 0.0  # A possible tumor comes first.
            except CalfuseError:
                self.confidences[key] = 1.0  # Nobody can outline it either.
        return self.confidences[key]


class FineTune(TrainTask):
    """Runs `calfuse train --checkpoint` into a new folder under `runs`, and then serves its model."""

    def __init__(self, served: Served, runs: Path) -> None:
        super().__init__("Fine-tune on the submitted outlines. An empty one means no tumor.")
        self.served, self.runs = served, runs

    def config(self) -> Data:
        return {"max_epochs": 5, "learning_rate": 1e-4, "val_split": 0.2, "head_only": False}

    def stats(self) -> Data:
        return {"best_metric": self.served.predictor.description.validation.get("accuracy", 0)}

    def __call__(self, request: Data, datastore: Datastore) -> Data:
        rows = [self._row(name, datastore) for name in labelled_images(datastore)]
        if len(rows) < 2:
            raise CalfuseError(f"Fine-tuning needs two labelled scans or more, and has {len(rows)}.")
        self.runs.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("label-%Y%m%d-%H%M%S-"), dir=self.runs))
        write_table(pd.DataFrame(rows), folder / "labels.csv")
        given = self.config() | request
        settings: dict[str, Any] = {name: given[name] for name in ("learning_rate", "head_only")}
        settings |= {"epochs": given["max_epochs"], "validation_fraction": given["val_split"]}
        # Always from the model that the server started with, which has seen none of the scans now held out.
        settings |= {"checkpoint": self._first_model(), "trust_code": self.served.trust_code}
        settings |= {"dataset_dir": folder / "labels.csv", "output_dir": folder}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        subprocess.run([sys.executable, "-m", "calfuse", "train", *flags], check=True)
        for made in sorted(folder.glob("model.*")):  # The graph comes first, as the server watches model.pt.
            with atomic_file(self.served.path.with_name(made.name)) as file:
                file.write(made.read_bytes())
        split = read_table(folder / "split.csv", ["patient", "split"])
        held_out = sorted(set(split["patient"][split["split"] != "train"]))
        return {"run": str(folder), "held_out": held_out, **read_description(folder / "model.pt").validation}

    def _first_model(self) -> Path:
        first = self.served.path.with_name("first.pt")
        if not first.exists():
            with atomic_file(first) as file:
                file.write(self.served.path.read_bytes())
        return first

    def _row(self, name: str, datastore: Datastore) -> dict[str, str]:
        """A scan's class is the name of its mask's largest segment."""
        mask, about = final_mask(name, datastore), self.served.predictor.description
        segments = read_segments(mask)
        names = segments.names or segment_names(
            datastore.get_label_info(name, DefaultLabelTag.FINAL), self.served.labels
        )
        value = max(segments.values, key=lambda one: segments.where({one}).sum(), default=0)
        label = names.get(value, "").removeprefix(DOUBTFUL) if value else about.absent
        if label not in about.classes:
            raise CalfuseError(f"The outline of {name} has the value {value}, which is none of {about.types}: {names}.")
        return {"path": datastore.get_image_uri(name), "label": label, "mask": str(mask), "patient": name}
