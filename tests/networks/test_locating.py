import math

import pytest
import torch

from calfuse.networks import LocatingLoss, build_locator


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
