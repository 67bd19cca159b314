"""From decoded slices to normalised batches on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.engines import PrepareBatch
from monai.transforms import Compose
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, default_collate

from calfuse import processes
from calfuse.datasets.slices import SliceSet, as_float
from calfuse.transforms.augment import Batch, augmented, brain_level, by_slice_and_batch
from calfuse.transforms.pipeline import normalise

Item = dict[str, Any]


class SliceDataset(Dataset[Item]):
    """Items of `image` (1, H, W), `label` (-1 if unknown), `row` and, in a set with masks, `mask` (1, H, W).

    `transform` is any MONAI dict transform, and gets the image as the preprocessing left it. Its random draws depend
    on `seed` and the row alone, so the number of workers changes nothing. `data` is the list, if a config gave one,
    that `slices` were read from.
    """

    def __init__(
        self,
        slices: SliceSet,
        classes: Sequence[str],
        transform: Callable[[Item], Item] | None = None,
        data: Sequence[Item] | None = None,
    ):
        self.data = data
        stored = {"image": "pixels"} | ({"mask": "mask"} if "mask" in (slices.store.dtype.names or ()) else {})
        self.arrays = {key: slices.store[name] for key, name in stored.items()}
        self.records = slices.table["record"].tolist()
        index = {name: position for position, name in enumerate(classes)}
        self.labels = [index.get(label, -1) for label in slices.table["label"]]
        outlined = slices.table.assign(label=self.labels)[slices.field("area") > 0].drop_duplicates("record")
        self._outlined = {label: rows.tolist() for label, rows in outlined.groupby("label").groups.items()}
        self.transform = transform
        self.steps, self.by_slice = Compose([transform] if transform else []), list[Any]()
        self.seed = torch.zeros((), dtype=torch.long).share_memory_()  # Workers that outlive an epoch see it change.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> Item:
        arrays = {key: torch.tensor(np.asarray(array[self.records[row]]))[None] for key, array in self.arrays.items()}
        known = {"label": self.labels[row], "row": row}
        if not self.steps.transforms:
            return arrays | known
        self.steps.set_random_state((int(self.seed) + row) % 2**32)
        item = self.steps({key: MetaTensor(as_float(array)) for key, array in arrays.items()} | known)
        return {key: torch.as_tensor(item[key]).as_subclass(Tensor).float() for key in arrays} | known

    def augmented(self, augmentations: Sequence[Any]) -> "SliceDataset":
        """The same slices, which also pass through MONAI's dict transforms among these."""
        other = object.__new__(type(self))  # A copy would go through `__getstate__`, and load every slice.
        vars(other).update(vars(self))
        other.by_slice, _ = by_slice_and_batch(augmentations)
        other.steps = Compose([*self.steps.transforms, *other.by_slice])
        return other

    def outlined(self, label: int) -> list[int]:
        """The rows of one class that have a mask, each slice once."""
        return self._outlined.get(label, [])

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, as on Windows and macOS, share one copy of the slices."""
        for key, array in self.arrays.items():
            if not isinstance(array, Tensor):
                self.arrays[key] = torch.from_numpy(np.array(array)).share_memory_()  # type: ignore[assignment]
        return self.__dict__


def shuffled_share(dataset: Dataset[Item], seed: int) -> DistributedSampler[int]:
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
    return default_collate(items) if items else {"image": torch.empty(0, 1, 1, 1), "label": nothing, "row": nothing}


class PrepareSlices(PrepareBatch):
    """Move a batch to the device, then augment and normalise it there.

    With `masks`, the target holds the `label`, the `mask`, and each pixel's `intensity` as a share of the brain's.
    """

    def __init__(self, augmentations: Sequence[Any] = (), masks: bool = False) -> None:
        self.by_slice, self.augmentations = by_slice_and_batch(augmentations)
        self.masks = masks

    def __call__(self, batchdata: Item, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        # Apple's GPUs lack bicubic resampling, so there the CPU augments.
        place = "cpu" if str(device).startswith("mps") else device
        moved = {key: values.to(place, non_blocking=non_blocking) for key, values in batchdata.items()}
        grey = as_float(moved["image"])
        batch = Batch(grey, as_float(moved["mask"]) if "mask" in moved else torch.zeros_like(grey), moved["label"])
        batch = augmented(batch, self.augmentations) if self.augmentations else batch
        image = normalise(batch.grey) if grey.shape[1] == 1 else batch.grey  # A transform may have normalised it.
        label = batch.label.to(device)
        if not self.masks:
            return image.to(device), label
        intensity = batch.grey[:, :1] / brain_level(batch.grey[:, :1]).clamp(min=0.05)
        return image.to(device), {"label": label, "mask": batch.mask.to(device), "intensity": intensity.to(device)}
