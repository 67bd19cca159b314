"""The steps from a file to the network's input, as MONAI dict transforms.

`image` is a MetaTensor (1, H, W) whose affine leads from its pixels to those of the slice as read. `survey` and
`spacing` describe the scan that it came from.
"""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from torch import Tensor

from calfuse.errors import CalfuseError
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.preprocessing.steps import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    CropToHead,
    ScaleToUnit,
    Slice,
    Stretch,
    Window,
    stored_values,
)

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
        return MetaTensor(torch.from_numpy(stored_values(image))[None])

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


class _Wrapped(_Step):
    """One of `calfuse.scans.preprocessing.steps`, which say what each does."""

    def __init__(self, keys: KeysCollection, step: Callable[[Slice], Slice]) -> None:
        super().__init__(keys)
        self.step = step

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        return as_meta_tensor(self.step(as_slice(image, item)))


class ScaleToUnitd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image") -> None:
        super().__init__(keys, ScaleToUnit())


class Windowd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image", percentile: float = 99, level: float = 1) -> None:
        super().__init__(keys, Window(percentile, level))


class CropToHeadd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image", margin: float = 0.04) -> None:
        super().__init__(keys, CropToHead(margin))


class Stretchd(_Wrapped):
    def __init__(self, size: int, keys: KeysCollection = "image") -> None:
        super().__init__(keys, Stretch(size))


class Normalised(_Step):
    """Grey to the three channels that ImageNet backbones expect. The last step."""

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        item.pop("survey", None)  # A server would try to send it back.
        return MetaTensor(normalise(image.as_tensor()[None].float())[0], image.affine)


def as_meta_tensor(one: Slice) -> MetaTensor:
    return MetaTensor(torch.from_numpy(one.values)[None], torch.from_numpy(one.affine))


def as_slice(image: Any, item: Mapping[Any, Any]) -> Slice:
    if not isinstance(image, MetaTensor) or image.ndim != 3 or len(image) != 1:
        raise CalfuseError(
            "The preprocessing must keep `image` a MetaTensor of one channel, and made it a "
            f"{type(image).__name__} of shape {tuple(np.shape(image))}."
        )
    values = image.as_tensor()[0].numpy()
    return Slice(values, item.get("survey") or Survey([values]), item.get("spacing", (1.0, 1.0)), image.affine.numpy())
