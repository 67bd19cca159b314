"""The reader as MONAI dict transforms, for servers that take one file at a time."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from calfuse.data.batches import normalise
from calfuse.data.reader import read_scan, resize
from calfuse.data.scan import to_8_bit
from calfuse.errors import CalfuseError


class LoadSliced(MapTransform):
    """A path, or a slice's own 2D array, to the network's input (3, size, size). `slice` picks one of a volume."""

    def __init__(self, keys: KeysCollection, size: int) -> None:
        super().__init__(keys)
        self.size = size

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        loaded = dict(data)
        for key in self.key_iterator(loaded):
            source = loaded[key]
            values = source if isinstance(source, np.ndarray) else _read(Path(source), loaded.get("slice"))
            grey = torch.from_numpy(resize(to_8_bit(values), self.size)) / 255
            loaded[key] = MetaTensor(normalise(grey[None, None])[0])
        return loaded


def _read(path: Path, number: int | None) -> np.ndarray:
    try:
        slices = read_scan(path).slices
    except CalfuseError as error:
        raise CalfuseError(f"{path} {error}.") from error
    if number is None and len(slices) == 1:
        number = 0
    if number not in slices:
        raise CalfuseError(f"{path} has slices 0 to {len(slices) - 1}. Name one of them as `slice`.")
    return slices[number]
