"""The steps from a file to the network's input, as MONAI dict transforms.

`image` is a MetaTensor (1, H, W) whose affine leads from its pixels to those of the slice as read. `survey` and
`spacing` describe the scan that it came from.
"""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from PIL import Image
from torch import Tensor

from calfuse.errors import CalfuseError
from calfuse.reading.reader import read_scan, resize
from calfuse.reading.scan import MAX_PIXELS, to_8_bit
from calfuse.transforms.head import Survey, finite

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
Item = dict[Hashable, Any]


def normalise(grey: Tensor) -> Tensor:
    """Grey (B, 1, H, W) in 0..1 to ImageNet-normalised RGB (B, 3, H, W), channels-last in memory."""
    channels = [(grey[:, 0] - mean) / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)


class _Step(MapTransform):
    def __init__(self, keys: KeysCollection = "image") -> None:
        super().__init__(keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> Item:
        item = dict(data)
        for key in self.key_iterator(item):
            item[key] = self.apply(item[key], item)
        return item

    def apply(self, image: Any, item: Item) -> MetaTensor:
        raise NotImplementedError


class ReadSliced(_Step):
    """A path, or a slice's own 2D array, to its stored values. The item's `slice` picks one of a volume."""

    def apply(self, image: Any, item: Item) -> MetaTensor:
        if not isinstance(image, np.ndarray):
            image = self._read(Path(image), item)
        item.setdefault("survey", Survey([image]))
        item.setdefault("spacing", (1.0, 1.0))
        return MetaTensor(torch.from_numpy(image.copy() if image.dtype == np.uint8 else finite(image))[None])

    def _read(self, path: Path, item: Item) -> np.ndarray:
        try:
            scan = read_scan(path, item.get("frame"))
        except CalfuseError as error:
            raise CalfuseError(f"{path} {error}.") from error
        number = 0 if item.get("slice") is None and len(scan.slices) == 1 else item.get("slice")
        if number not in scan.slices:
            raise CalfuseError(f"{path} has slices 0 to {len(scan.slices) - 1}. Name one of them as `slice`.")
        item |= {"survey": Survey(list(scan.slices.values())), "spacing": scan.grid.spacing}
        return scan.slices[number]


class ScaleToUnitd(_Step):
    """To 0..1: 8-bit data by its full range, and deeper data from the slice's minimum to its maximum."""

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        return MetaTensor(torch.from_numpy(to_8_bit(image.as_tensor().numpy())) / 255, image.affine)


class Windowd(_Step):
    """Stored values to 0..1, with the background at 0 and a percentile of the head at `level`.

    A volume has one window throughout. A high percentile moves when the skull is stripped; the median hardly does.
    """

    def __init__(self, keys: KeysCollection = "image", percentile: float = 99, level: float = 1) -> None:
        super().__init__(keys)
        self.percentile, self.level = percentile, level

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        low, high = item["survey"].window(self.percentile)
        return MetaTensor((image.as_tensor() - low).div_((high - low) / self.level).clamp_(0, 1), image.affine)


class CropToHeadd(_Step):
    """Crop or pad to a square, in millimetres, around the head. A volume has one square throughout."""

    def __init__(self, keys: KeysCollection = "image", margin: float = 0.04) -> None:
        super().__init__(keys)
        self.margin = margin

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        if not torch.equal(image.affine, torch.eye(4, dtype=image.affine.dtype)):
            raise CalfuseError("CropToHeadd must come before any other transform that moves pixels.")
        box, frame, spacing = np.reshape(item["survey"].box, (2, 2)), item["survey"].frame, np.array(item["spacing"])
        sides = (1 + 2 * self.margin) * ((box[1] - box[0]) * spacing).max() / spacing
        if sides.prod() > 2 * MAX_PIXELS:  # A strip, which no head is.
            return image
        start = (box.mean(0) - sides / 2).round().astype(int)
        end = start + np.ceil(sides).astype(int)
        (top, left), (bottom, right) = np.maximum(start, frame[:2]), np.minimum(end, frame[2:])
        inside = image.as_tensor()[:, top:bottom, left:right]
        padding = [int(amount) for amount in (left - start[1], end[1] - right, top - start[0], end[0] - bottom)]
        return MetaTensor(F.pad(inside, padding, value=float(inside.min())), _moved(image, (1, 1), start))


class Stretchd(_Step):
    """Resize to a square, bilinearly. Values in 0..1 are rounded to 8 bits, so that the cache holds them exactly."""

    def __init__(self, size: int, keys: KeysCollection = "image") -> None:
        super().__init__(keys)
        self.size = size

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        values = image.as_tensor()[0].float().numpy()
        if values.min() >= 0 and values.max() <= 1:
            resized = torch.from_numpy(resize(np.rint(values * 255).astype(np.uint8), self.size)) / 255
        else:
            resized = torch.tensor(
                np.array(Image.fromarray(values).resize((self.size,) * 2, Image.Resampling.BILINEAR))
            )
        zoom = np.array(values.shape) / self.size
        return MetaTensor(resized[None], _moved(image, zoom, (zoom - 1) / 2))


class Normalised(_Step):
    """Grey to the three channels that ImageNet backbones expect. The last step."""

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        item.pop("survey", None)  # A server would try to send it back.
        return MetaTensor(normalise(image.as_tensor()[None].float())[0], image.affine)


def _moved(image: MetaTensor, zoom: Any, shift: Any) -> Tensor:
    """The affine of a new image whose pixel i lies at zoom * i + shift in `image`."""
    step = np.diag([*zoom, 1.0, 1.0])
    step[:2, 3] = shift
    return image.affine @ torch.from_numpy(step)
