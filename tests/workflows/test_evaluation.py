import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from sklearn import metrics as reference

from calfuse import Classifier
from calfuse.report.slice_conclusions import overlap
from calfuse.runs import load_model
from calfuse.runs.folder import lock
from calfuse.scans.phantoms import CLASSES, phantom
from calfuse.transforms import LoadSliced
from commands import calfuse, refusal
from generated import asymmetric, write_nifti

COLUMNS = [f"p_{name}" for name in CLASSES]


def evaluated(folder, **settings):
    calfuse("evaluate", output_dir=folder / "out", device="cpu", **settings)
    return pd.read_csv(folder / "out" / "predictions.csv"), json.loads((folder / "out" / "metrics.json").read_text())


def test_metrics_agree_with_the_table_and_the_engine(tmp_path, trained, other_phantoms):
    table, metrics = evaluated(tmp_path, checkpoint=trained / "model.pt", dataset_dir=other_phantoms)
    assert list(table)[:12] == [
        "path",
        "label",
        "prediction",
        "confidence",
        *COLUMNS,
        "patient",
        "link",
        "defer",
        "unfamiliar",
    ]
    assert table["path"].tolist() == [str(other_phantoms.parent / path) for path in pd.read_csv(other_phantoms)["path"]]
    assert metrics["accuracy"] == reference.accuracy_score(table["label"], table["prediction"])
    assert metrics["nll"] == pytest.approx(reference.log_loss(table["label"], table[COLUMNS]))
    assert metrics["brier_per_class"] == pytest.approx(reference.brier_score_loss(table["label"], table[COLUMNS]) / 4)
    assert metrics["engine"] == pytest.approx(
        {name: metrics[name] for name in ("accuracy", "f1", "ece", "brier", "nll")}
    )
    assert "overwrites no result" in refusal("evaluate", checkpoint=trained, output_dir=tmp_path / "out")


def test_classes_match_by_name_when_some_are_absent(tmp_path, trained, other_phantoms):
    shutil.copytree(other_phantoms.parent / "no_tumor", tmp_path / "set" / "notumor")
    shutil.copytree(other_phantoms.parent / "pituitary", tmp_path / "set" / "Adenoma")
    (tmp_path / "set" / "notumor" / "empty.png").touch()
    settings = {"checkpoint": trained, "dataset_dir": tmp_path / "set"}
    assert "Unknown class 'Adenoma'" in refusal("evaluate", **settings, output_dir=tmp_path / "out")
    table, metrics = evaluated(tmp_path, **settings, class_map="adenoma=pituitary")
    assert metrics["nll"] == pytest.approx(-np.log([*table["p_pituitary"][:4], *table["p_no_tumor"][4:]]).mean())
    assert (metrics["n"], metrics["unreadable"]) == (8, 1)


def test_leaks_from_training_and_validation_are_found_but_not_from_the_test_split(tmp_path, trained):
    first = pd.read_csv(trained / "split.csv").groupby("split").first()
    for name in ("train", "validation", "test"):
        ImageOps.mirror(Image.open(first["path"][name])).save(tmp_path / f"{name}.jpg")
    Image.fromarray(phantom("glioma", 500)).save(tmp_path / "new.png")
    rows = f"train.jpg,glioma\nvalidation.jpg,glioma\ntest.jpg,glioma\nnew.png,glioma,{first['patient']['train']}\n"
    (tmp_path / "t.csv").write_text(f"path,label,patient\n{rows}")
    table, metrics = evaluated(tmp_path, checkpoint=trained, dataset_dir=tmp_path / "t.csv")
    assert table["link"].tolist() == ["copy", "copy", "none", "same_patient"]
    assert metrics["by_link"]["copy"]["by_class"]["glioma"]["n"] == 2
    assert "3 of the 4 slices (75.0%) are not new" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("copies, share, discounted", [(2, "0.2%", False), (50, "5.0%", True)])
def test_a_few_copies_are_counted_and_many_discount_the_overall_figures(copies, share, discounted):
    sentence = overlap(pd.DataFrame({"link": ["copy"] * copies + ["none"] * (1000 - copies), "label": "glioma"}))
    assert f"({share})" in sentence and ("overall figures" in sentence) == discounted


def test_without_its_run_a_checkpoint_needs_a_reference(tmp_path, trained, other_phantoms):
    settings = {"checkpoint": shutil.copy(trained / "model.pt", tmp_path), "dataset_dir": other_phantoms}
    assert set(evaluated(tmp_path / "a", **settings)[0]["link"]) == {"unknown"}
    assert set(evaluated(tmp_path / "b", **settings, reference_dir=other_phantoms)[0]["link"]) == {"copy"}


def test_a_runs_own_test_split_under_simulated_shift_and_without_images(tmp_path, trained):
    table, metrics = evaluated(tmp_path, checkpoint=trained, split="test", shift=True, show_images=False)
    assert table["path"].tolist() == pd.read_csv(trained / "split.csv").query("split == 'test'")["path"].tolist()
    shifted = pd.DataFrame(metrics["simulated_shift"])
    assert len(shifted) == 20 and shifted["nll"].nunique() == 16
    page = (tmp_path / "out" / "report.html").read_text()
    assert "This is a simulation" in page and "image/jpeg" not in page


