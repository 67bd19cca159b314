"""The shipped network: the paper's fusion of a CNN with a transformer's context, made to outline what it finds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.calibration.scans import EDEMA_WEIGHT
from calfuse.errors import CalfuseError
from calfuse.networks import backbones
from calfuse.networks.context import FrozenContext
from calfuse.networks.fusion import FusionBlock
from calfuse.networks.locating import class_logits

FUSIONS = ("both", "added", "attention", "none")
# The logit that a slice shows a tumor is the mean of the map over its strongest area of this many pixels.
_PRESENCE_PIXELS = 128
# Edema that a mask leaves out is sought within this many pixels of the core.
_EDEMA_PIXELS = 24
# On T1, edema is darker than the brain and brighter than fluid. These are shares of the brain's median intensity.
_EDEMA_INTENSITY = (0.4, 0.97)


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


class _FullSizePath(nn.Module):
    """The CNN's first two stages on the whole slice, which tell a small lesion from a vessel.

    It corrects the maps of the half-size path, at twice their resolution. Untrained, it changes nothing.
    """

    def __init__(self, name: str, pretrained: backbones.Pretrained, image_size: int, maps: int) -> None:
        super().__init__()
        self.cnn = backbones.finest(name, pretrained, image_size, count=2)
        self.permute = backbones.channels_last(self.cnn)
        fine_width, coarse_width = self.cnn.feature_info.channels()
        self.coarse, self.fine = _Refine(24, coarse_width, 48), _Refine(48, fine_width, 16)
        self.correction = nn.Conv2d(16, maps, 1, bias=False)
        nn.init.zeros_(self.correction.weight)

    def forward(self, image: Tensor, decoded: Tensor, maps: Tensor) -> Tensor:
        stages = backbones.channels_first(self.cnn(image), self.permute)
        correction = self.correction(self.fine(self.coarse(decoded, stages[1]), stages[0])).float()
        return F.interpolate(maps, correction.shape[2:], mode="bilinear") + correction


class _Probe(nn.Module):
    """Each place's logits for the type, from its own tokens and the mean of those around it."""

    def __init__(self, width: int, types: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * types)

    def forward(self, tokens: Tensor) -> Tensor:
        # At full scale, Adam's steps on so many inputs would swing the logits.
        own, around = self.linear(tokens.permute(0, 2, 3, 1) / 4).permute(0, 3, 1, 2).float().chunk(2, 1)
        # Older CUDA builds give wrong gradients for a channels-last input.
        return own + F.avg_pool2d(around.contiguous(), 5, 1, 2, count_include_pad=False)


