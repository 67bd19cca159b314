"""A head that can only say "tumor" by pointing at one, so that the look of a whole image cannot decide its class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def class_logits(present: Tensor, kind: Tensor, absent: int) -> Tensor:
    """Log-probabilities (B, C), from the logit of a tumor (B, 1) and the logits of its type (B, C - 1)."""
    # Not `logsigmoid`: ONNX writes that as the log of a sigmoid, which loses the small probabilities.
    types = kind.log_softmax(1) - F.softplus(-present)
    return torch.cat([types[:, :absent], -F.softplus(present), types[:, absent:]], 1)


class Locator(nn.Module):
    """Normalised slices (B, 3, H, W) to log-probabilities (B, C), by way of a map (B, 1, H / 8, W / 8).

    `trunk` gives a list of feature maps, finest first. `absent` is the class that means there is nothing to find.

        F       = the trunk's maps, brought to stride 8 and added
        map     = conv(F)
        present = mean of the map's two largest logits
        type    = linear(F pooled under the map)
        p(absent) = 1 - sigmoid(present),  p(class) = sigmoid(present) softmax(type)
    """

    def __init__(self, trunk: nn.Module, num_classes: int, absent: int, image_size: int, width: int = 128) -> None:
        super().__init__()
        with torch.no_grad():
            widths = [level.shape[1] for level in trunk.eval()(torch.zeros(1, 3, image_size, image_size))]
        self.trunk, self.absent, self.num_features = trunk.train(), absent, sum(widths)
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in widths)
        self.mix = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.map = nn.Conv2d(width, 1, 1)
        self.kind = nn.Linear(width, num_classes - 1)
        assert self.map.bias is not None
        nn.init.constant_(self.map.bias, -3)  # A tumor fills a few percent of a slice.

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        levels: list[Tensor] = self.trunk(image)
        size = [image.shape[2] // 8, image.shape[3] // 8]
        resized = []
        for scale, lateral in enumerate(self.laterals):
            resized.append(F.interpolate(lateral(levels[scale]), size, mode="bilinear"))
        mixed = self.mix(torch.stack(resized).sum(0))
        tumor = self.map(mixed).float()
        present = tumor.flatten(1).topk(2).values.mean(1, keepdim=True)
        weights = F.logsigmoid(tumor.detach()).flatten(2).softmax(2)
        logits = class_logits(present, self.kind((mixed.flatten(2) * weights).sum(2)).float(), self.absent)
        types = self.kind(mixed.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).float()
        features = torch.cat([level.mean((2, 3)) for level in levels], 1)
        return {"logits": logits, "features": features, "map": tumor, "types": types}

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


class LocatingLoss(nn.Module):
    """Cross-entropy on the class, plus binary cross-entropy and Dice on the map of each slice whose outline is known.

    That is every slice with a mask, and every slice of the class `absent`.
    """

    def __init__(self, absent: int, map_weight: float = 5.0, weight: Tensor | None = None) -> None:
        super().__init__()
        self.absent, self.map_weight, self.classes = absent, map_weight, nn.CrossEntropyLoss(weight)

    def forward(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Tensor:
        label, tumor = targets["label"], outputs["map"].flatten(1)
        mask = F.adaptive_avg_pool2d(targets["mask"], outputs["map"].shape[2:]).flatten(1)  # type: ignore[arg-type]
        outlined = (mask.amax(1) > 0.01) & (label != self.absent)
        # A tumor smaller than a cell still has to reach full strength somewhere.
        mask = mask / mask.amax(1, keepdim=True).clamp(min=0.01) * outlined[:, None]
        pixels = F.binary_cross_entropy_with_logits(tumor, mask, reduction="none").mean(1)
        found = tumor.sigmoid()
        dice = 1 - 2 * (found * mask).sum(1) / (found.square() + mask.square()).sum(1).clamp(min=1e-3)
        known = outlined | (label == self.absent)
        return self.classes(outputs["logits"], label) + (self.map_weight * pixels * known + dice * outlined).mean()
