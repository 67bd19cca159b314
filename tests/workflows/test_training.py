import errno
import os
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
import yaml
from monai.bundle import ConfigWorkflow
from PIL import Image
from sklearn.metrics import log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse import Classifier
from calfuse.runs import folder as run
from calfuse.runs.bundle import write_bundle
from calfuse.runs.checkpoint import read_description
from calfuse.scans.phantoms import phantom, write_phantoms
from commands import TINY, bundle_run, calfuse, refusal


def assert_same_run(folder, expected):
    ours, theirs = (torch.load(place / "last.pt")["state"] for place in (folder, expected))
    torch.testing.assert_close(ours["network"], theirs["network"], atol=0, rtol=0)
    assert ours["lr_scheduler"] == theirs["lr_scheduler"]
    ours, theirs = (torch.load(place / "model.pt") for place in (folder, expected))
    del ours["description"], theirs["description"]
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert len({read_description(place / "model.pt").identity() for place in (folder, expected)}) == 1


@pytest.fixture(scope="module")
def recipe(phantoms):
    return TINY | {"dataset_dir": phantoms, "epochs": 3}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("unbroken")
    calfuse("train", **recipe, output_dir=folder)
    return folder


def test_no_patient_crosses_a_split(trained):
    split = pd.read_csv(trained / "split.csv")
    assert list(split) == ["path", "label", "patient", "group", "split"]
    assert set(split["split"]) == {"train", "validation", "test"}
    assert split.groupby("patient")["split"].nunique().max() == 1


def test_tensorboard_gets_the_curves_and_pictures(trained):
    tags = EventAccumulator(str(trained)).Reload().Tags()
    weights = {f"{kind}/scale_{scale}" for kind in ("alpha", "beta") for scale in (1, 2, 3)}
    metrics = {f"val_{name}" for name in ("accuracy", "f1", "ece", "brier", "nll", "auroc")}
    assert set(tags["scalars"]) == {"train_loss", "train_step_loss", "learning_rate"} | metrics | weights
    assert set(tags["images"]) == {"val_reliability", "val_confusion", "train_inputs"}
    assert "Epoch 4" in (trained / "train.log").read_text()


def test_the_best_epoch_is_kept(unbroken):
    events = EventAccumulator(str(unbroken)).Reload()
    scores = [
        (a.value, -n.value) for a, n in zip(events.Scalars("val_accuracy"), events.Scalars("val_nll"), strict=True)
    ]
    assert len(scores) == 3
    assert read_description(unbroken / "model.pt").epoch == scores.index(max(scores)) + 1


def test_training_learns(tmp_path):
    source, others = (
        write_phantoms(tmp_path / name, patients) for name, patients in (("a", range(80)), ("b", range(80, 100)))
    )
    calfuse("train", **TINY | {"epochs": 12}, learning_rate=3e-3, dataset_dir=source, output_dir=tmp_path / "run")
    predicted = Classifier.load(tmp_path / "run").predict(others)["prediction"]
    assert (predicted == pd.read_csv(others)["label"]).mean() > 0.8  # Chance is 0.25.


def test_a_run_stops_early_and_stays_stopped(tmp_path, recipe):
    (tmp_path / "o.yaml").write_text("validate#additional_metrics#val_nll: {_target_: calfuse.handlers.Accuracy}")
    frozen = recipe | {"learning_rate": 1e-12, "epochs": 9, "patience": 2, "overlay": tmp_path / "o.yaml"}
    for _ in range(2):
        assert "Finished epoch 3" in calfuse("train", **frozen, output_dir=tmp_path / "run", resume=True)


def test_a_run_records_the_device_and_precision_as_they_were_asked_for(tmp_path, recipe):
    calfuse("train", **recipe | {"device": "auto", "epochs": 1}, output_dir=tmp_path)
    stored = yaml.safe_load((tmp_path / "config.yaml").read_bytes())
    assert (stored["device"], stored["precision"]) == ("auto", "auto")


