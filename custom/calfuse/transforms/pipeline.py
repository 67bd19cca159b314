"""A config's MONAI transforms as the one preprocessing: read, the checkpoint's own steps, normalise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from monai.config import KeysCollection
from monai.transforms import Compose, RandomizableTrait

from calfuse.errors import CalfuseError, find_user_error, first_line
from calfuse.scans.preprocessing.pipeline import Pipeline
from calfuse.scans.preprocessing.steps import Slice
from calfuse.transforms.steps import Normalised, ReadSliced, ScaleToUnitd, Stretchd, as_meta_tensor, as_slice

Step = Callable[[Any], Any]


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
