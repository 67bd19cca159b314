"""A config that was edited in its own file acts as the same overlay does."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from monai.bundle import ConfigWorkflow

from calfuse import Classifier
from calfuse.runs import load_model
from calfuse.runs.bundle import write_bundle
from calfuse.runs.checkpoint import read_description
from commands import ROOT, TINY, calfuse, refusal

SOFTMAX = "{_target_: Activationsd, keys: pred, softmax: true}"
SQUARED = '{_target_: Lambdad, keys: pred, func: "$lambda x: (2 * x).softmax(0)"}'


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes text in a copy of configs/, which calfuse then takes for its own."""
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    for module in ("settings.commands", "runs.bundle_configs"):
        monkeypatch.setattr(f"calfuse.{module}.CONFIGS", folder)

    def edited(name, old, new):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))
        return folder / name

    return edited


def through_monai(config, **settings):
    workflow = ConfigWorkflow(str(config), workflow_type=None, **settings)
    workflow.initialize()
    workflow.run()


@pytest.mark.parametrize("command, file", [("evaluate", "evaluate.yaml"), ("predict", "inference.yaml")])
def test_an_edited_postprocessing_runs(tmp_path, edit, trained, other_phantoms, command, file):
    settings = {"checkpoint": trained, "dataset_dir": other_phantoms, "show_images": False}
    through_monai(edit(file, SOFTMAX, SQUARED), **settings, output_dir=tmp_path / "monai")
    calfuse(command, **settings, output_dir=tmp_path / "calfuse")
    squared = Classifier.load(trained).predict(other_phantoms).filter(regex="^p_").to_numpy() ** 2
    for name in ("monai", "calfuse"):
        found = pd.read_csv(tmp_path / name / "predictions.csv").filter(regex="^p_")
        np.testing.assert_allclose(found, squared / squared.sum(1, keepdims=True), atol=1e-4)


def test_predict_takes_its_settings_from_its_config(tmp_path, edit, trained, other_phantoms):
    edit("inference.yaml", "checkpoint: null", f"checkpoint: {trained}")
    edit("inference.yaml", "show_images: true", "show_images: false")
    calfuse("predict", dataset_dir=other_phantoms, output_dir=tmp_path / "out")
    found = pd.read_csv(tmp_path / "out" / "predictions.csv").filter(regex="^p_")
    np.testing.assert_allclose(found, Classifier.load(trained).predict(other_phantoms).filter(regex="^p_"), atol=1e-6)
    assert not (tmp_path / "out" / "key_slices").exists()


def test_an_edited_loss_is_recorded_and_the_stored_config_alone_repeats_the_run(tmp_path, edit, phantoms):
    settings = TINY | {"dataset_dir": phantoms, "output_dir": tmp_path / "run", "resume": True}
    edit("train.yaml", "CrossEntropyLoss,", "CrossEntropyLoss, label_smoothing: 0.3,")
    calfuse("train", **settings)
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_bytes())["loss"]["label_smoothing"] == 0.3
    edit("train.yaml", "label_smoothing: 0.3", "label_smoothing: 0.1")
    assert "loss#label_smoothing was 0.3 and is now 0.1" in refusal("train", **settings | {"epochs": 2})
    through_monai(tmp_path / "run" / "config.yaml", output_dir=tmp_path / "again")
    first, again = (load_model(tmp_path / name).network.state_dict() for name in ("run", "again"))
    torch.testing.assert_close(first, again, atol=0, rtol=0)


def test_a_package_has_none_of_the_users_paths_and_runs_its_own_weights(tmp_path, edit, trained):
    edit("inference.yaml", "checkpoint: null", "checkpoint: /home/smith/other.pt")
    edit("inference.yaml", "  data: null", "  data: [{image: smith}]")
    edit("train.yaml", "dataset_dir: null", "dataset_dir: smith")
    edit("train.yaml", "    data: null", "    data: [{image: smith, label: 0}]")
    (tmp_path / "configs" / "smith.json").write_text("[]")
    write_bundle(trained / "model.pt", read_description(trained / "model.pt"), tmp_path / "bundle")
    assert not [path for path in (tmp_path / "bundle" / "configs").iterdir() if "smith" in path.name + path.read_text()]
    assert json.loads((tmp_path / "bundle" / "configs" / "inference.json").read_bytes())["checkpoint"] is None


@pytest.mark.parametrize("text", ["@home", "$1 + 1", "site #2, a::b", "$'quoted'"])
def test_a_note_and_a_data_name_stay_text_across_a_resume(tmp_path, phantoms, text):
    settings = TINY | {"dataset_dir": phantoms, "output_dir": tmp_path, "note": text, "data_name": text}
    calfuse("train", **settings)
    calfuse("train", **settings, resume=True)
    calfuse("train", overlay=tmp_path / "config.yaml", resume=True, epochs=1)
    stored = ConfigWorkflow(str(tmp_path / "config.yaml"), workflow_type=None)
    stored.initialize()
    description = read_description(tmp_path / "model.pt")
    assert description.note == description.recipe["data_name"] == stored.parser["chosen"].note == text


def test_monais_command_line_does_not_run_a_note():
    workflow = ConfigWorkflow(str(ROOT / "configs" / "train.yaml"), note="$1 + 1", data_name="@seed")
    workflow.initialize()
    assert (workflow.parser["chosen"].note, workflow.parser["chosen"].data_name) == ("$1 + 1", "@seed")


def test_a_named_handler_that_would_never_run_is_refused(tmp_path, edit, phantoms):
    edit("train.yaml", "*@handlers.values(), ", "")
    assert "never runs handlers#" in refusal("train", **TINY, dataset_dir=phantoms, output_dir=tmp_path / "run")


def test_a_resume_says_when_the_shipped_model_has_changed(tmp_path, monkeypatch, trained, other_phantoms):
    settings = {"dataset_dir": next(other_phantoms.parent.rglob("*.png")), "output_dir": tmp_path, "show_images": False}
    with monkeypatch.context() as patch:
        patch.setattr("calfuse.locations._shipped", lambda _: trained / "model.pt")
        calfuse("predict", **settings)
    assert "the shipped model has changed" in refusal("predict", **settings, resume=True)
