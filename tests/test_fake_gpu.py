"""The code that runs on a GPU, under torch's fake tensors, which have a device and no values.

A tensor left on the CPU fails here as it would on a GPU. Backward passes need the fake meta device.
"""

import pydoc

import pytest
import torch
import yaml
from torch._subclasses.fake_tensor import FakeTensorMode

from calfuse import handlers
from calfuse.networks import FusionNet, LocatingLoss, Outliner, OutliningLoss, build_locator
from calfuse.transforms import augment
from commands import ROOT

GPU = "cuda:0"
NETWORKS = {
    "outliner": (lambda: Outliner("test_resnet+test_vit", 4, False, 64, absent=2), OutliningLoss(2)),
    "locator": (lambda: build_locator("test_resnet+test_convnext", 4, False, 64, absent=2), LocatingLoss(2)),
}


@pytest.fixture
def fake():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield mode


def on(device, network):
    """`Module.to` cannot swap a real parameter for a fake one."""
    for module in network.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(
                module,
                name,
                torch.nn.Parameter(moved, tensor.requires_grad and device == "meta") if is_parameter else moved,
            )
    return network


def test_a_tensor_left_on_the_cpu_is_caught(fake):
    class Careless(torch.nn.Module):
        def forward(self, image):
            return image + torch.linspace(0, 1, 64)

    with pytest.raises(RuntimeError, match="(?i)device"):
        Careless()(torch.rand(2, 1, 64, 64, device=GPU))


@pytest.mark.parametrize("device", [GPU, "meta"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_and_its_loss_stay_on_the_device(name, device):
    network, loss = NETWORKS[name][0](), NETWORKS[name][1]
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs = on(device, network).outputs(torch.rand(2, 3, 64, 64, device=device))
        targets = {
            "label": torch.zeros(2, dtype=torch.long, device=device),
            "mask": torch.rand(2, 1, 64, 64, device=device),
        }
        value = loss(outputs, targets)
        assert value.device == torch.device(device)
        if device == "meta":
            value.backward()
            assert any(weight.grad is not None for weight in network.parameters())


def test_the_papers_network_stays_on_the_device():
    network = FusionNet(4, False, 64).eval()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert on(GPU, network)(torch.rand(2, 3, 64, 64, device=GPU)).device == torch.device(GPU)


@pytest.mark.parametrize("config", ["calibrated.yaml", "locate.yaml"])
def test_a_recipes_augmentations_stay_on_the_device(fake, config):
    """MONAI's own run in the loader, and those of outline.yaml make fixed views, both on the CPU."""
    recipe = yaml.safe_load((ROOT / "configs" / config).read_text())
    steps = []
    listed = recipe.get("train#augmentations") or recipe["+train#augmentations"]
    for step in (step for step in listed if step["_target_"].startswith("calfuse.")):
        # A reference is to a class's index, or to a setting, for which 1 serves as well.
        given = {name: 1 if isinstance(value, str) else value for name, value in step.items() if name[0] != "_"}
        steps.append(pydoc.locate(step["_target_"])(**given))
    grey, label = torch.rand(4, 1, 64, 64, device=GPU), torch.zeros(4, dtype=torch.long, device=GPU)
    batch = augment.augmented(augment.Batch(grey, torch.rand_like(grey), label), steps)
    assert steps and {tensor.device for tensor in vars(batch).values()} == {torch.device(GPU)}


def test_a_metric_updates_on_the_device_and_never_waits_for_a_value(fake):
    metric = handlers.ExpectedCalibrationError()
    for _ in range(2):
        metric.update((torch.rand(4, 3, device=GPU), torch.zeros(4, dtype=torch.long, device=GPU)))
    assert (metric.sums.device, metric.sums.dtype) == (torch.device(GPU), torch.float64)
