"""A user's transform, network and handler, laid over the configs."""

import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow
from PIL import Image
from sklearn.metrics import log_loss
from torch.utils.data import default_collate

from calfuse import CalfuseError, Classifier
from calfuse.runs import load_model
from calfuse.runs.bundle import write_bundle
from calfuse.transforms.pipeline import normalise
from commands import ROOT, TINY, calfuse, refusal

OWN = """
width: 6
network_def: {_target_: own_parts.Small, classes: $len(@plan.classes), width: "@width"}
+preprocessing#transforms:
  - {_target_: NormalizeIntensityd, keys: image}
  - {_target_: Flipd, keys: image, spatial_axis: 0}
"""


def overlay(folder, text):
    (folder / "overlay.yaml").write_text(text)
    return folder / "overlay.yaml"


def workflow(file, **settings):
    built = ConfigWorkflow(str(ROOT / "configs" / file), **settings)
    built.initialize()
    return built.parser


@pytest.fixture(scope="module")
def own(tmp_path_factory, phantoms):
    folder = tmp_path_factory.mktemp("own")
    calfuse("train", **TINY, dataset_dir=phantoms, output_dir=folder, overlay=overlay(folder, OWN))
    return folder


def test_a_users_network_loads_only_when_trusted(tmp_path, own, phantoms):
    message = refusal("predict", checkpoint=own, dataset_dir=phantoms, output_dir=tmp_path)
    assert "own_parts.Small" in message and "--trust_code" in message
    assert load_model(own, trust_code=True).describe().network == {
        "_target_": "own_parts.Small",
        "classes": 4,
        "width": 6,
    }


@torch.no_grad()
def test_every_way_of_predicting_runs_the_users_parts(tmp_path, own):
    rows, model = pd.read_csv(own / "split.csv").query("split == 'validation'"), load_model(own, trust_code=True)
    grey = (
        torch.tensor(np.stack([Image.open(path).resize((64, 64), Image.Resampling.BILINEAR) for path in rows["path"]]))
        / 255
    )
    grey = (grey - grey.mean((1, 2), keepdim=True)) / grey.std((1, 2), correction=0, keepdim=True)
    expected = model.network(normalise(grey.flip(1)[:, None])).softmax(1).numpy()

    assert model.describe().validation["nll"] == pytest.approx(log_loss(rows["label"], expected), abs=1e-5)
    rows.to_csv(tmp_path / "rows.csv")
    settings = {"checkpoint": own, "trust_code": True, "dataset_dir": tmp_path / "rows.csv"}
    calfuse("evaluate", **settings, split="validation", output_dir=tmp_path / "evaluate")
    calfuse("predict", **settings, output_dir=tmp_path / "predict")
    tables = [pd.read_csv(tmp_path / name / "predictions.csv") for name in ("evaluate", "predict")]
    for table in (*tables, Classifier.load(own, trust_code=True).predict(rows["path"])):
        np.testing.assert_allclose(table.filter(regex="^p_"), expected, atol=1e-5)
    served = workflow("inference.yaml", checkpoint=own, trust_code=True).get_parsed_content("preprocessing")
    image = served({"image": rows["path"].iloc[0]})["image"].as_tensor()
    np.testing.assert_allclose(model(image[None]).softmax(1)[0], expected[0], atol=1e-5)


def test_monais_own_parts_need_no_trust(tmp_path, phantoms):
    text = """
network_def: {_target_: DenseNet, spatial_dims: 2, in_channels: 3, out_channels: 4, block_config: [1, 1]}
+preprocessing#transforms: [{_target_: ScaleIntensityd, keys: image}]
"""
    calfuse("train", **TINY, dataset_dir=phantoms, output_dir=tmp_path, overlay=overlay(tmp_path, text))
    assert len(Classifier.load(tmp_path).predict(phantoms)) == 48


