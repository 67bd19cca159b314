"""From decoded slices to normalised batches on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.engines import PrepareBatch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, default_collate

from calfuse import processes
from calfuse.data.slices import SliceSet

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
Item = dict[str, Any]


def normalise(grey: Tensor) -> Tensor:
    """Grey (B, 1, H, W) in 0..1 to ImageNet-normalised RGB (B, 3, H, W), channels-last in memory."""
    channels = [(grey[:, 0] - mean) / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)


class SliceDataset(Dataset[Item]):
    """Items of `image` (1, H, W) in 0..255, `label` (-1 if unknown) and `row`, through any MONAI dict transform."""

    def __init__(self, slices: SliceSet, classes: Sequence[str], transform: Callable[[Item], Item] | None = None):
        self.pixels, self.records = slices.store["pixels"], slices.table["record"].tolist()
        index = {name: position for position, name in enumerate(classes)}
        self.labels = [index.get(label, -1) for label in slices.table["label"]]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> Item:
        item = {"image": torch.tensor(self.pixels[self.records[row]])[None], "label": self.labels[row], "row": row}
        return self.transform(item) if self.transform else item


def shuffled_share(dataset: SliceDataset, seed: int) -> DistributedSampler[int]:
    """This process's share of a training epoch, in an order that the seed and the epoch alone decide."""
    return DistributedSampler(dataset, processes.count(), processes.rank(), seed=seed)


def batch_share(dataset: SliceDataset, batch_size: int) -> list[list[int]]:
    """This process's share of the batches that one process would run, so that every slice counts once.

    A process left without gets an empty batch, because MONAI's engines would skip it and leave the others waiting.
    """
    rows = list(range(len(dataset)))
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return batches[processes.rank() :: processes.count()] or [[]]


def collate(items: list[Item]) -> Item:
    nothing = torch.empty(0, dtype=torch.long)
    return default_collate(items) if items else {"image": nothing.view(0, 1, 1, 1), "label": nothing, "row": nothing}


class PrepareSlices(PrepareBatch):
    """Move a batch to the device as bytes, then augment and normalise it there."""

    def __init__(self, augmentations: Sequence[Callable[[Tensor], Tensor]] = ()) -> None:
        self.augmentations = augmentations

    def __call__(self, batchdata: Item, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        grey = batchdata["image"].to(device, non_blocking=non_blocking).as_subclass(Tensor) / 255
        for augment in self.augmentations:
            grey = augment(grey)
        return normalise(grey), batchdata["label"].to(device, non_blocking=non_blocking)
