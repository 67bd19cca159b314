import json
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse.handlers import Checkpointer, warmup_cosine
from calfuse.runs.checkpoint import read_description
from commands import ROOT, TINY, calfuse, flags, python


@pytest.fixture(scope="module")
def recipe(phantoms):
    return TINY | {"dataset_dir": phantoms, "epochs": 2, "select_by": "last"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("calibrated")
    configs = str([str(ROOT / "configs" / name) for name in ("train.yaml", "calibrated.yaml")])
    python("-m", "monai.bundle", "run", "training", "--config_file", configs, *flags(**recipe, output_dir=folder))
    return folder


def test_the_rate_rises_then_follows_a_cosine_to_zero():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    scheduler, rates = warmup_cosine(optimizer, steps=6, warmup=0.3), []
    for _ in range(7):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464, 0], abs=1e-4)


@pytest.mark.integration
def test_the_average_is_saved_with_its_temperature(folder):
    description, state = read_description(folder / "model.pt"), torch.load(folder / "last.pt")["state"]
    assert description.mirror_average and description.temperature != 1
    saved = torch.load(folder / "model.pt")["network.head.weight"]
    assert torch.equal(saved, state["kept_network"]["head.weight"])
    assert not torch.equal(saved, state["network"]["head.weight"])
    assert EventAccumulator(str(folder)).Reload().Scalars("learning_rate")[-1].value == 0


@pytest.mark.integration
def test_both_ways_of_running_agree_across_a_resume(tmp_path, recipe, folder, monkeypatch):
    again, save = recipe | {"overlay": "calibrated.yaml", "output_dir": tmp_path, "resume": True}, Checkpointer._save
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Checkpointer, "_save", lambda self, engine: sys.exit(save(self, engine)))
        calfuse("train", **again)
    assert "Continuing after epoch 1" in calfuse("train", **again)
    ours, theirs = (torch.load(place / "last.pt")["state"]["kept_network"] for place in (tmp_path, folder))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_half_precision_figures_are_those_of_the_stored_weights(tmp_path, recipe):
    calfuse("train", **recipe, output_dir=tmp_path, half_precision=True, precision="bfloat16", temperature_scaling=True)
    calfuse("evaluate", checkpoint=tmp_path, split="validation", output_dir=tmp_path / "check", show_images=False)
    measured = json.loads((tmp_path / "check" / "metrics.json").read_text())["nll"]
    assert read_description(tmp_path / "model.pt").validation["nll"] == pytest.approx(measured, abs=1e-7)
    assert torch.load(tmp_path / "model.pt")["network.head.weight"].dtype == torch.float16