def test_calibration_is_fitted_in_the_precision_of_prediction(tmp_path, recipe):
    calfuse("train", **recipe | {"epochs": 1}, precision="bfloat16", output_dir=tmp_path)
    rows = pd.read_csv(tmp_path / "split.csv").query("split == 'validation'")
    table = Classifier.load(tmp_path).predict(rows["path"])
    nll = log_loss(rows["label"], table.filter(regex="^p_"))
    assert read_description(tmp_path / "model.pt").validation["nll"] == pytest.approx(nll, abs=1e-6)


@pytest.mark.integration
def test_workers_change_nothing_even_across_a_resume(tmp_path, recipe):
    (tmp_path / "o.yaml").write_text("train#dataset#transform: {_target_: RandGaussianNoised, keys: image, prob: 0.5}")
    noisy = recipe | {"overlay": tmp_path / "o.yaml", "resume": True}
    calfuse("train", **noisy, output_dir=tmp_path / "alone")
    for epochs in (1, 3):
        calfuse("train", **noisy | {"epochs": epochs}, num_workers=2, output_dir=tmp_path / "workers")
    assert_same_run(tmp_path / "workers", tmp_path / "alone")


@pytest.mark.integration
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, recipe):
    endless = recipe | {"epochs": 1000}
    command = [sys.executable, *bundle_run("training", "train.yaml", **endless, output_dir=tmp_path / "killed")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed" / "last.pt").exists():
            time.sleep(0.01)
        process.kill()
    longer = recipe | {"epochs": torch.load(tmp_path / "killed" / "last.pt")["epoch"] + 2, "resume": True}
    for name in ("killed", "whole"):
        calfuse("train", **longer, output_dir=tmp_path / name)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_a_stop_between_the_two_saves_and_an_extension_change_nothing(tmp_path, recipe, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("calfuse.handlers.checkpointer.write_tensors", lambda *_: sys.exit())
        calfuse("train", **recipe | {"epochs": 1}, output_dir=tmp_path)
    for epochs in (1, 3, 3):
        calfuse("train", **recipe | {"epochs": epochs}, output_dir=tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"resume": False}, "overwrites no result"),
        ({"seed": 1, "batch_size": 8}, "batch_size was 16 and is now 8; seed was 43 and is now 1"),
        ({"epochs": 2}, "already finished 3"),
    ],
)
def test_an_existing_run_is_left_alone(recipe, unbroken, change, message):
    before = {path: path.stat().st_mtime_ns for path in unbroken.iterdir()}
    assert message in refusal("train", **recipe | {"resume": True} | change, output_dir=unbroken)
    assert {path: path.stat().st_mtime_ns for path in unbroken.iterdir()} == before


def test_a_run_records_its_wiring_and_resumes_from_that_record(tmp_path, recipe):
    (tmp_path / "o.yaml").write_text("lr_scheduler#patience: 2")
    calfuse("train", **recipe | {"epochs": 1}, output_dir=tmp_path / "run", overlay=tmp_path / "o.yaml")
    assert read_description(tmp_path / "run" / "model.pt").recipe["overlay"]["lr_scheduler"]["patience"] == 2
    assert "after epoch 1" in calfuse("train", overlay=tmp_path / "run" / "config.yaml", resume=True, epochs=2)
    assert torch.load(tmp_path / "run" / "last.pt")["state"]["lr_scheduler"]["patience"] == 2


def test_resume_refuses_changed_wiring_and_a_folder_in_use(tmp_path, recipe, unbroken):
    (tmp_path / "o.yaml").write_text("lr_scheduler#patience: 2")
    again = recipe | {"output_dir": unbroken, "resume": True}
    assert "lr_scheduler#patience" in refusal("train", **again, overlay=tmp_path / "o.yaml")
    with run.lock(unbroken):
        assert "Another process" in refusal("train", **again)


