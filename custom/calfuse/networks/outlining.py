"""The shipped network: the paper's fusion of a CNN with a transformer's context, made to outline what it finds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.errors import CalfuseError
from calfuse.maps import REST_WEIGHT
from calfuse.networks import backbones
from calfuse.networks.context import FrozenContext
from calfuse.networks.fusion import FusionBlock
from calfuse.networks.locating import class_logits

FUSIONS = ("both", "added", "attention", "none")
# A slice shows a tumor as far as this many of its map's cells say so.
_STRONGEST = 8
# How many cells around a core may be edema that its mask leaves out.
_EDEMA_CELLS = 6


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


class _Probe(nn.Module):
    """Each place's logits for the type, from its own tokens and the mean of those around it."""

    def __init__(self, width: int, types: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * types)

    def forward(self, tokens: Tensor) -> Tensor:
        # At full scale, Adam's steps on so many inputs would swing the logits.
        own, around = self.linear(tokens.permute(0, 2, 3, 1) / 4).permute(0, 3, 1, 2).float().chunk(2, 1)
        return own + F.avg_pool2d(around, 5, 1, 2, count_include_pad=False)


class Outliner(nn.Module):
    """Normalised slices (B, 3, H, W) to log-probabilities (B, C), by way of a map (B, 1, H / 4, W / 4).

    `architecture` is LOCAL+CONTEXT, two timm models. `absent` is the class that means there is nothing to find.

        C       = LOCAL's four finest stages, on the slice at half its size
        S       = CONTEXT's tokens, frozen
        M       = alpha C + beta A + gamma S, at S's cells; `fusion` keeps both terms of S, one, or none
        map     = a decoder from M through C's finer stages
        present = mean of the map's eight largest logits
        types   = conv(M), each place's logits for the type of tumor

    With `two_maps`, `map` is of the whole lesion, and `core` of its core, which the whole always holds. With `probe`,
    `types` is the mean of conv(M) and a linear reading of S, at each place and in the ring around it.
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
        two_maps: bool = False,
        probe: bool = False,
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
        self.map, self.kind = nn.Conv2d(24, 2 if two_maps else 1, 1), nn.Linear(width, num_classes - 1)
        self.probe = _Probe(self.num_features, num_classes - 1) if probe else None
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
        maps = self.map(decoded).float()
        whole, core = maps.logsumexp(1, keepdim=True), maps[:, -1:]
        types = F.interpolate(self._types(fused, tokens), whole.shape[2:], mode="bilinear")
        kind = (types.flatten(2) * type_weights(core.detach(), whole.detach()).flatten(2)).sum(2)
        logits = class_logits(_presence(whole), kind, self.absent)
        found = {"logits": logits, "features": tokens.mean((2, 3)), "map": whole, "types": types}
        if maps.shape[1] == 2:
            found["core"] = core
        return found

    def _types(self, fused: Tensor, tokens: Tensor) -> Tensor:
        types = self.kind(fused.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).float()
        if self.probe is None:
            return types
        # Each slice trains one of the two, or the faster learner would leave the other nothing to learn.
        share = torch.rand_like(types[:, :1, :1, :1]).round() if self.training else torch.full_like(types, 0.5)
        return torch.lerp(types, self.probe(self.dropout(tokens)), share)

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


def type_weights(core: Tensor, whole: Tensor, rest: float = REST_WEIGHT) -> Tensor:
    """From the maps' logits, weights that sum to 1. The core tells the type, since edema looks alike around all."""
    weights = core.sigmoid() + rest * whole.sigmoid() + 1e-30
    return weights / weights.sum((2, 3), keepdim=True)


def _presence(tumor: Tensor, strongest: int = _STRONGEST) -> Tensor:
    return tumor.flatten(1).topk(strongest).values.mean(1, keepdim=True)


class OutliningLoss(nn.Module):
    """Binary cross-entropy and Dice on the map, binary cross-entropy on `present`, and cross-entropy on the type.

    The type is pooled under the true mask, so that only the tumor can give it away. A tumor with no mask trains
    `present`, and the type under the network's own map. For two maps, a mask is 1 in the core and 0.5 in the rest.
    """

    def __init__(self, absent: int, weight: Tensor | None = None) -> None:
        super().__init__()
        self.absent, self.weight = absent, weight

    def forward(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Tensor:
        label, tumor, mask = targets["label"], outputs["map"], targets["mask"]
        has_tumor = label != self.absent
        outlined = has_tumor & (_cells(mask, tumor).amax((1, 2, 3)) > 0.01)
        known = (outlined | ~has_tumor).view(-1, 1, 1, 1).float()
        mask = mask * outlined.view(-1, 1, 1, 1)
        if "core" in outputs:
            core, whole = _cells((2 * mask - 1).relu(), tumor), _cells((2 * mask).clamp(max=1), tumor)
            of_whole = _map_loss(tumor, whole, known * ~_unsaid(mask, core))
            maps, under = (_map_loss(outputs["core"], core, known) + of_whole) / 2, core + REST_WEIGHT * whole
        else:
            under = _cells(mask, tumor)
            maps = _map_loss(tumor, under, known)

        present = F.binary_cross_entropy_with_logits(_presence(tumor)[:, 0], has_tumor.float(), reduction="none")
        under = torch.where(outlined.view(-1, 1, 1, 1), under, tumor.detach().sigmoid()) + 1e-9
        kind = (outputs["types"] * under).sum((2, 3)) / under.sum((2, 3))
        true_kind = (label - (label > self.absent).long()) * has_tumor
        typed = F.cross_entropy(kind, true_kind, reduction="none") * has_tumor
        by_class = 0.3 * present + 0.5 * typed
        if self.weight is not None:
            by_class = by_class * self.weight[label]
        return maps + by_class.mean()


def _cells(mask: Tensor, like: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(mask, like.shape[2:])  # type: ignore[arg-type]


def _unsaid(mask: Tensor, core: Tensor) -> Tensor:
    """The cells around a core whose mask shows nothing else. Whoever drew it may have left the edema out."""
    rest = ((mask - 0.5).abs() < 0.1).float()
    shows_rest = F.avg_pool2d(rest, 3).amax((1, 2, 3), keepdim=True) > 0.99  # A resampled edge is thinner.
    near = F.max_pool2d(core, 2 * _EDEMA_CELLS + 1, 1, _EDEMA_CELLS) > 0.1
    return near & (core < 0.5) & ~shows_rest


def _map_loss(logits: Tensor, truth: Tensor, known: Tensor) -> Tensor:
    """Binary cross-entropy, the batch's Dice, and the Dice of each slice that has an outline, where `known` is 1."""
    pixels = (F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * known).mean()
    found, truth = (logits.sigmoid() * known).flatten(1), (truth * known).flatten(1)
    batch_dice = 1 - (2 * (found * truth).sum() + 1) / (found.sum() + truth.sum() + 1)
    slice_dice = 1 - (2 * (found * truth).sum(1) + 1) / ((found + truth).sum(1) + 1)
    return 5 * pixels + 0.5 * batch_dice + (slice_dice * (truth.amax(1) > 0.01)).mean()
