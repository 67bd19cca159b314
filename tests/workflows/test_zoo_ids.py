"""The ids that MONAI's own tools set, through the workflow properties that they use."""

import pandas as pd
import pytest
import torch
import yaml
from monai.bundle import ConfigWorkflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse.runs.checkpoint import read_description
from commands import ROOT, TINY, calfuse, refusal


def items(table):
    return pd.read_csv(table).rename(columns={"path": "image"}).to_dict("records")


def validated_epochs(folder):
    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("val_accuracy")]


def test_data_lists_and_an_interval_take_effect(tmp_path, phantoms, other_phantoms):
    held_out = [item | {"image": str(other_phantoms.parent / item["image"])} for item in items(other_phantoms)]
    settings = TINY | {"dataset_dir": phantoms.parent, "output_dir": tmp_path}
    workflow = ConfigWorkflow(str(ROOT / "configs" / "train.yaml"), workflow_type="train", **settings)
    workflow.train_dataset_data, workflow.val_dataset_data = items(phantoms)[:16], held_out
    workflow.max_epochs, workflow.val_interval = 3, 2
    workflow.initialize()
    workflow.run()
    split = pd.read_csv(tmp_path / "split.csv").groupby("split")["path"].agg(list)
    assert split["validation"] == [item["image"] for item in held_out]
    assert split["train"] == [str(phantoms.parent / item["image"]) for item in items(phantoms)[:16]]
    assert validated_epochs(tmp_path) == [2, 3]
    assert read_description(tmp_path / "model.pt").epoch in (2, 3) and torch.load(tmp_path / "last.pt")["epoch"] == 3


def test_an_early_stop_waits_for_a_validation_and_its_run_resumes(tmp_path, phantoms):
    settings = TINY | {"dataset_dir": phantoms, "output_dir": tmp_path, "val_interval": 2, "patience": 1}
    settings |= {"select_by": "last", "resume": True}
    assert "Epoch 1: train_loss" in calfuse("train", **settings | {"epochs": 2})
    printed = calfuse("train", **settings | {"epochs": 4})
    assert "Continuing after epoch 2" in printed and printed.count("val_accuracy") == 1
    assert read_description(tmp_path / "model.pt").epoch == 4


def test_inference_takes_a_data_list(tmp_path, trained, other_phantoms):
    paths = [str(other_phantoms.parent / item["image"]) for item in items(other_phantoms)[::-5]]
    settings = {"checkpoint": trained, "output_dir": tmp_path, "show_images": False}
    workflow = ConfigWorkflow(str(ROOT / "configs" / "inference.yaml"), workflow_type="inference", **settings)
    workflow.dataset_data = [{"image": path} for path in paths]
    workflow.initialize()
    workflow.run()
    assert pd.read_csv(tmp_path / "predictions.csv")["path"].tolist() == paths


@pytest.mark.parametrize(
    "overlay, message",
    [
        ({"train#dataset#data": "list.json"}, "must be a list"),
        ({"train#dataset#data": []}, "lists no images"),
        ({"train#dataset#data": [{"image": "a.png"}]}, "has no labels"),
        ({"validate#dataset#data": [{"image": "a.png", "label": 0}]}, "needs train#dataset#data"),
        ({"train#dataset#data": [{"image": "a.png", "label": 0}], "folds": 2}, "folds cannot"),
    ],
)
def test_a_data_list_that_cannot_be_used_is_refused(tmp_path, overlay, message):
    (tmp_path / "overlay.yaml").write_text(yaml.safe_dump(overlay))
    assert message in refusal("train", **TINY, overlay=tmp_path / "overlay.yaml", output_dir=tmp_path / "run")
