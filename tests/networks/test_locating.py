import math

import pytest
import torch
import yaml

from calfuse import Classifier
from calfuse.networks import LocatingLoss, build_locator
from calfuse.studies.measuring.lesions import dice
from commands import ROOT, TINY, calfuse
from generated import lesion_stack, write_heads, write_nifti


@pytest.mark.parametrize("architecture", ["fusion", "swin_t", "test_efficientnet"])
@torch.no_grad()
def test_the_answer_follows_from_the_map_and_the_network_scripts(architecture):
    torch.manual_seed(0)
    network, images = build_locator(architecture, 4, False, 64, absent=2).eval(), torch.randn(2, 3, 64, 64)
    outputs = network.outputs(images)
    assert outputs["map"].shape == (2, 1, 8, 8)
    probabilities, two_largest = outputs["logits"].exp(), outputs["map"].flatten(1).sort().values[:, -2:]
    torch.testing.assert_close(probabilities.sum(1), torch.ones(2))
    torch.testing.assert_close(probabilities[:, 2], 1 - two_largest.mean(1).sigmoid())
    torch.testing.assert_close(torch.jit.script(network)(images), outputs["logits"])


@pytest.mark.parametrize(
    "label, outlined, map_loss",
    [(0, False, 0), (1, False, 5 * math.log(2)), (0, True, 5 * math.log(2) + 1 - 2 * 0.5 / (1 + 1))],
    ids=["a tumor with no mask trains the class alone", "no tumor means an empty mask", "a mask adds Dice"],
)
def test_the_loss_uses_what_is_known_of_the_outline(label, outlined, map_loss):
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., :8, :8] = outlined
    outputs = {"logits": torch.zeros(1, 2), "map": torch.zeros(1, 1, 2, 2)}
    loss = LocatingLoss(absent=1)(outputs, {"label": torch.tensor([label]), "mask": mask})
    assert float(loss) == pytest.approx(math.log(2) + map_loss)


def test_the_recipe_trains_a_network_that_outlines_a_scan(tmp_path):
    recipe = yaml.safe_load((ROOT / "configs" / "locate.yaml").read_text())
    recipe["train#augmentations"] = [step for step in recipe["train#augmentations"] if ".augment." in step["_target_"]]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    settings = TINY | {"epochs": 5, "learning_rate": 3e-3, "validation_fraction": 0.2, "split_by": "image"}
    places = {"dataset_dir": write_heads(tmp_path / "heads", 100), "output_dir": tmp_path / "run"}
    calfuse("train", **settings, **places, batch_size=8, overlay=tmp_path / "recipe.yaml")
    (values, mask), model = lesion_stack(), Classifier.load(tmp_path / "run")
    finding = model.judge(write_nifti(tmp_path / "tumor.nii", values))
    assert dice(finding.grid.stack(finding.mask), mask) > 0.6
    assert model.judge(write_nifti(tmp_path / "free.nii", lesion_stack(())[0])).presence == "none_seen"
