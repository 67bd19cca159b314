import copy

import pytest
import torch
import torch.nn.functional as F

from calfuse import CalfuseError
from calfuse.inference.torch_network import grad_cam
from calfuse.networks import FusionNet, build_locator, build_network
from calfuse.networks.architectures import ARCHITECTURES
from calfuse.networks.folding import for_prediction
from calfuse.networks.fusion import FusionBlock


def equations(block, cnn, swin):
    """M = alpha C + beta A, one head at a time."""

    def conv(layer, x):
        out = torch.einsum("oc,bcn->bon", layer.weight[:, :, 0, 0], x)
        return out if layer.bias is None else out + layer.bias[:, None]

    c = conv(block.project, cnn.flatten(2))
    s = F.interpolate(swin, cnn.shape[2:], mode="bilinear").flatten(2)
    layers = block.attention
    heads = []
    for q, k, v in zip(
        *(x.chunk(8, 1) for x in (conv(layers.query, c), conv(layers.key, s), conv(layers.value, s))), strict=True
    ):
        weights = (q.mT @ k / q.shape[1] ** 0.5).exp()
        heads.append((weights / weights.sum(2, keepdim=True) @ v.mT).mT)
    return (block.alpha * c + block.beta * conv(layers.out, torch.cat(heads, 1))).unflatten(2, cnn.shape[2:])


@pytest.mark.parametrize("width, swin_size", [(96, (6, 5)), (192, (6, 5)), (384, (3, 4))])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_the_block_and_its_gradients_follow_the_equations(width, swin_size, dtype, tolerance):
    torch.manual_seed(0)
    plain = FusionBlock(20, width).double()
    block = copy.deepcopy(plain).to(dtype, memory_format=torch.channels_last)
    inputs = [3 * torch.randn(2, *shape, dtype=torch.float64) for shape in ((20, 6, 5), (width, *swin_size))]
    inputs = [x.requires_grad_() for x in inputs]
    direction = torch.randn(2, width, 6, 5, dtype=torch.float64)
    results = []
    for module, output in ((plain, equations(plain, *inputs)), (block, block(*(x.to(dtype) for x in inputs)))):
        results.append([output, *torch.autograd.grad((output * direction).sum(), [*inputs, *module.parameters()])])
    torch.testing.assert_close(results[1], results[0], atol=tolerance, rtol=tolerance, check_dtype=False)


def test_training_in_bfloat16_on_a_cpu_gives_the_equations_gradients():
    torch.manual_seed(0)
    block, inputs = FusionBlock(20, 96), (3 * torch.randn(2, 20, 6, 5), 3 * torch.randn(2, 96, 6, 5))
    direction, weights = torch.randn(2, 96, 6, 5), [block.attention.query.weight, block.attention.value.weight]
    with torch.autocast("cpu", torch.bfloat16):
        output = block(*inputs)
    found, wanted = (torch.autograd.grad((x * direction).sum(), weights) for x in (output, equations(block, *inputs)))
    assert max((a - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)) < 0.03


def test_the_network_joins_its_scales_as_the_paper_does():
    torch.manual_seed(0)
    network = FusionNet(4, False, 96).double().eval()
    image = torch.randn(2, 3, 96, 96, dtype=torch.float64)
    maps = zip(network.blocks, network.cnn(image), network.swin(image), strict=True)
    z = torch.cat([equations(block, cnn, swin.movedim(3, 1)).mean((2, 3)) for block, cnn, swin in maps], 1)
    assert z.shape == (2, 672)
    torch.testing.assert_close(network(image), network.head[3](network.head[0](z).relu()))
    assert [(block.alpha.item(), block.beta.item()) for block in network.blocks] == [(1, pytest.approx(0.1))] * 3
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 22.2


@pytest.fixture(scope="module", params=ARCHITECTURES)
def network(request):
    torch.manual_seed(0)
    network = build_network(request.param, 3, False, 80)
    for module in network.modules():
        # timm starts each residual branch's last scale at zero, which would hide whatever lies before it.
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.3, 0.6)
    return network


IMAGES = torch.randn(8, 3, 80, 80, generator=torch.Generator().manual_seed(0))


def test_no_parameter_goes_without_a_gradient(network):
    F.cross_entropy(network.train()(IMAGES), torch.arange(8) % 3).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.integration
@torch.no_grad()
def test_scripted_and_tuned_networks_are_the_same_function(network):
    expected = network.eval()(IMAGES[:2])
    assert expected.shape == (2, 3)
    torch.testing.assert_close(torch.jit.script(network)(IMAGES[:2]), expected)
    torch.testing.assert_close(for_prediction(network, "cpu")(IMAGES[:2]), expected, atol=1e-5, rtol=1e-4)


def test_grad_cam_covers_the_image(network):
    heat = grad_cam(for_prediction(network, "cpu"), IMAGES[:3], torch.arange(3))
    assert heat.shape == (3, 80, 80) and heat.min() >= 0 and heat.max() == 1


def test_grad_cam_marks_the_evidence_for_the_class_asked_for():
    class Channels(torch.nn.Identity):
        def last_map(self):
            return layer, 1

        def forward(self, x):
            return layer(x).mean((2, 3))

    layer, image = torch.nn.Identity(), torch.zeros(2, 2, 4, 4)
    image[:, 0, 0, 1] = image[:, 1, 3, 2] = 1
    assert grad_cam(Channels(), image, torch.arange(2)).flatten(1).argmax(1).tolist() == [1, 14]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("width", [96, 192, 384])
def test_flash_attention_serves_every_scale(width):
    block = FusionBlock(32, width).cuda()
    inputs = torch.randn(2, 32, 14, 14).cuda(), torch.randn(2, width, 14, 14).cuda()
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION),
        torch.autocast("cuda", torch.bfloat16),
    ):
        output = block(*inputs)
    torch.testing.assert_close(output.float(), equations(block, *inputs), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "densenet121", "test_vit"])
@pytest.mark.parametrize("use", ["alone", "local branch", "context branch", "locating"])
def test_any_timm_model_trains_and_folds_to_the_same_function(name, use):
    torch.manual_seed(0)
    architecture = {"local branch": f"{name}+test_resnet", "context branch": f"test_resnet+{name}"}.get(use, name)
    network = build_locator(name, 3, False, 64, 1) if use == "locating" else build_network(architecture, 3, False, 64)
    images = IMAGES[:2, :, :64, :64]
    F.cross_entropy(network(images), torch.arange(2)).backward()
    assert next(p for p in network.parameters() if p.ndim == 4).grad.any()
    folded = for_prediction(network, "cpu")
    torch.testing.assert_close(folded.outputs(images), network.eval().outputs(images), atol=1e-4, rtol=1e-3)
    assert grad_cam(folded, images, torch.arange(2)).shape == (2, 64, 64)
    if use == "alone" and name == "test_efficientnet":
        assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())


def test_a_mistyped_architecture_gets_a_suggestion():
    with pytest.raises(CalfuseError, match="Did you mean convnext_tiny"):
        build_network("convnext_tinny", 2, False, 64)
