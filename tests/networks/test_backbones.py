import copy
import re
from pathlib import Path

import matplotlib
import pytest
import timm.data
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from calfuse import CalfuseError
from calfuse.networks import backbones
from calfuse.networks.backbones import use_pointwise_linear


def store(folder, model, weights):
    (folder / model).mkdir()
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / model / "model.safetensors")


def microsofts_layout(weights):
    renames = [
        ("patch_embed.proj", "swin.embeddings.patch_embeddings.projection"),
        ("^patch_embed", "swin.embeddings"),
        (r"layers.(\d).downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
        ("^layers", "swin.encoder.layers"),
        ("^norm", "swin.layernorm"),
        ("head.fc", "classifier"),
        ("attn.proj", "attention.output.dense"),
        ("attn", "attention.self"),
        ("mlp.fc1", "intermediate.dense"),
        ("mlp.fc2", "output.dense"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
    ]
    stored = {}
    for name, tensor in weights.items():
        for old, new in renames:
            name = re.sub(old, new, name)
        parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True) if "qkv" in name else [("", tensor)]
        stored |= {name.replace("qkv", part): values for part, values in parts}
    return stored


def test_every_swin_tensor_in_a_folder_reaches_its_place(tmp_path):
    source = {name: torch.randn_like(w) for name, w in backbones.swin_t(False, 224).state_dict().items()}
    store(tmp_path, "swin-tiny-patch4-window7-224", microsofts_layout(source))
    torch.testing.assert_close(dict(backbones.swin_t(tmp_path, 224).state_dict()), source)


def test_weights_that_lack_a_tensor_are_an_error(tmp_path):
    weights = backbones.resnet50(False).state_dict()
    del weights["layer2.0.conv1.weight"]
    store(tmp_path, "resnet50.tv_in1k", weights)
    with pytest.raises(CalfuseError, match="Cannot load the weights of timm/resnet50"):
        backbones.resnet50(tmp_path)


def test_other_weights_in_the_folder_do_not_stand_in_for_torchvisions(tmp_path):
    store(tmp_path, "resnet50.a1_in1k", backbones.resnet50(False).state_dict())
    with pytest.raises(CalfuseError, match=r"resnet50\.tv_in1k"):
        backbones.resnet50(tmp_path)


@pytest.mark.parametrize("side", [4, 40])
def test_pointwise_layers_give_the_plain_ones_outputs_and_gradients_at_any_size(side):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(side, side), nn.Conv2d(3, 4, 1)).double()
    use_pointwise_linear(ours := copy.deepcopy(plain))
    image = torch.randn(16, 3, side, side, dtype=torch.float64)
    results = [[out := net(image), *torch.autograd.grad(out.square().sum(), net.parameters())] for net in (ours, plain)]
    torch.testing.assert_close(*results)
    assert [type(layer).__name__ for layer in ours] == ["PointwiseLinear", "Conv2d"]


def test_a_failed_download_is_an_error_with_the_remedy(monkeypatch):
    def offline(*arguments, revision):
        assert len(revision) == 40
        raise ConnectionError("no route")

    monkeypatch.setattr(backbones, "hf_hub_download", offline)
    with pytest.raises(CalfuseError, match="no route.*--pretrained FOLDER"):
        backbones.resnet50(True)


@pytest.mark.integration
@torch.no_grad()
@pytest.mark.parametrize("name", ["resnet50", "swin_t", "efficientnet_b0"])
def test_the_pinned_downloads_recognise_a_photograph(name):
    """This needs no knowledge of the files' layout, so it catches a renaming that is wrong in both directions."""
    build = {
        "resnet50": lambda: backbones.resnet50(True),
        "swin_t": lambda: backbones.swin_t(True, 224),
        "efficientnet_b0": lambda: backbones._from_timm(name, True, 224),
    }
    photograph = Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))
    image = timm.data.create_transform(224)(photograph)[None]
    military_uniform, bow_tie = 652, 457
    assert (bow_tie if name == "resnet50" else military_uniform) in build[name]().eval()(image).topk(3).indices