def test_resume_names_a_changed_file_and_accepts_a_moved_set(tmp_path, recipe, unbroken, phantoms):
    shutil.copytree(phantoms.parent, tmp_path / "moved")
    shutil.copytree(unbroken, tmp_path / "run")
    again = recipe | {"dataset_dir": tmp_path / "moved" / phantoms.name, "output_dir": tmp_path / "run", "resume": True}
    assert "Finished epoch 3" in calfuse("train", **again)
    Image.new("L", (8, 8)).save(tmp_path / "moved" / "glioma" / "phantom_004_1.png")
    assert "phantom_004_1.png is new or changed" in refusal("train", **again)


def test_a_loss_that_is_not_finite_saves_nothing(tmp_path, recipe):
    (tmp_path / "o.yaml").write_text("loss: '$lambda logits, labels: logits.sum() / 0'")
    assert "stopped being finite" in refusal("train", **recipe, output_dir=tmp_path, overlay=tmp_path / "o.yaml")
    assert not list(tmp_path.glob("*.pt"))


def test_any_two_classes_train_and_unreadable_files_are_counted(tmp_path, phantoms):
    shutil.copytree(phantoms.parent / "glioma", tmp_path / "set" / "High grade")
    shutil.copytree(phantoms.parent / "pituitary", tmp_path / "set" / "=low#1")
    (tmp_path / "set" / "High grade" / "broken.png").touch()
    recipe = TINY | {"split_by": "image", "select_by": "nll"}
    assert "broken.png is empty" in calfuse(
        "train", **recipe, dataset_dir=tmp_path / "set", output_dir=tmp_path / "run"
    )
    assert pd.read_csv(tmp_path / "run" / "unreadable.csv")["problem"].tolist() == ["is empty"]
    assert Classifier.load(tmp_path / "run").classes == ["=low#1", "High grade"]


def test_one_class_is_refused(tmp_path, phantoms):
    shutil.copytree(phantoms.parent / "glioma", tmp_path / "set" / "glioma")
    assert "two or more classes" in refusal("train", **TINY, dataset_dir=tmp_path / "set", output_dir=tmp_path / "run")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_in_bfloat16_and_predicts_as_a_cpu_does(tmp_path, recipe, phantoms):
    calfuse("train", **recipe | {"device": "cuda", "architecture": "fusion"}, output_dir=tmp_path)
    assert read_description(tmp_path / "model.pt").recipe["precision"] == "bfloat16"
    on_gpu, on_cpu = (
        Classifier.load(tmp_path, device).predict(phantoms).filter(like="p_") for device in ("cuda", "cpu")
    )
    pd.testing.assert_frame_equal(on_gpu, on_cpu, atol=1e-4)


def test_a_finished_run_that_has_lost_its_model_says_so(tmp_path, recipe, unbroken):
    shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("model.pt"))
    assert "has lost its model.pt" in refusal("train", **recipe, output_dir=tmp_path / "run", resume=True)


def test_a_users_text_is_not_read_as_monais_references(tmp_path, phantoms):
    shutil.copytree(phantoms.parent / "glioma", tmp_path / "set" / "%high")
    shutil.copytree(phantoms.parent / "pituitary", tmp_path / "set" / "low#1")
    overlay = {"note": "% of site #2", "handlers#tensorboard#tag_name": "loss #1 @home"}
    (tmp_path / "o.yaml").write_text(yaml.safe_dump(overlay | {"handlers#tensorboard#iteration_log": True}))
    text = (tmp_path / "o.yaml").read_text() + "handlers#tensorboard#output_transform: \"$lambda out: out['loss']\""
    (tmp_path / "o.yaml").write_text(text)
    calfuse("train", **TINY, dataset_dir=tmp_path / "set", output_dir=tmp_path / "run", overlay=tmp_path / "o.yaml")
    calfuse("train", overlay=tmp_path / "run" / "config.yaml", resume=True, epochs=2)
    description = read_description(tmp_path / "run" / "model.pt")
    assert (description.note, description.classes) == ("% of site #2", ["%high", "low#1"])
    assert "loss #1 @home" in EventAccumulator(str(tmp_path / "run")).Reload().Tags()["scalars"]
    write_bundle(tmp_path / "run" / "model.pt", description, tmp_path / "bundle")
    ConfigWorkflow(str(tmp_path / "bundle" / "configs" / "inference.json"), workflow_type="inference").initialize()