def test_a_training_transform_gets_unit_values_and_is_named_if_it_is_not_random(tmp_path, phantoms):
    scale = {"train#dataset#transform": {"_target_": "ScaleIntensityd", "keys": "image"}}
    trainer = workflow("train.yaml", **TINY, dataset_dir=phantoms, output_dir=tmp_path, **scale).train.trainer
    images, _ = trainer.prepare_batch(next(iter(trainer.data_loader)), "cpu")
    assert images.max() > 2  # White, normalised.
    text = "train#dataset#transform: {_target_: ScaleIntensityd, keys: image}"
    out = calfuse("train", **TINY, dataset_dir=phantoms, output_dir=tmp_path / "run", overlay=overlay(tmp_path, text))
    assert "ScaleIntensityd runs in training only" in out


@pytest.mark.parametrize(
    "text, message",
    [
        ("+preprocessing#transforms: [{_target_: RandFlipd, keys: image}]", "RandFlipd is random"),
        ("+preprocessing#transforms: [{_target_: CenterSpatialCropd, keys: image, roi_size: 8}]", "(1, 8, 8)"),
        ("+preprocessing#transforms: [{_target_: Flipd, keys: picture}]", "failed in Flipd"),
        ("network_def: $torch.nn.Linear(2, 2)", "network_def is a Linear"),
        ("network: $torch.nn.Linear(2, 2)", "could not rebuild"),
    ],
)
def test_a_part_that_the_checkpoint_could_not_repeat_is_refused_before_training(tmp_path, phantoms, text, message):
    settings = {"dataset_dir": phantoms, "output_dir": tmp_path / "run", "overlay": overlay(tmp_path, text)}
    assert message in refusal("train", **TINY, **settings)
    assert not list(tmp_path.glob("run/*.pt"))


def test_predict_runs_the_configs_preprocessing_and_postprocessing(tmp_path, trained, other_phantoms):
    text = """
+preprocessing#transforms: [{_target_: Flipd, keys: image, spatial_axis: 0}]
postprocessing#transforms#0: {_target_: Lambdad, keys: pred, func: "$lambda logits: (2 * logits).softmax(0)"}
"""
    picture = next(other_phantoms.parent.rglob("*.png"))
    calfuse("predict", checkpoint=trained, dataset_dir=picture, output_dir=tmp_path, overlay=overlay(tmp_path, text))
    Image.open(picture).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(tmp_path / "flipped.png")
    squared = Classifier.load(trained).predict(tmp_path / "flipped.png").filter(regex="^p_").to_numpy() ** 2
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "predictions.csv").filter(regex="^p_"), squared / squared.sum(), atol=1e-4
    )


def test_handlers_are_changed_and_added_by_name(tmp_path, phantoms):
    changes = {"handlers#schedule#print_lr": True, "handlers#progress": {"_target_": "StatsHandler"}}
    changes["handlers#collect"] = {"_target_": "GarbageCollector"}
    changes["handlers#unused"] = {"_target_": "CheckpointLoader", "_disabled_": True}
    parser = workflow("train.yaml", **TINY, dataset_dir=phantoms, output_dir=tmp_path, **changes)
    handlers = parser.get_parsed_content("train#trainer#train_handlers")
    by_type = {type(handler).__name__: handler for handler in handlers}
    assert by_type["LrScheduleHandler"].print_lr and len(by_type) == len(handlers)
    assert {"StatsHandler", "GarbageCollector"} <= set(by_type) and not {"Progress", "NoneType"} & set(by_type)


def test_balanced_weights_are_the_inverse_of_the_counts(tmp_path, phantoms):
    rows = pd.read_csv(phantoms).assign(path=lambda rows: [phantoms.parent / path for path in rows["path"]])
    rows["label"] = np.where(rows["label"] == "glioma", "a", "b")
    rows.assign(split=["train"] * 40 + ["validation"] * 8).to_csv(tmp_path / "t.csv")
    parser = workflow("train.yaml", **TINY, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path, balance_classes=True)
    assert parser.get_parsed_content("loss").weight.tolist() == pytest.approx([2, 2 / 3])


