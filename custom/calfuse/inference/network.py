"""What `judge` needs of a network, whichever runtime is behind it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from calfuse.inference.description import Description
from calfuse.scans.preprocessing.pipeline import Pipeline

# `logits` (N, C), `features` (N, D), their `distance` (N,) from the training data's, and the `sequence` (N,) that they
# suggest. From a locating network also `map` (N, 1, h, w), `types` (N, C - 1, h, w) and perhaps `core`.
Outputs = dict[str, np.ndarray]

# The outputs that have a value for each place in the slice.
MAPS = ("map", "core", "types")


@dataclass(frozen=True)
class ModelInfo:
    """A model without its weights. `described` is its stored description. `sequences` names the output `sequence`."""

    described: str
    weights_digest: str
    locates: bool
    sequences: list[str]

    @property
    def description(self) -> Description:
        return Description.from_json(self.described.encode())


class Network(Protocol):
    """Several threads may call it at once."""

    info: ModelInfo
    pipeline: Pipeline

    def __call__(self, grey: np.ndarray) -> Outputs:
        """For squares (N, size, size) from the pipeline."""

    def heat(self, grey: np.ndarray, answer: int) -> np.ndarray:
        """Grad-CAM of one square, for the class at this place."""


def concatenate_outputs(batches: Iterable[Outputs]) -> Outputs:
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def peaks(outputs: Outputs, size: int) -> np.ndarray:
    """The row and column (N, 2) in the square of each map's highest point."""
    maps = outputs.get("core", outputs["map"])[:, 0]
    highest = [np.array(Image.fromarray(one).resize((size, size), Image.Resampling.BICUBIC)).argmax() for one in maps]
    return np.column_stack(np.divmod(highest, size))
