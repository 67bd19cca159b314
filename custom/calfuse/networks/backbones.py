"""timm's models by name, with ImageNet weights that load in full or not at all."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.models import FeatureListNet
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line, unknown_name_error

logger = logging.getLogger(__name__)

Pretrained = bool | str | Path
Weights = dict[str, Tensor]

# Not timm's default, a1_in1k: once its batch norms have seen MRI, a bright slice multiplies its activations manyfold.
RESNET_REPOSITORY = "timm/resnet50.tv_in1k"
SWIN_REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"
# Every download that calfuse's own configs can start.
REVISIONS = {
    RESNET_REPOSITORY: "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    SWIN_REPOSITORY: "d00d478bfaf1f417d34a1186673ad4b4be264c51",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}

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


def resnet50(pretrained: Pretrained) -> ResNet:
    model = timm.create_model("resnet50")
    assert isinstance(model, ResNet)
    if pretrained:
        _load(model, RESNET_REPOSITORY, pretrained, dict)
    return model


def swin_t(pretrained: Pretrained, image_size: int) -> SwinTransformer:
    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=image_size)
    assert isinstance(model, SwinTransformer)
    if pretrained:
        _load(model, SWIN_REPOSITORY, pretrained, lambda weights: checkpoint_filter_fn(_rename_swin(weights), model))
    use_pointwise_linear(model.layers)
    return model


def weights_of(name: str) -> str:
    """The full name of a backbone's pretrained weights, as timm writes it."""
    named = {"resnet50": RESNET_REPOSITORY.removeprefix("timm/"), "swin_t": "swin_tiny_patch4_window7_224.ms_in1k"}
    if name in named or "." in name:
        return named.get(name, name)
    usual = timm.get_pretrained_cfg(name)
    return f"{name}.{usual.tag}" if usual and usual.tag else name


def whole(name: str, pretrained: Pretrained, image_size: int) -> nn.Module:
    """A classifier with its last layer removed, so that it gives features (B, D)."""
    if name not in ("resnet50", "swin_t"):
        return _from_timm(name, pretrained, image_size, num_classes=0)
    model = resnet50(pretrained) if name == "resnet50" else swin_t(pretrained, image_size)
    model.reset_classifier(0)
    return model


def stages(name: str, pretrained: Pretrained, image_size: int, deepest: int = 16) -> Any:
    """A backbone that gives its last three maps whose stride is at most `deepest`, and has nothing beyond them."""
    first = 0 if deepest <= 16 else 1
    if name == "resnet50":
        return FeatureListNet(resnet50(pretrained), out_indices=(first + 1, first + 2, first + 3))
    if name == "swin_t":
        indices = (first, first + 1, first + 2)
        return FeatureListNet(swin_t(pretrained, image_size), indices, output_fmt="NHWC", flatten_sequential=True)
    levels = _levels(name, image_size)
    kept = [index for index in levels.out_indices if levels.reduction(index) <= deepest][-3:]
    if len(kept) < 3:
        raise CalfuseError(f"{name} has fewer than three stages up to a stride of {deepest}. Choose another model.")
    return _from_timm(name, pretrained, image_size, features_only=True, out_indices=kept)


def finest(name: str, pretrained: Pretrained, image_size: int, count: int = 4) -> Any:
    """A backbone that gives the first `count` of its first four maps."""
    if len(kept := list(_levels(name, image_size).out_indices)[:4]) < 4:
        raise CalfuseError(f"{name} has fewer than four stages. Choose a CNN, such as resnet18.")
    return _from_timm(name, pretrained, image_size, features_only=True, out_indices=kept[:count])


