"""A fixed number of augmented views of each slice, so that a frozen network need see each only once."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

from calfuse.datasets.batches import Item, SliceDataset
from calfuse.datasets.slices import as_float
from calfuse.transforms.augment import Batch, augmented, by_slice_and_batch
from calfuse.transforms.lesions import HealthyHalf


class FixedViews(Dataset[Item]):
    """`count` views of each of `dataset`'s slices, the same in every epoch. A slice listed twice gets twice as many.

    Each augmentation's draw depends on the seed, its own name, the slice's pixels and the view's number alone. So
    adding slices, or changing one augmentation, leaves the other views as they were, and their cached tokens valid.
    """

    def __init__(self, dataset: SliceDataset, augmentations: Sequence[Any], count: int, seed: int) -> None:
        self.dataset, self.count, self.first_seed = dataset.augmented(augmentations), count, seed
        _, self.augmentations = by_slice_and_batch(augmentations)
        self.repeats = pd.Series(dataset.records).groupby(dataset.records).cumcount().tolist()

    def __len__(self) -> int:
        return len(self.dataset) * self.count

    @cached_property
    def _made(self) -> np.ndarray:
        square = tuple(self.dataset[0]["image"].shape)
        record = [("ready", "?"), ("label", "i8"), ("image", "f2", square), ("mask", "u1", square)]
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, np.dtype(record), "w+", shape=len(self))

    def __getitem__(self, index: int) -> Item:
        row, number = divmod(index, self.count)
        if not self._made["ready"][index]:
            view = self._view(row, self.repeats[row] * self.count + number)
            self._made[index] = True, int(view.label), view.grey[0].numpy(), (255 * view.mask[0]).round().numpy()
        made = self._made[index]
        image, mask = torch.tensor(made["image"]).float(), torch.tensor(made["mask"])
        return {"image": image, "mask": mask, "label": int(made["label"]), "row": row}

    def _view(self, row: int, number: int) -> Batch:
        item = self.dataset[row]
        grey = as_float(item["image"])[None]
        mask = as_float(item["mask"])[None] if "mask" in item else torch.zeros_like(grey)
        batch, pixels = Batch(grey, mask, torch.tensor([item["label"]])), hashlib.sha256(grey.numpy().data).hexdigest()
        with torch.random.fork_rng(devices=[]), _one_thread():
            for step in self.augmentations:
                name = f"{self.first_seed} {type(step).__name__} {pixels} {number}"
                torch.default_generator.manual_seed(int(hashlib.sha256(name.encode()).hexdigest()[:15], 16))
                batch = augmented(batch, _drawn(step))
        return batch


def _drawn(step: Any) -> list[Any]:
    """The step made certain, or nothing. Left to itself, it would compute a change before drawing whether to use it."""
    if not (is_dataclass(step) and hasattr(step, "prob")) or isinstance(step, HealthyHalf):  # That has two outcomes.
        return [step]
    return [replace(step, prob=1)] if torch.rand(()) < step.prob else []  # type: ignore[type-var]


@contextmanager
def _one_thread() -> Iterator[None]:
    """The last bits of a sum depend on how many threads share it, and a view is known by its bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