def test_calibration_was_fitted_on_the_validation_split(tmp_path, trained):
    table, metrics = evaluated(tmp_path, checkpoint=trained, split="validation", show_images=False)
    description = load_model(trained).describe()
    assert description.temperature != 1
    assert metrics["nll"] == pytest.approx(description.validation["nll"], abs=1e-4)
    # With so few slices, 1% allows no error: exactly those more confident than the most confident error are kept.
    wrong = table["label"] != table["prediction"]
    assert 0 < table["defer"].sum() < len(table)
    assert table["defer"].tolist() == (table["confidence"] <= table["confidence"][wrong].max()).tolist()


@pytest.mark.figures
def test_predict_python_and_the_bare_model_agree_and_a_bad_file_stops_nothing(tmp_path, trained):
    (inputs := tmp_path / "in").mkdir()
    (inputs / "a.png").write_text("broken")
    Image.fromarray(asymmetric(1)).save(inputs / "b.png")
    write_nifti(inputs / "c.nii.gz", [asymmetric(k) for k in range(3)])
    out = calfuse("predict", checkpoint=trained, dataset_dir=inputs, output_dir=tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert (
        f"tumor ({1 - table['p_no_tumor'][0]:.1%})" in out.split("in/b.png: ")[1].splitlines()[0]
        and "label" not in table
    )
    assert table["slice"].tolist()[1:] == [0, 1, 2]
    assert len(list(tmp_path.glob("out/key_slices/*.png"))) == 2

    from_python = Classifier.load(trained / "model.pt").predict([*sorted(inputs.iterdir()), "missing.png"])
    assert list(from_python) == list(table) and len(from_python.attrs["unreadable"]) == 2
    np.testing.assert_allclose(from_python[COLUMNS], table[COLUMNS], atol=1e-5)
    with torch.no_grad():
        expected = load_model(trained)(LoadSliced("image", 64)({"image": inputs / "b.png"})["image"].as_tensor()[None])
    np.testing.assert_allclose(table[COLUMNS].iloc[[0, 2]], expected.softmax(1).repeat(2, 1), atol=1e-5)


def test_blanks_and_noise_are_unfamiliar(tmp_path, trained):
    Image.new("L", (64, 64), 255).save(tmp_path / "white.png")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(tmp_path / "noise.png")
    Image.new("L", (64, 64)).save(tmp_path / "black.png")
    assert Classifier.load(trained).predict(tmp_path)["unfamiliar"].tolist() == [True] * 3


@pytest.mark.parametrize("command", ["evaluate", "predict", "audit"])
def test_a_folder_that_another_command_is_writing_is_refused(tmp_path, trained, other_phantoms, command):
    model = {} if command == "audit" else {"checkpoint": trained}
    with lock(tmp_path):
        assert "Another process" in refusal(command, **model, dataset_dir=other_phantoms, output_dir=tmp_path)
    assert not list(tmp_path.glob("*.csv"))


def test_a_reference_is_searched_in_all_its_splits_but_not_for_the_very_files_under_test(
    tmp_path, trained, other_phantoms
):
    pictures = sorted(other_phantoms.parent.glob("*/*_0.png"))
    for split, picture in zip(("train", "val", "test"), pictures, strict=False):
        for folder in (tmp_path / "reference" / split / "glioma", tmp_path / "copies" / "glioma"):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, folder)
    settings = {
        "checkpoint": shutil.copy(trained / "model.pt", tmp_path),
        "reference_dir": tmp_path / "reference",
        "show_images": False,
    }
    assert evaluated(tmp_path / "a", **settings, dataset_dir=tmp_path / "copies")[0]["link"].tolist() == ["copy"] * 3
    table, metrics = evaluated(tmp_path / "b", **settings, dataset_dir=tmp_path / "reference")
    assert table["link"].tolist() == ["none"] and metrics["audited"].endswith("train, validation.")


@pytest.mark.parametrize("column", ["plane", "series", "set", "kind"])
def test_by_takes_a_column_of_any_name_and_a_page_without_images_names_no_file(
    tmp_path, trained, other_phantoms, column
):
    rows = pd.read_csv(other_phantoms).assign(path=lambda rows: [other_phantoms.parent / path for path in rows["path"]])
    rows.assign(label="glioma", **{column: ["x", "y"] * 8}).to_csv(tmp_path / "t.csv", index=False)
    metrics = evaluated(tmp_path, checkpoint=trained, dataset_dir=tmp_path / "t.csv", by=column, show_images=False)[1]
    page = (tmp_path / "out" / "report.html").read_text()
    assert list(metrics["by"]["values"]) == ["x", "y"] and "Most confident errors" in page and "phantom_" not in page