@pytest.mark.parametrize("place", ["tempfile.TemporaryFile", "os.fsync", "calfuse.handlers.tensorboard.SummaryWriter"])
@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_gets_one_line(tmp_path, recipe, monkeypatch, place, cause):
    def refuse(*arguments):
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(place, refuse)
    assert os.strerror(cause) in refusal("train", **recipe, output_dir=tmp_path)


def test_a_kind_with_no_tumors_in_training_is_recognised_and_named(tmp_path, phantoms, other_phantoms):
    rows = pd.read_csv(phantoms).assign(
        path=lambda rows: [phantoms.parent / path for path in rows["path"]], sequence="T1"
    )
    for k in range(17):
        Image.fromarray(255 - phantom("no_tumor", 300 + k)).save(tmp_path / f"{k}.png")
    inverted = pd.DataFrame({"path": [f"{k}.png" for k in range(16)], "label": "no_tumor", "sequence": "FLAIR"})
    pd.concat([rows, inverted]).to_csv(tmp_path / "t.csv", index=False)
    calfuse("train", **TINY | {"epochs": 3}, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "run")
    shutil.copy(rows["path"][0], tmp_path / "scan_t2.png")
    reasons = Classifier.load(tmp_path / "run").predict(
        [tmp_path / "16.png", tmp_path / "scan_t2.png", other_phantoms]
    )["reason"]
    assert "looks like FLAIR" in reasons[0] and reasons[1].endswith("its sequence, T2") and set(reasons[2:]) == {""}


def test_a_run_that_crashed_before_its_first_model_is_tried_again_in_its_folder(tmp_path, recipe):
    refusal("train", **recipe | {"learning_rate": 1e6}, output_dir=tmp_path / "run")
    assert (tmp_path / "run" / "config.yaml").exists() and not (tmp_path / "run" / "model.pt").exists()
    calfuse("train", **recipe, output_dir=tmp_path / "run")
    assert (tmp_path / "run" / "model.pt").exists()


def test_watched_sets_are_scored_at_each_epoch_and_change_nothing(tmp_path, recipe, unbroken, other_phantoms):
    calfuse("train", **recipe, output_dir=tmp_path, watch=f"site_b={other_phantoms}")
    assert_same_run(tmp_path, unbroken)
    events, best = EventAccumulator(str(tmp_path)).Reload(), read_description(tmp_path / "model.pt")
    assert all(len(events.Scalars(f"site_b/{name}")) == 3 for name in ("accuracy", "ece", "brier", "nll"))
    table = Classifier.load(tmp_path).predict(other_phantoms)
    nll = log_loss(pd.read_csv(other_phantoms)["label"], table.filter(regex="^p_"))
    assert events.Scalars("site_b/nll")[best.epoch - 1].value == pytest.approx(nll, abs=1e-5)
    assert str(other_phantoms.parent) not in repr(best)


def test_attention_is_sampled_on_a_cpu_and_stays_with_the_checkpoint(tmp_path, trained, phantoms):
    assert read_description(trained / "model.pt").network["attention"] == "sampled"
    fused = TINY | {"architecture": "test_resnet+test_convnext", "dataset_dir": phantoms}
    (tmp_path / "o.yaml").write_text("network_def#scales: 2")
    calfuse("train", **fused, attention="exact", output_dir=tmp_path / "exact", overlay=tmp_path / "o.yaml")
    calfuse("train", checkpoint=tmp_path / "exact", epochs=1, dataset_dir=phantoms, output_dir=tmp_path / "tuned")
    network = read_description(tmp_path / "tuned" / "model.pt").network
    assert (network["attention"], network["scales"]) == ("exact", 2)
