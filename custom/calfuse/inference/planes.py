"""A scan's slices in one plane, read by the network as they are asked for."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import special

from calfuse.inference.predictor import Outputs, Predictor, joined
from calfuse.inference.verdict import NOTHING
from calfuse.reading.grid import Grid
from calfuse.transforms.head import Survey
from calfuse.transforms.pipeline import cells_to_slice


class Plane:
    """Positions count along `grid.stack`. `present` says which of them the files hold, where a series has gaps."""

    def __init__(self, voxels: np.ndarray, grid: Grid, predictor: Predictor, present: np.ndarray | None = None) -> None:
        self.grid, self.predictor, self.stack = grid, predictor, grid.stack(voxels)
        self.present = np.ones(grid.depth, bool) if present is None else present
        self.survey = Survey([self.stack[position] for position in np.flatnonzero(self.present)])
        self.head = np.array([self.survey.shows_head(values) for values in self.stack])
        self.affines: dict[int, np.ndarray] = {}
        self._batches: list[Outputs] = []

    def read(self, wanted: Iterable[int]) -> None:
        """Run the network on those of these slices that it has not seen."""
        new = sorted({int(one) for one in wanted if 0 <= one < self.grid.depth and self.present[one]} - {*self.affines})
        for start in range(0, len(new), self.predictor.batch_size):
            squares = []
            for position in new[start : start + self.predictor.batch_size]:
                square, affine = self.predictor.pipeline(self.stack[position], self.survey, self.grid.spacing)
                self.affines[position] = affine
                squares.append(square)
            outputs = self.predictor.outputs(torch.from_numpy(np.stack(squares))[:, None])
            self._batches.append(outputs | {"probabilities": self.predictor.probabilities(outputs["logits"])})

    @property
    def positions(self) -> np.ndarray:
        """Of the slices that were read."""
        return np.sort(list(self.affines))

    @property
    def outputs(self) -> Outputs:
        """In the order of `positions`, with the `probabilities` too."""
        order = np.argsort(list(self.affines))
        return {name: values[order] for name, values in joined(self._batches).items()}

    def every(self, millimetres: float) -> int:
        return max(1, round(millimetres / self.grid.thickness))

    def from_cells(self, side: int) -> np.ndarray:
        """The affine from a position and a cell of a map with this side, to an index of the voxels."""
        size, first = self.predictor.description.image_size, self.affines[int(self.positions[0])]
        matrix = np.eye(4)
        matrix[1:, 1:] = cells_to_slice(first, size, side)
        return self.grid.from_stack @ matrix

    def logits(self) -> np.ndarray:
        """(K, 2 + types, h, w): the `map`, `tumor` and `types` of `Evidence`, interpolated between slices."""
        read = _slice_logits(self.outputs, self.predictor)
        places = np.interp(np.arange(self.grid.depth), self.positions, np.arange(len(read)))
        low, share = places.astype(int), (places % 1).astype(np.float32)[:, None, None, None]
        dense = (1 - share) * read[low] + share * read[np.minimum(low + 1, len(read) - 1)]
        dense[~self.head, :2] = NOTHING
        return dense


def _slice_logits(outputs: Outputs, predictor: Predictor) -> np.ndarray:
    about, probabilities = predictor.description, outputs["probabilities"].numpy() + 1e-300
    absent = about.classes.index(about.absent) if about.absent in about.classes else None
    types = probabilities if absent is None else np.delete(probabilities, absent, 1)
    odds = types.sum(1) / (1e-300 if absent is None else probabilities[:, absent])
    present = np.log(odds).clip(NOTHING, -NOTHING)[:, None, None, None]
    types = np.log(types / types.sum(1, keepdims=True))[..., None, None]
    if "map" not in outputs:
        return np.concatenate([present, present, types], 1).astype(np.float32)
    maps, kinds = outputs["map"].numpy(), outputs["kinds"].numpy()
    # The slice's calibrated type is that under its whole map. Each place differs from it as the network says.
    weights = special.softmax(special.log_expit(maps), (2, 3))
    local = (kinds - (kinds * weights).sum((2, 3), keepdims=True)) / about.temperature
    tumor = maps - maps.max((2, 3), keepdims=True) + present
    return np.concatenate([maps, tumor, types + local], 1).astype(np.float32)