def depths(name: str, pretrained: Pretrained, image_size: int) -> tuple[Any, int]:
    """A backbone that gives three maps, and the size nearest to `image_size` that its cells fill.

    They are its last three stages, or of a plain transformer the blocks half way, three quarters and all the way up.
    """
    levels = _levels(name, image_size)
    strides, count = [level["reduction"] for level in levels.info], len(levels.info)
    if count < 3:
        raise CalfuseError(f"{name} has fewer than three stages. Choose another model.")
    size = max(1, round(image_size / strides[-1])) * strides[-1]
    plain = len(set(strides)) == 1 and count > 3
    kept = [count // 2 - 1, 3 * count // 4 - 1, count - 1] if plain else list(range(count))[-3:]
    return _from_timm(name, pretrained, size, features_only=True, out_indices=kept), size


def _levels(name: str, image_size: int) -> Any:
    with torch.device("meta"):
        return _from_timm(name, False, image_size, features_only=True).feature_info


def channels_last(model: nn.Module) -> bool:
    """Whether its maps are (B, H, W, C), as Swin's are."""
    return getattr(model, "output_fmt", "NCHW") == "NHWC"


def channels_first(maps: list[Tensor], permute: bool) -> list[Tensor]:
    return [level.permute(0, 3, 1, 2) if permute else level for level in maps]


def _from_timm(name: str, pretrained: Pretrained, image_size: int, **options: Sequence[int] | int) -> Any:
    if not timm.is_model(name):
        raise unknown_name_error("architecture", name, ["fusion", "fusion_cnn_only", "swin_t", *timm.list_models()])
    try:
        card = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise CalfuseError(f"timm has no weights called {name}. Leave out the part after the dot.") from error
    settings: dict[str, Any] = {**options, **({"img_size": image_size} if card and card.fixed_input_size else {})}
    if not pretrained:
        return timm.create_model(name, **settings)
    repository = card and card.hf_hub_id
    if not repository:
        raise CalfuseError(f"timm has no pretrained weights for {name}. Pass --pretrained false for a random start.")
    with _weights_file(repository, pretrained) as file:
        logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # It lists the unused stages' weights.
        overlay = {"file": str(file), "custom_load": False}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **settings)


@contextmanager
def _weights_file(repository: str, source: Pretrained) -> Iterator[Path]:
    in_folder = Path(repository.split("/")[1], "model.safetensors")
    try:
        if isinstance(source, bool):
            file = Path(hf_hub_download(repository, in_folder.name, revision=REVISIONS.get(repository)))
            logger.info("Starting from %s at revision %s.", repository, file.parent.name)
        else:
            file = Path(source, in_folder)
        with warnings.catch_warnings(action="ignore"):  # timm warns about its own indexing as it resizes windows.
            yield file
    except Exception as error:  # The hub, safetensors and torch share no error type.
        raise CalfuseError(
            f"Cannot load the weights of {repository}: {first_line(error)} Save that model's file as "
            f"FOLDER/{in_folder} and pass --pretrained FOLDER, or pass --pretrained false for a random start."
        ) from error


def _load(model: nn.Module, repository: str, source: Pretrained, convert: Callable[[Weights], Weights]) -> None:
    with _weights_file(repository, source) as file:
        weights = convert(load_file(file))
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("it holds values that are not finite")
        model.load_state_dict(weights)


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


class PointwiseLinear(nn.Linear):
    """oneDNN's convolution beats MKL's product on AMD and ties on Intel, given enough pixels to repay repacking."""

    def forward(self, input: Tensor) -> Tensor:
        is_exported = torch.jit.is_scripting() or torch.jit.is_tracing()
        if is_exported or input.device.type != "cpu" or input.numel() <= 1024 * self.in_features:
            return F.linear(input, self.weight, self.bias)
        # The batch dimension stays: on one thread, PyTorch gives oneDNN only batches of 16 or more.
        pixels = input.reshape(input.shape[0], 1, -1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight.view(self.out_features, 1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(pixels, kernel, self.bias).permute(0, 2, 3, 1)
        return output.reshape(list(input.shape[:-1]) + [self.out_features])


def use_pointwise_linear(model: nn.Module) -> None:
    """Convert a model's layers in place. Its weights and their names stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = PointwiseLinear
