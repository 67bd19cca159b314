"""Everything that a training run settles before its first step."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.calibration.fitting import fit_calibration
from calfuse.calibration.temperature import BOUNDS
from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """`resumed` is the content of `last.pt`, if training continues from it.

    The network's config refers to the plan's classes, so `describe` waits until the plan exists.
    """

    folder: Path
    slices: SliceSet
    describe: Callable[[], Description]
    resumed: dict[str, Any] | None

    @cached_property
    def description(self) -> Description:
        return self.describe()

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.slices.table["label"]))

    def index(self, name: object) -> int:
        """The position of a class that a config names."""
        if str(name) not in self.classes:
            raise CalfuseError(
                f"This recipe needs the class {name}, and the data has {', '.join(self.classes)}. "
                "Rename one with --class_map, or name the class that shows nothing with --absent_class."
            )
        return self.classes.index(str(name))

    def part(self, split: str) -> SliceSet:
        return self.slices.where(self.slices.table["split"] == split)

    def class_weights(self, device: torch.device) -> Tensor:
        """Weights under which every class counts equally in the loss."""
        counts = torch.tensor(self.part("train").table["label"].value_counts()[self.classes].to_numpy())
        return (counts.sum() / len(counts) / counts).to(device)

    def calibrated(self, network: nn.Module, epoch: int, outputs: Outputs) -> Model:
        """`outputs` have a row for each validation slice, at a temperature of 1."""
        rows, recipe = self.part("validation").table, self.description.recipe
        labels, groups = (
            torch.tensor(rows["label"].map(self.classes.index).to_numpy()),
            torch.tensor(rows["group"].to_numpy()),
        )
        options = {name: recipe[name] for name in ("temperature_scaling", "target_error")}
        fitted = dict(vars(fit_calibration(outputs["logits"], outputs["features"], labels, groups, **options)))
        if fitted["temperature"] in BOUNDS:
            logger.warning(
                "The temperature stopped at its bound of %g: validation cannot fix it.", fitted["temperature"]
            )
        distance = fitted.pop("distance")
        return Model(network, replace(self.description, epoch=epoch, **fitted), distance)
