"""The shipped network: the paper's fusion of a CNN with a transformer's context, made to outline what it finds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.errors import CalfuseError
from calfuse.networks import backbones
from calfuse.networks.context import FrozenContext
from calfuse.networks.fusion import FusionBlock
from calfuse.networks.locating import class_logits

FUSIONS = ("both", "added", "attention", "none")
# A slice shows a tumor as far as this many of its map's cells say so.
_STRONGEST = 8


def _conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class _Refine(nn.Module):
    """One step of the decoder, up to the size of a finer map of the CNN."""

    def __init__(self, coarse_width: int, fine_width: int, width: int) -> None:
        super().__init__()
        self.coarse, self.fine = nn.Conv2d(coarse_width, width, 1), nn.Conv2d(fine_width, width, 1)
        self.mix = _conv(width, width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(F.interpolate(self.coarse(coarse), fine.shape[2:], mode="bilinear") + self.fine(fine))


class Outliner(nn.Module):
    """Normalised slices (B, 3, H, W) to log-probabilities (B, C), by way of a map (B, 1, H / 4, W / 4).

    `architecture` is LOCAL+CONTEXT, two timm models. `absent` is the class that means there is nothing to find.

        C       = LOCAL's four finest stages, on the slice at half its size
        S       = CONTEXT's tokens, frozen
        M       = alpha C + beta A + gamma S, at S's cells; `fusion` keeps both terms of S, one, or none
        map     = a decoder from M through C's finer stages
        present = mean of the map's eight largest logits
        types   = conv(M), each place's logits for the type of tumor
    """

    def __init__(
        self,
        architecture: str,
        num_classes: int,
        pretrained: backbones.Pretrained,
        image_size: int,
        absent: int,
        fusion: str = "both",
        width: int = 128,
    ) -> None:
        super().__init__()
        local, joined, context = architecture.partition("+")
        if not joined or fusion not in FUSIONS:
            raise CalfuseError(
                f"This network needs two timm models as LOCAL+CONTEXT, and a fusion of {', '.join(FUSIONS)}. "
                f"It was given {architecture} and {fusion}."
            )
        self.cnn = backbones.finest(local, pretrained, image_size // 2)
        self.permute, widths = backbones.channels_last(self.cnn), self.cnn.feature_info.channels()
        self.context = None if fusion == "none" else FrozenContext(context, pretrained, image_size)
        self.absent, self.num_features = absent, self.context.width if self.context else widths[3]
        self.dropout = nn.Dropout2d(0.15)
        self.block = FusionBlock(
            widths[3],
            width,
            self.context.width if self.context else None,
            attend=fusion in ("both", "attention"),
            add=fusion in ("both", "added"),
        )
        self.mix = _conv(width, width)
        self.decoder = nn.ModuleList(map(_Refine, (width, 96, 48), widths[2::-1], (96, 48, 24)))
        self.map, self.kind = nn.Conv2d(24, 1, 1), nn.Linear(width, num_classes - 1)
        assert self.map.bias is not None
        nn.init.constant_(self.map.bias, -4)  # A tumor fills a few percent of a slice.

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        stages = backbones.channels_first(self.cnn(F.avg_pool2d(image, 2)), self.permute)
        local = tokens = F.interpolate(stages[3], scale_factor=2.0, mode="bilinear")
        if self.context is not None:
            tokens = self.context(image)
            local = F.interpolate(stages[3], tokens.shape[2:], mode="bilinear")
        fused = self.block(local, self.dropout(tokens))
        fused = decoded = fused + self.mix(fused)
        for step, refine in enumerate(self.decoder):
            decoded = refine(decoded, stages[2 - step])
        tumor = self.map(decoded).float()
        types = self.kind(fused.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).float()
        types = F.interpolate(types, tumor.shape[2:], mode="bilinear")
        kind = (types.flatten(2) * F.logsigmoid(tumor.detach()).flatten(2).softmax(2)).sum(2)
        logits = class_logits(_presence(tumor), kind, self.absent)
        return {"logits": logits, "features": tokens.mean((2, 3)), "map": tumor, "types": types}

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


def _presence(tumor: Tensor, strongest: int = _STRONGEST) -> Tensor:
    return tumor.flatten(1).topk(strongest).values.mean(1, keepdim=True)


class OutliningLoss(nn.Module):
    """Binary cross-entropy and Dice on the map, binary cross-entropy on `present`, and cross-entropy on the type.

    The type is pooled under the true mask, so that only the tumor can give it away. A tumor with no mask trains
    `present`, and the type under the network's own map.
    """

    def __init__(self, absent: int, weight: Tensor | None = None) -> None:
        super().__init__()
        self.absent, self.weight = absent, weight

    def forward(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Tensor:
        label, tumor = targets["label"], outputs["map"].flatten(1)
        mask = F.adaptive_avg_pool2d(targets["mask"], outputs["map"].shape[2:]).flatten(1)  # type: ignore[arg-type]
        has_tumor = label != self.absent
        outlined = has_tumor & (mask.amax(1) > 0.01)
        known = (outlined | ~has_tumor)[:, None]
        mask, found = mask * outlined[:, None], tumor.sigmoid() * known
        pixels = (F.binary_cross_entropy_with_logits(tumor, mask, reduction="none") * known).mean()
        batch_dice = 1 - (2 * (found * mask).sum() + 1) / (found.sum() + mask.sum() + 1)
        slice_dice = (1 - (2 * (found * mask).sum(1) + 1) / ((found + mask).sum(1) + 1)) * outlined

        present = F.binary_cross_entropy_with_logits(_presence(tumor)[:, 0], has_tumor.float(), reduction="none")
        under = torch.where(outlined[:, None], mask, tumor.detach().sigmoid()) + 1e-9
        kind = (outputs["types"].flatten(2) * under[:, None]).sum(2) / under.sum(1, keepdim=True)
        true_kind = (label - (label > self.absent).long()) * has_tumor
        typed = F.cross_entropy(kind, true_kind, reduction="none") * has_tumor
        by_class = 0.3 * present + 0.5 * typed
        if self.weight is not None:
            by_class = by_class * self.weight[label]
        return 5 * pixels + 0.5 * batch_dice + (slice_dice + by_class).mean()
