"""The preprocessing as MONAI dict transforms: read, the checkpoint's own steps, normalise.

`image` is a MetaTensor (1, H, W) whose affine leads from its pixels to those of the slice as read. `survey` and
`spacing` describe the scan that it came from.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform, RandomizableTrait
from torch import Tensor

from calfuse.errors import CalfuseError, explained, find_user_error, first_line
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.preprocessing import pipeline as own
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.preprocessing.pipeline import IMAGENET_MEAN, IMAGENET_STD, Pipeline, Slice, stored_values

Item = dict[Hashable, Any]
Step = Callable[[Any], Any]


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
        with explained(str(path), "."):
            scan = read_scan(path, item.get("frame"))
        number = 0 if item.get("slice") is None and len(scan.slices) == 1 else item.get("slice")
        if number not in scan.slices:
            raise CalfuseError(f"{path} has slices 0 to {len(scan.slices) - 1}. Name one of them as `slice`.")
        item |= {"survey": scan.survey, "spacing": scan.grid.spacing}
        return scan.slices[number]


class _Wrapped(_Step):
    """One of `calfuse.scans.preprocessing.pipeline`'s steps, which say what each does."""

    def __init__(self, keys: KeysCollection, step: Callable[[Slice], Slice]) -> None:
        super().__init__(keys)
        self.step = step

    def apply(self, image: MetaTensor, item: Item) -> MetaTensor:
        return as_meta_tensor(self.step(as_slice(image, item)))


class ScaleToUnitd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image") -> None:
        super().__init__(keys, own.ScaleToUnit())


class Windowd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image", percentile: float = 99, level: float = 1) -> None:
        super().__init__(keys, own.Window(percentile, level))


class CropToHeadd(_Wrapped):
    def __init__(self, keys: KeysCollection = "image", margin: float = 0.04) -> None:
        super().__init__(keys, own.CropToHead(margin))


class Stretchd(_Wrapped):
    def __init__(self, size: int, keys: KeysCollection = "image") -> None:
        super().__init__(keys, own.Stretch(size))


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


class LoadSliced(Compose):
    """A path, or a slice's own 2D array, to the network's input (3, size, size). `slice` picks one of a volume.

    With no `steps`, it stretches the slice to `size`, as the paper does.
    """

    def __init__(self, keys: KeysCollection, size: int = 224, steps: Sequence[Step] = ()) -> None:
        super().__init__([ReadSliced(keys), *(steps or (ScaleToUnitd(keys), Stretchd(size, keys))), Normalised(keys)])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except RuntimeError as error:  # Compose wraps whatever a step raises.
            raise (find_user_error(error) or error) from None


def pipeline_from(transforms: Sequence[Step], size: int, key: str | None = None) -> Pipeline:
    steps = list(_flat(transforms))
    if random := [type(step).__name__ for step in steps if isinstance(step, RandomizableTrait)]:
        raise CalfuseError(f"{random[0]} is random, so it cannot be preprocessing. Put it in train#dataset#transform.")
    return Pipeline([_InMonai(steps)], size, key)


def split_preprocessing(preprocessing: Step, size: int) -> tuple[Pipeline, Step | None]:
    """A config's whole `preprocessing` as the part to cache, and the rest if there is more than normalising."""
    steps = list(_flat([preprocessing]))
    last = [position for position, step in enumerate(steps) if isinstance(step, Normalised)]
    if len(last) != 1 or not isinstance(steps[0], ReadSliced):
        raise CalfuseError("preprocessing must start with calfuse.transforms.LoadSliced. Add transforms after it.")
    rest = steps[last[0] :]
    return pipeline_from(steps[1 : last[0]], size), Compose(rest) if len(rest) > 1 else None


@dataclass(frozen=True)
class _InMonai:
    """Any dict transforms, as one step."""

    transforms: Sequence[Step]

    def __call__(self, one: Slice) -> Slice:
        item = {"image": as_meta_tensor(one), "survey": one.survey, "spacing": one.spacing}
        for step in self.transforms:
            try:
                item = step(item)
            except Exception as error:  # The step may be the user's, and raise anything.
                problem = f"The preprocessing failed in {type(step).__name__}: {first_line(error)}"
                raise find_user_error(error) or CalfuseError(problem) from error
        return as_slice(item["image"], item)


def _flat(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from _flat(step.transforms) if isinstance(step, Compose) else [step]
