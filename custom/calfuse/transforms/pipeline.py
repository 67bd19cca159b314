"""The one preprocessing: read, the checkpoint's own steps, normalise. The steps are cached, and can be undone."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import Compose, RandomizableTrait
from scipy import ndimage

from calfuse.errors import CalfuseError, first_line, users_mistake
from calfuse.transforms.head import Survey
from calfuse.transforms.steps import Normalised, ReadSliced, ScaleToUnitd, Stretchd, Windowd

Step = Callable[[Any], Any]


def papers_steps(size: int) -> list[dict[str, Any]]:
    """As plain data. Every checkpoint of format 1 has these."""
    return [
        {"_target_": "calfuse.transforms.ScaleToUnitd", "keys": "image"},
        {"_target_": "calfuse.transforms.Stretchd", "keys": "image", "size": size},
    ]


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
            raise (users_mistake(error) or error) from None


@dataclass(frozen=True)
class Pipeline:
    """`steps` lead from a slice as read to grey (1, size, size). `key` names them for a cache that outlives the run."""

    steps: Sequence[Step]
    size: int
    key: str | None = None

    def __post_init__(self) -> None:
        if random := [type(step).__name__ for step in _flat(self.steps) if isinstance(step, RandomizableTrait)]:
            raise CalfuseError(
                f"{random[0]} is random, so it cannot be preprocessing. Put it in train#dataset#transform."
            )

    @classmethod
    def stretch(cls, size: int) -> "Pipeline":
        return cls([ScaleToUnitd(), Stretchd(size)], size, json.dumps(papers_steps(size)))

    @classmethod
    def split(cls, preprocessing: Step, size: int) -> tuple["Pipeline", Step | None]:
        """A config's whole `preprocessing` as the part to cache, and the rest if there is more than normalising."""
        steps = list(_flat([preprocessing]))
        last = [position for position, step in enumerate(steps) if isinstance(step, Normalised)]
        if len(last) != 1 or not isinstance(steps[0], ReadSliced):
            raise CalfuseError("preprocessing must start with calfuse.transforms.LoadSliced. Add transforms after it.")
        rest = steps[last[0] :]
        return cls(steps[1 : last[0]], size), Compose(rest) if len(rest) > 1 else None

    @property
    def eight_bit(self) -> bool:
        """Whether every result is a whole number of 255ths."""
        ours = all(type(step).__module__ == Stretchd.__module__ for step in self.steps)
        scaled = any(isinstance(step, ScaleToUnitd | Windowd) for step in self.steps)
        return ours and scaled and isinstance(self.steps[-1], Stretchd)

    def __call__(self, values: np.ndarray, survey: Survey, spacing: tuple[float, float]) -> tuple[np.ndarray, ...]:
        """The grey square, and the affine (2, 3) from its pixels to those of `values`."""
        item = ReadSliced()({"image": values, "survey": survey, "spacing": spacing})
        for step in _flat(self.steps):
            try:
                item = step(item)
            except Exception as error:  # The step may be the user's, and raise anything.
                problem = f"The preprocessing failed in {type(step).__name__}: {first_line(error)}"
                raise users_mistake(error) or CalfuseError(problem) from error
        image = item["image"]
        if tuple(image.shape) != (1, self.size, self.size) or not hasattr(image, "affine"):
            raise CalfuseError(
                f"The preprocessing must give a MetaTensor of shape (1, {self.size}, {self.size}), as image_size says, "
                f"and gave a {type(image).__name__} of shape {tuple(image.shape)}."
            )
        return image.as_tensor()[0].float().numpy(), image.affine.numpy()[:2, [0, 1, -1]]


def onto_square(values: np.ndarray, affine: np.ndarray, size: int) -> np.ndarray:
    """Bring a mask from the slice's grid to the network's, as the preprocessing brought the image."""
    return ndimage.affine_transform(values, affine, output_shape=(size, size), order=1, mode="grid-constant")


def onto_slice(cells: np.ndarray, affine: np.ndarray, size: int, shape: Sequence[int]) -> np.ndarray:
    """The reverse, for a map of any resolution over the square. What the square left out is 0."""
    to_cells = np.linalg.inv(cells_to_slice(affine, size, len(cells)))
    return ndimage.affine_transform(cells, to_cells, output_shape=shape, order=1, mode="grid-constant")


def cells_to_slice(affine: np.ndarray, size: int, side: int) -> np.ndarray:
    """The affine (3, 3) from the cells of a map with this side to the slice's pixels."""
    zoom = size / side
    return np.vstack([affine, [0, 0, 1]]) @ [[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2], [0, 0, 1]]


def _flat(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from _flat(step.transforms) if isinstance(step, Compose) else [step]
