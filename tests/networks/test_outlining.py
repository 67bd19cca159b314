import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse import Classifier
from calfuse.networks import Outliner, OutliningLoss
from calfuse.networks.context import FrozenContext, cache_tokens
from calfuse.networks.folding import for_prediction
from calfuse.runs import load_model
from calfuse.runs.checkpoint import save_model
from commands import TINY, calfuse
from generated import write_heads

SMALL = "test_resnet+test_vit"


def outliner(fusion="both"):
    torch.manual_seed(0)
    return Outliner(SMALL, 4, False, 64, absent=2, fusion=fusion).eval()


@pytest.mark.parametrize("fusion", ["both", "added", "attention", "none"])
@torch.no_grad()
def test_the_answer_follows_from_a_map_at_stride_4_and_the_network_scripts(fusion):
    network, images = outliner(fusion), torch.randn(2, 3, 64, 64)
    outputs = network.outputs(images)
    assert outputs["map"].shape == (2, 1, 16, 16)
    present = outputs["map"].flatten(1).topk(8).values.mean(1).sigmoid()
    torch.testing.assert_close(outputs["logits"].exp()[:, 2], 1 - present)
    torch.testing.assert_close(torch.jit.script(network)(images), outputs["logits"])


def test_a_copy_for_prediction_shares_the_frozen_weights_and_leaves_the_rest_to_train():
    network, images = outliner(), torch.randn(2, 3, 64, 64)
    ready = for_prediction(network, "cpu")
    before = ready(images)
    ours, theirs = (next(one.context.backbone.model.blocks.parameters()) for one in (ready, network))
    assert ours.data_ptr() == theirs.data_ptr()
    network(images).sum().backward()
    torch.optim.SGD(network.parameters(), lr=0.01).step()
    assert ready(images).equal(before) and not network(images).allclose(before)


def test_cached_tokens_give_the_same_map_without_the_context(tmp_path, monkeypatch):
    network, images = outliner(), torch.randn(3, 3, 64, 64)
    fresh = network.outputs(images)["map"]
    cache_tokens(network, tmp_path)
    network(images)
    monkeypatch.delattr(FrozenContext, "tokens")
    torch.testing.assert_close(network.outputs(images.flip(0))["map"].flip(0), fresh, atol=1e-3, rtol=0)


@torch.no_grad()
def test_the_whole_lesion_holds_its_core_and_two_maps_script():
    network = Outliner(SMALL, 4, False, 64, absent=2, two_maps=True, probe=True).eval()
    outputs = network.outputs(images := torch.randn(2, 3, 64, 64))
    assert (outputs["map"] > outputs["core"]).all()
    torch.testing.assert_close(torch.jit.script(network)(images), outputs["logits"])


def test_a_mask_of_one_value_leaves_open_only_whether_dark_tissue_beside_the_core_is_edema():
    def pull(mask, intensity=0.8, no_edema=None):
        maps = {name: torch.zeros(1, 1, 16, 16, requires_grad=True) for name in ("map", "core")}
        targets = {"label": torch.tensor([0]), "mask": mask, "intensity": torch.full_like(mask, intensity)}
        maps["map"].data[..., 6:10, 6:10] = 1
        loss = OutliningLoss(absent=1, no_edema=no_edema)
        loss(maps | {"types": torch.zeros(1, 1, 16, 16)}, targets).backward()
        return [maps[name].grad[0, 0, 8, 11].sign() for name in ("map", "core")]

    plain, graded = torch.zeros(2, 1, 1, 64, 64)
    graded[..., 12:52, 12:52] = 0.5
    plain[..., 24:40, 24:40] = graded[..., 24:40, 24:40] = 1
    assert (pull(plain), pull(graded)) == ([0, 1], [-1, 1])
    assert pull(plain, intensity=1) == pull(plain, no_edema=0) == [1, 1]


def test_the_full_size_path_doubles_the_maps_and_changes_nothing_until_it_is_trained():
    coarse = Outliner(SMALL, 4, False, 64, absent=2, two_maps=True).eval()
    fine = Outliner(SMALL, 4, False, 64, absent=2, two_maps=True, full_size=True).eval()
    assert not fine.load_state_dict(coarse.state_dict(), strict=False).unexpected_keys
    images = torch.randn(2, 3, 64, 64)
    enlarged = torch.nn.functional.interpolate(coarse.outputs(images)["core"], 32, mode="bilinear")
    torch.testing.assert_close(fine.outputs(images)["core"], enlarged)
    torch.testing.assert_close(torch.jit.script(fine)(images), fine.outputs(images)["logits"])


@pytest.mark.figures
def test_the_recipe_trains_and_fine_tunes_all_but_the_context(tmp_path):
    data, first, tuned = write_heads(tmp_path / "heads", 16), tmp_path / "first", tmp_path / "tuned"
    split = {"dataset_dir": data, "split_by": "image", "validation_fraction": 0.25}
    calfuse("train", **TINY | {"architecture": SMALL}, **split, overlay="outline.yaml", output_dir=first)
    renamed = {"class_map": "glioma=lesion,no_tumor=negative"}
    model = load_model(first)
    measured = model.describe().rule | {"change_margin": 0.3, "type_defer_below": 0.7}
    save_model(model.with_description(rule=measured), first / "model.pt")
    printed = calfuse("train", checkpoint=first, epochs=1, **split, **renamed, output_dir=tuned)
    assert "margin for a change is gone" in printed and "calibration of the types is gone" in printed
    before, after = (load_model(folder).network.state_dict() for folder in (first, tuned))
    changed = pd.Series({name: not before[name].equal(after[name]) for name in before})
    assert changed["map.weight"] and changed.filter(like="context").value_counts().index.tolist() == [False]
    assert load_model(tuned).describe().rule["step"] == 4 and not (first / "tokens").exists()
    assert EventAccumulator(str(first)).Reload().Images("val_outlines") and "probe.linear.weight" in after
    assert load_model(tuned).describe().absent == "negative"
    assert len(Classifier.load(tuned).predict(data / "images")) == 16