class Outliner(nn.Module):
    """Normalised slices (B, 3, H, W) to log-probabilities (B, C), by way of a map (B, 1, H / 4, W / 4).

    `architecture` is LOCAL+CONTEXT, two timm models. `absent` is the class that means there is nothing to find.

        C       = LOCAL's four finest stages, on the slice at half its size
        S       = CONTEXT's tokens, frozen
        M       = alpha C + beta A + gamma S, at S's cells; `fusion` keeps both terms of S, one, or none
        map     = a decoder from M through C's finer stages
        present = mean of the map's logits over its strongest 128 pixels
        types   = conv(M), each place's logits for the type of tumor

    With `two_maps`, `map` is of the whole lesion, and `core` of its core, which the whole always holds. With `probe`,
    `types` is the mean of conv(M) and a linear reading of S, at each place and in the ring around it. With
    `full_size`, LOCAL's first stages also read the slice at its full size, and the maps are (B, 1, H / 2, W / 2).
    A map needs every query, whatever `attention` is.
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
        full_size: bool = False,
        attention: str = "exact",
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
        self.edema_weight = EDEMA_WEIGHT
        attend, add = fusion in ("both", "attention"), fusion in ("both", "added")
        self.block = FusionBlock(widths[3], width, self.context.width if self.context else None, attend, add)
        self.mix = _conv(width, width)
        self.decoder = nn.ModuleList(map(_Refine, (width, 96, 48), widths[2::-1], (96, 48, 24)))
        self.map, self.kind = nn.Conv2d(24, 2 if two_maps else 1, 1), nn.Linear(width, num_classes - 1)
        self.probe = _Probe(self.num_features, num_classes - 1) if probe else None
        self.full_size = _FullSizePath(local, pretrained, image_size, self.map.out_channels) if full_size else None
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
        if self.full_size is not None:
            maps = self.full_size(image, decoded, maps)
        whole, core = maps.logsumexp(1, keepdim=True), maps[:, -1:]
        types = F.interpolate(self._types(fused, tokens), whole.shape[2:], mode="bilinear")
        # The core tells the type, since edema looks alike around all.
        weights = core.detach().sigmoid() + self.edema_weight * whole.detach().sigmoid() + 1e-30
        kind = (types.flatten(2) * (weights / weights.sum((2, 3), keepdim=True)).flatten(2)).sum(2)
        logits = class_logits(_presence(whole, 4 if self.full_size is None else 2), kind, self.absent)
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


def _presence(tumor: Tensor, cell_pixels: int, pixels: int = _PRESENCE_PIXELS) -> Tensor:
    return tumor.flatten(1).topk(pixels // (cell_pixels * cell_pixels)).values.mean(1, keepdim=True)


class OutliningLoss(nn.Module):
    """Binary cross-entropy and Dice on the map, binary cross-entropy on `present`, and cross-entropy on the type.

    The type is pooled under the true mask, so that only the tumor can give it away. A tumor with no mask trains
    `present`, and the type under the network's own map. For two maps, a mask is 1 in the core and 0.5 in the rest.
    Tumors of the class `no_edema` are taken to have none.
    """

    def __init__(self, absent: int, weight: Tensor | None = None, no_edema: int | None = None) -> None:
        super().__init__()
        self.absent, self.weight, self.no_edema = absent, weight, no_edema

    def forward(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Tensor:
        label, tumor = targets["label"], outputs["map"]
        has_tumor = label != self.absent
        outlined = has_tumor & (_cells(targets["mask"], tumor).amax((1, 2, 3)) > 0.01)
        known = (outlined | ~has_tumor).view(-1, 1, 1, 1).float()
        mask = targets["mask"] * outlined.view(-1, 1, 1, 1)
        if "core" in outputs:
            core = _cells((2 * mask - 1).relu(), tumor)
            whole = _cells((2 * mask).clamp(max=1), tumor)
            unlabelled = _cells(self._unlabelled_edema(mask, targets), tumor) > 0.5
            map_loss = (_map_loss(outputs["core"], core, known) + _map_loss(tumor, whole, known * ~unlabelled)) / 2
            true_map = core + EDEMA_WEIGHT * whole
        else:
            true_map = _cells(mask, tumor)
            map_loss = _map_loss(tumor, true_map, known)

        presence = _presence(tumor, mask.shape[3] // tumor.shape[3])[:, 0]
        presence_loss = F.binary_cross_entropy_with_logits(presence, has_tumor.float(), reduction="none")
        # A lesion smaller than the area of `presence` could raise it only by being drawn too large.
        too_small = outlined & ((mask > 0.25).sum((1, 2, 3)) < _PRESENCE_PIXELS)

        pooling = torch.where(outlined.view(-1, 1, 1, 1), true_map, tumor.detach().sigmoid()) + 1e-9
        type_logits = (outputs["types"] * pooling).sum((2, 3)) / pooling.sum((2, 3))
        true_type = (label - (label > self.absent).long()) * has_tumor
        type_loss = F.cross_entropy(type_logits, true_type, reduction="none") * has_tumor

        class_loss = 0.3 * presence_loss * ~too_small + 0.5 * type_loss
        if self.weight is not None:
            class_loss = class_loss * self.weight[label]
        return map_loss + class_loss.mean()

    def _unlabelled_edema(self, mask: Tensor, targets: dict[str, Tensor]) -> Tensor:
        """1 where the tissue near a core looks like edema, in a slice whose mask shows none. No loss counts it."""
        labelled = ((mask - 0.5).abs() < 0.1).float()
        has_edema = F.avg_pool2d(labelled, 3).amax((1, 2, 3), keepdim=True) > 0.99  # A resampled edge is thinner.
        near = F.max_pool2d(F.avg_pool2d(mask, 4), 2 * (_EDEMA_PIXELS // 4) + 1, 1, _EDEMA_PIXELS // 4)
        near = F.interpolate(near, mask.shape[2:]) > 0.1
        intensity = F.avg_pool2d(targets["intensity"], 5, 1, 2)
        is_dark = (intensity > _EDEMA_INTENSITY[0]) & (intensity < _EDEMA_INTENSITY[1])
        may_have_edema = (targets["label"] != (-1 if self.no_edema is None else self.no_edema)).view(-1, 1, 1, 1)
        return (near & is_dark & (mask < 0.5) & ~has_edema & may_have_edema).float()


def _cells(mask: Tensor, like: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(mask, like.shape[2:])  # type: ignore[arg-type]


def _map_loss(logits: Tensor, truth: Tensor, known: Tensor) -> Tensor:
    """Binary cross-entropy, the batch's Dice, and the Dice of each slice that has an outline, where `known` is 1."""
    pixels = (F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * known).mean()
    found, truth = (logits.sigmoid() * known).flatten(1), (truth * known).flatten(1)
    batch_dice = 1 - (2 * (found * truth).sum() + 1) / (found.sum() + truth.sum() + 1)
    slice_dice = 1 - (2 * (found * truth).sum(1) + 1) / ((found + truth).sum(1) + 1)
    return 5 * pixels + 0.5 * batch_dice + (slice_dice * (truth.amax(1) > 0.01)).mean()
