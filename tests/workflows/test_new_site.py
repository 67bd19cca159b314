"""calibrate, fine-tuning, cross-validation and ensembles."""

import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from calfuse import Classifier
from calfuse.cli import main
from calfuse.runs import load_model
from calfuse.scans.phantoms import write_phantoms
from commands import ROOT, TINY, calfuse, refusal
from generated import write_heads


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Phantoms in negative, with no pituitary tumor."""
    table = write_phantoms(tmp_path_factory.mktemp("site"), range(200, 224))
    for path in table.parent.rglob("*.png"):
        Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    pd.read_csv(table).query("label != 'pituitary'").to_csv(table, index=False)
    return table


@pytest.mark.integration
def test_the_guides_commands_run(tmp_path, monkeypatch, outliner):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("calfuse.locations._shipped", lambda _: outliner / "model.pt")
    for name, seed in (("sample", 1), ("rest", 2)):
        files = sorted(write_heads(tmp_path / name, 20, seed).glob("images/*/*/*"))
        rows = [(file, file.parts[-3], file.parts[-2], "A") for file in files]
        pd.DataFrame(rows, columns=["path", "label", "patient", "scanner"]).to_csv(f"{name}.csv", index=False)
    commands = re.findall(r"^    calfuse (.*)", (ROOT / "docs" / "new_site.md").read_text(), re.MULTILINE)
    assert {"evaluate", "calibrate", "train"} <= {command.split()[0] for command in commands}
    for command in commands:
        assert main(shlex.split(command)) == 0, command
    metrics = json.loads((tmp_path / "runs" / "checked" / "metrics.json").read_text())
    assert metrics["sets"]["coverage"]["value"] >= 0.9 and list(metrics["by"]["values"]) == ["A"]
    assert load_model(tmp_path / "runs" / "tuned").locates()


def test_calibrate_keeps_the_weights_and_says_what_it_cannot_mend(tmp_path, trained, site, phantoms):
    shuffled = pd.read_csv(site).assign(path=lambda rows: [site.parent / path for path in rows["path"]])
    shuffled["label"] = np.array(["glioma", "no_tumor"])[np.arange(len(shuffled)) // 2 % 2]
    shuffled.head(16).to_csv(tmp_path / "t.csv", index=False)
    out = calfuse("calibrate", checkpoint=trained, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    assert all(
        words in out for words in ("The sample is small", "The fault is discrimination", "no meningioma or pituitary")
    )
    old, new = load_model(trained), load_model(tmp_path / "out")
    torch.testing.assert_close(new.network.state_dict(), old.network.state_dict())
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["nll"] < metrics["before"]["nll"]

    before, after = (Classifier.load(at).predict(site) for at in (trained, tmp_path / "out"))
    logits = np.log(before.filter(regex="^p_").to_numpy()) * old.temperature / new.temperature + new.class_shifts
    np.testing.assert_allclose(after.filter(regex="^p_"), torch.tensor(logits).softmax(1), atol=1e-4)
    assert before["unfamiliar"].mean() > 0.9 and after["unfamiliar"].mean() < 0.5
    assert Classifier.load(tmp_path / "out").predict(phantoms)["unfamiliar"].mean() < 0.5

    shuffled.head(4).to_csv(tmp_path / "t.csv", index=False)
    assert "too small" in refusal(
        "calibrate", checkpoint=trained, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "no"
    )


@pytest.mark.integration
def test_fine_tuning_keeps_the_classes_reports_before_and_after_and_remembers_both_sets(tmp_path, trained, site):
    settings = {"epochs": 6, "batch_size": 4, "learning_rate": 1e-3, "test_fraction": 0.3, "validation_fraction": 0.2}
    calfuse("train", checkpoint=trained, dataset_dir=site, output_dir=(run := tmp_path / "run"), **settings)
    assert Classifier.load(run).classes == Classifier.load(trained).classes
    before, summary = pd.read_csv(run / "before.csv"), pd.read_csv(run / "summary.csv", index_col=0)
    np.testing.assert_allclose(
        before["p_glioma"], Classifier.load(trained).predict(before["path"])["p_glioma"], atol=1e-5
    )
    assert summary["nll_mean"]["after"] < summary["nll_mean"]["before"]
    assert set(before["path"]) == set(pd.read_csv(run / "split.csv").query("split == 'test'")["path"])

    firsts = [pd.read_csv(at / "split.csv").query("split == 'train'").head(1) for at in (trained, run)]
    pd.concat([*firsts, before.head(1)])[["path", "label"]].to_csv(tmp_path / "t.csv", index=False)
    calfuse(
        "evaluate", checkpoint=run, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "check", show_images=False
    )
    assert pd.read_csv(tmp_path / "check" / "predictions.csv")["link"].tolist() == ["copy", "copy", "none"]
    assert "Finished epoch 7" in calfuse("train", overlay=run / "config.yaml", resume=True, epochs=7)


def test_the_head_alone_learns_new_classes(tmp_path, trained, site):
    calfuse(
        "train",
        checkpoint=trained,
        dataset_dir=site,
        class_map="glioma=x,meningioma=x",
        head_only=True,
        epochs=1,
        output_dir=tmp_path,
    )
    old, new = (load_model(at).network.state_dict() for at in (trained, tmp_path))
    assert Classifier.load(tmp_path).classes == ["no_tumor", "x"]
    assert {name for name in old if not torch.equal(old[name], new[name])} == {
        name for name in old if name.startswith("head.")
    }
    assert "checkpoint's is 64" in refusal("train", checkpoint=trained, image_size=96)


@pytest.mark.integration
def test_folds_predict_each_patient_once_resume_and_make_an_ensemble(tmp_path, phantoms, other_phantoms):
    rows = pd.read_csv(phantoms).assign(path=lambda rows: [phantoms.parent / path for path in rows["path"]])
    rows.assign(site=np.where(rows.index < 16, "north", "south")).to_csv(table := tmp_path / "t.csv", index=False)
    settings = TINY | {"dataset_dir": table, "folds": "site", "output_dir": (run := tmp_path / "run")}
    calfuse("train", **settings)
    pooled = pd.read_csv(run / "predictions.csv")
    assert sorted(pooled["path"]) == sorted(map(str, rows["path"])) and set(pooled["link"]) == {"none"}
    assert set(pd.read_csv(run / "fold-1" / "split.csv").query("split != 'test'")["site"]) == {"south"}
    assert list(json.loads((run / "metrics.json").read_text())["by"]["values"]) == ["north", "south"]

    shutil.rmtree(run / "fold-2")
    assert "fold-1 is already tested" in calfuse("train", **settings, resume=True)
    pd.testing.assert_frame_equal(pd.read_csv(run / "predictions.csv"), pooled)

    members = [Classifier.load(run / f"fold-{k}").predict(other_phantoms).filter(regex="^p_") for k in (1, 2)]
    calfuse(
        "predict", checkpoint=f"{run}/fold-1,{run}/fold-2", dataset_dir=other_phantoms, output_dir=tmp_path / "both"
    )
    for both in (pd.read_csv(tmp_path / "both" / "predictions.csv"), Classifier.load(run).predict(other_phantoms)):
        np.testing.assert_allclose(both.filter(regex="^p_"), sum(members) / 2, atol=1e-5)
    assert "takes one checkpoint" in refusal("package", checkpoint=run, output_dir=tmp_path)


def test_fine_tuning_obeys_a_flag_at_its_default_and_says_what_it_held_out_and_had_seen(tmp_path, trained, phantoms):
    printed = calfuse(
        "train", checkpoint=trained, dataset_dir=phantoms, epochs=1, output_dir=tmp_path, mirror_average=False
    )
    tuned, split = load_model(tmp_path).describe(), pd.read_csv(tmp_path / "split.csv")
    assert (tuned.mirror_average, tuned.recipe["temperature_scaling"]) == (False, True)
    held_out = split.query("split == 'validation'")
    assert f"not trained on: {', '.join(held_out['patient'].unique())}." in printed
    seen = pd.read_csv(trained / "split.csv").query("split != 'test'")["path"]
    links = pd.read_csv(tmp_path / "after.csv")["link"]
    assert (links == "copy").tolist() == held_out["path"].isin(seen).tolist() and "not new to the model" in printed


def test_an_overlay_in_a_folder_that_does_not_exist_is_an_error(tmp_path, phantoms):
    assert "Cannot read the overlay" in refusal(
        "train", dataset_dir=phantoms, overlay=tmp_path / "nowhere" / "calibrated.yaml"
    )


def test_fine_tuning_on_two_classes_can_keep_only_those(tmp_path, trained, phantoms):
    rows = pd.read_csv(phantoms).query("label in ['glioma', 'no_tumor']")
    rows.assign(path=[phantoms.parent / path for path in rows["path"]]).to_csv(tmp_path / "two.csv")
    settings = {"checkpoint": trained, "dataset_dir": tmp_path / "two.csv", "epochs": 1}
    assert "--classes own" in calfuse("train", **settings, output_dir=tmp_path / "all")
    calfuse("train", **settings, output_dir=tmp_path / "own", classes="own")
    assert len(Classifier.load(tmp_path / "all").classes) == 4
    assert Classifier.load(tmp_path / "own").classes == ["glioma", "no_tumor"]
