import re

import pytest
import torch
from safetensors.torch import save_file

from calfuse import CalfuseError
from calfuse.networks import backbones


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
    store(tmp_path, "resnet50.a1_in1k", weights)
    with pytest.raises(CalfuseError, match="Cannot load the weights of timm/resnet50"):
        backbones.resnet50(tmp_path)


def test_a_failed_download_is_an_error_with_the_remedy(monkeypatch):
    def offline(*arguments):
        raise ConnectionError("no route")

    monkeypatch.setattr(backbones, "hf_hub_download", offline)
    with pytest.raises(CalfuseError, match="no route.*--pretrained FOLDER"):
        backbones.resnet50(True)