def test_an_unknown_part_is_named(tmp_path, own, monkeypatch):
    monkeypatch.delattr("own_parts.Small")
    with pytest.raises(CalfuseError, match="own_parts.Small cannot be imported"):
        load_model(own, trust_code=True)


@pytest.mark.parametrize(
    "text, power, flipped",
    [
        ("+preprocessing#transforms: [{_target_: Flipd, keys: image, spatial_axis: 0}]", 1, True),
        (
            'postprocessing#transforms#0: {_target_: Lambdad, keys: pred, func: "$lambda x: (2 * x).softmax(0)"}',
            2,
            False,
        ),
        ('inferer: "$lambda image, network: 3 * network(image)"', 3, False),
    ],
)
def test_evaluate_runs_the_parts_that_its_config_shows(tmp_path, trained, other_phantoms, text, power, flipped):
    settings = {"checkpoint": trained, "dataset_dir": other_phantoms, "overlay": overlay(tmp_path, text)}
    calfuse("evaluate", **settings, output_dir=tmp_path / "out", show_images=False)
    found = pd.read_csv(tmp_path / "out" / "predictions.csv")
    picture = Image.open(found["path"][0])
    (picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if flipped else picture).save(tmp_path / "a.png")
    expected = Classifier.load(trained).predict(tmp_path / "a.png").filter(regex="^p_").to_numpy()[0] ** power
    np.testing.assert_allclose(found.filter(regex="^p_").iloc[0], expected / expected.sum(), atol=1e-4)
    if power != 2:
        assert "config's own" in refusal("evaluate", **settings, output_dir=tmp_path / "onnx", runtime="onnx")


@pytest.mark.parametrize("flips", [0, 1])
def test_an_overlay_empties_or_replaces_the_augmentations(tmp_path, phantoms, flips):
    steps = {"train#augmentations": [{"_target_": "RandFlipd", "keys": "image", "prob": 1, "spatial_axis": 0}] * flips}
    trainer = workflow("train.yaml", **TINY, dataset_dir=phantoms, output_dir=tmp_path, **steps).train.trainer
    dataset = trainer.data_loader.dataset
    images, _ = trainer.prepare_batch(default_collate([dataset[0]]), "cpu")
    plain = normalise(torch.tensor(dataset.arrays["image"][dataset.records[0]])[None, None] / 255)
    torch.testing.assert_close(images, plain.flip(2) if flips else plain)


def test_a_monai_transform_of_arrays_among_the_augmentations_is_told_its_dictionary_form(tmp_path, phantoms):
    text = "+train#augmentations: [{_target_: RandAffine, prob: 1}]"
    said = refusal("train", **TINY, dataset_dir=phantoms, output_dir=tmp_path / "run", overlay=overlay(tmp_path, text))
    assert "RandAffined" in said


def test_the_packaged_recipe_has_the_overlay_and_no_path(tmp_path, phantoms):
    text = f"""
focal: {{_target_: FocalLoss, to_onehot_y: true, use_softmax: true, gamma: 3}}
loss: "$lambda logits, label, focal=@focal: focal(logits[..., None], label[:, None, None])"
writer#folder: "{tmp_path}/Smith"
"""
    calfuse("train", **TINY, dataset_dir=phantoms, output_dir=tmp_path / "run", overlay=overlay(tmp_path, text))
    model = load_model(tmp_path / "run")
    write_bundle(tmp_path / "run" / "model.pt", model.describe(), tmp_path / "bundle")
    recipe = tmp_path / "bundle" / "configs" / "train_settings.yaml"
    assert "FocalLoss" in recipe.read_text() and "Smith" not in recipe.read_text() + repr(model.describe())
    calfuse("train", dataset_dir=phantoms, output_dir=tmp_path / "again", overlay=recipe)
    torch.testing.assert_close(load_model(tmp_path / "again").network.state_dict(), model.network.state_dict())
