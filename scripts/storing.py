"""What results/ keeps of a run: its description, and tables that name no folder of the machine it ran on."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
from hardware import describe_hardware

from calfuse.inference.devices import choose_device
from calfuse.runs import folder
from calfuse.runs.checkpoint import read_description

_UNUSED = ["prediction", "confidence", "nearest", "similarity", "distance", "reason", "source"]


def read_predictions(evaluation: Path) -> pd.DataFrame:
    """The columns that the tables of docs/results.md need."""
    return pd.read_csv(evaluation / "predictions.csv", dtype={"patient": str}).drop(columns=_UNUSED, errors="ignore")


def store(rows: pd.DataFrame, path: Path, root: Path | None = None) -> None:
    """Write the rows with their paths relative to `root`, or else to the deepest folder that holds them all."""
    if "path" in rows:
        start = root or os.path.commonpath([Path(one).parent for one in rows["path"]])
        rows = rows.assign(path=[Path(os.path.relpath(one, start)).as_posix() for one in rows["path"]])
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False, float_format="%.6g")


def store_description(run: Path, path: Path, device: str = "auto", **more: object) -> None:
    about = json.loads(read_description(run / "model.pt").to_json()) | more
    about["hardware"] = describe_hardware(choose_device(device))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(about, indent=1) + "\n")


def install(run: Path, split: Path, models: Path) -> None:
    """Ship a run's model, with the public patients that the table `split` gave it, for the audit."""
    models.mkdir(exist_ok=True)
    for name in ("model.pt", "model.onnx"):
        shutil.copyfile(run / name, models / name)
    patients = pd.read_csv(split, dtype=str).query("split != 'test'")["patient"].dropna()
    public = sorted(set(patients[patients.str.startswith("figshare-")]))
    (models / folder.PATIENTS).write_text("".join(f"{name}\n" for name in public), encoding="utf-8")
