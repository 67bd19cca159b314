"""The image table with its decoded pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor


@dataclass(frozen=True)
class SliceSet:
    """`table` has a row for each slice, in the input's order; `unreadable` has path, label and problem.

    Beside path, slice, label, patient and split, the table has the slice's `volume` if it lies in one, its file's
    SHA-256 `digest`, its `record` in the store, its `mask` file if that was read, its `kind`, and the position of the
    `entry` that named it. The user's own columns follow, named in `extra`.
    """

    table: pd.DataFrame
    unreadable: pd.DataFrame
    store: np.ndarray
    extra: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.table)

    def field(self, name: str, rows: Sequence[int] | np.ndarray | slice = slice(None)) -> np.ndarray:
        """One part of the rows' records."""
        return np.array(self.store[name][self.table["record"].to_numpy(int)[rows]])

    def pixels(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Slices (N, size, size) as they are stored."""
        return self.field("pixels", rows)

    def grey(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        """Slices (N, 1, size, size) as the preprocessing gave them."""
        return as_float(torch.from_numpy(self.pixels(rows))[:, None])

    def thumbnails(self) -> np.ndarray:
        return self.field("thumbnail")

    def where(self, mask: pd.Series | np.ndarray) -> "SliceSet":
        return replace(self, table=self.table[mask].reset_index(drop=True))


def as_float(stored: Tensor) -> Tensor:
    return stored / 255 if stored.dtype == torch.uint8 else stored
