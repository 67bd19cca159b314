import copy

import pytest
import torch
import torch.nn.functional as F
import yaml

from calfuse import CalfuseError
from calfuse.inference.torch_network import grad_cam
from calfuse.locations import CONFIGS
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


@pytest.mark.parametrize("step", [2, 4])
def test_the_sampled_mean_and_its_gradients_are_unbiased(step):
    torch.manual_seed(0)
    block = FusionBlock(20, 96, step=step).double()
    inputs = [(3 * torch.randn(2, width, 8, 8, dtype=torch.float64)).requires_grad_() for width in (20, 96)]
    direction, drawn = torch.randn(2, 96, dtype=torch.float64), set()

    def with_gradients(mean):
        return [mean, *torch.autograd.grad((mean * direction).sum(), [*inputs, *block.parameters()])]

    estimates = []
    for _ in range(150):  # Each start of the grid is as likely as any other, so each counts once.
        mean = block(*inputs).mean((2, 3))
        if (key := float(mean.detach().sum())) not in drawn:
            drawn.add(key)
            estimates.append(with_gradients(mean))
    assert len(estimates) == step**2
    averaged = [torch.stack(parts).mean(0) for parts in zip(*estimates, strict=True)]
    torch.testing.assert_close(averaged, with_gradients(equations(block, *inputs).mean((2, 3))), atol=1e-11, rtol=0)


def test_prediction_takes_the_queries_in_the_middle_of_each_cell():
    torch.manual_seed(0)
    block, inputs = FusionBlock(20, 96, step=4).eval(), [3 * torch.randn(2, width, 8, 8) for width in (20, 96)]
    local = block.alpha * block.project(inputs[0])
    attended = (equations(block, *inputs) - local)[..., 2::4, 2::4]
    torch.testing.assert_close(block(*inputs).mean((2, 3)), local.mean((2, 3)) + attended.mean((2, 3)))
    assert [one.step for one in FusionNet(4, False, 64, attention="sampled").blocks] == [4, 2, 1]


@pytest.mark.parametrize(
    "overlay, width", [("addition", 672), ("concatenation", 672), ("two_scales", 576), ("one_scale", 384)]
)
def test_each_ablation_uses_all_its_fusing_weights_and_can_be_scripted(overlay, width):
    ((at, value),) = yaml.safe_load((CONFIGS / f"{overlay}.yaml").read_text()).items()
    options = {"attention": "sampled", at.removeprefix("network_def#"): value}
    network, images = build_network("test_resnet+test_convnext", 3, False, 64, **options), IMAGES[:2, :, :64, :64]
    network(images).sum().backward()
    assert network.num_features == width and all(p.grad.any() for p in network.blocks.parameters())
    assert any("attention" in name for name, _ in network.blocks.named_parameters()) == ("scale" in overlay)
    torch.testing.assert_close(torch.jit.script(network.eval())(images), network(images))
    with pytest.raises(CalfuseError, match="fuses nothing"):
        build_network("test_resnet", 3, False, 64, **options)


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
def test_any_timm_model_trains_and_predicts_the_same_from_its_copy(name, use):
    torch.manual_seed(0)
    architecture = {"local branch": f"{name}+test_resnet", "context branch": f"test_resnet+{name}"}.get(use, name)
    network = build_locator(name, 3, False, 64, 1) if use == "locating" else build_network(architecture, 3, False, 64)
    images = IMAGES[:2, :, :64, :64]
    F.cross_entropy(network(images), torch.arange(2)).backward()
    assert next(p for p in network.parameters() if p.ndim == 4).grad.any()
    ready = for_prediction(network, "cpu")
    torch.testing.assert_close(ready.outputs(images), network.eval().outputs(images), atol=1e-4, rtol=1e-3)
    assert grad_cam(ready, images, torch.arange(2)).shape == (2, 64, 64)


def test_a_mistyped_architecture_gets_a_suggestion():
    with pytest.raises(CalfuseError, match="Did you mean convnext_tiny"):
        build_network("convnext_tinny", 2, False, 64)
