"""timm's ResNet50 and Swin-T, with ImageNet weights that load in full or not at all."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.models import FeatureListNet
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line
from calfuse.networks.linear import use_pointwise_linear

Backbone = ResNet | SwinTransformer
Weights = dict[str, Tensor]

RESNET_REPOSITORY = "timm/resnet50.a1_in1k"
SWIN_REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"

# From the names in Microsoft's file to those of the first Swin release, which timm converts further.
_SWIN_NAMES = {
    r"^swin\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^swin\.embeddings": "patch_embed",
    r"^swin\.encoder\.": "",
    r"^swin\.layernorm": "norm",
    r"^classifier": "head",
    r"attention\.self": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
}


def resnet50(pretrained: bool | str | Path) -> ResNet:
    model = timm.create_model("resnet50")
    assert isinstance(model, ResNet)
    if pretrained:
        _load(model, RESNET_REPOSITORY, pretrained, dict)
    return model


def swin_t(pretrained: bool | str | Path, image_size: int) -> SwinTransformer:
    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=image_size)
    assert isinstance(model, SwinTransformer)
    if pretrained:
        _load(model, SWIN_REPOSITORY, pretrained, lambda weights: checkpoint_filter_fn(_rename_swin(weights), model))
    use_pointwise_linear(model.layers)
    return model


def resnet50_stages(pretrained: bool | str | Path) -> nn.Module:
    """ResNet50 as far as layer3, returning the outputs of layers 1 to 3."""
    return FeatureListNet(resnet50(pretrained), out_indices=(1, 2, 3))


def swin_t_stages(pretrained: bool | str | Path, image_size: int) -> nn.Module:
    """Swin-T's first three stages, returning each one's output."""
    return FeatureListNet(swin_t(pretrained, image_size), (0, 1, 2), output_fmt="NHWC", flatten_sequential=True)


def _load(model: nn.Module, repository: str, source: bool | str | Path, convert: Callable[[Weights], Weights]) -> None:
    in_folder = Path(repository.split("/")[1], "model.safetensors")
    try:
        file = hf_hub_download(repository, in_folder.name) if isinstance(source, bool) else Path(source, in_folder)
        with warnings.catch_warnings(action="ignore"):  # timm warns about its own indexing as it resizes windows.
            weights = convert(load_file(file))
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("it holds values that are not finite")
        model.load_state_dict(weights)
    except Exception as error:  # The hub, safetensors and torch share no error type.
        raise CalfuseError(
            f"Cannot load the weights of {repository}: {first_line(error)} Save that model's file as "
            f"FOLDER/{in_folder} and pass --pretrained FOLDER, or pass --pretrained false for a random start."
        ) from error


def _rename_swin(weights: Weights) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in _SWIN_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed
