"""Everything that a training run settles before its first step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calfuse.calibration.fitting import fit_calibration
from calfuse.calibration.temperature import BOUNDS
from calfuse.catalog.classes import absent_among
from calfuse.catalog.entries import Entry
from calfuse.datasets.answers import run_model, sample_of
from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.in_torch import Tensors, TorchNetwork
from calfuse.inference.model import Model
from calfuse.reading.kinds import family
from calfuse.runs.lineage import calibrated_model, take_weights
from calfuse.scoring.rule_fitting import FEWEST_OF_EACH

logger = logging.getLogger(__name__)

_FEWEST_OF_A_KIND = 10
# With a tumor, and without. Each is held in memory while the rule for scans is fitted.
_MOST_VOLUMES = 40


@dataclass(frozen=True)
class Plan:
    """`resumed` is the content of `last.pt`, if training continues from it. `parent` is the model to fine-tune.

    The network's config refers to the plan's classes, so `describe` waits until the plan exists.
    """

    folder: Path
    slices: SliceSet
    classes: list[str]
    describe: Callable[[], Description]
    resumed: dict[str, Any] | None
    parent: Model | None = None
    # What the column `entry` of the slices counts.
    entries: Sequence[Entry] = ()

    @cached_property
    def description(self) -> Description:
        return self.describe()

    def index(self, name: object) -> int:
        """The position of a class that a config names."""
        if (name := absent_among(self.classes, str(name))) not in self.classes:
            raise CalfuseError(
                f"This recipe needs the class {name}, and the data has {', '.join(self.classes)}. "
                "Rename one with --class_map, or name the class that shows nothing with --absent_class."
            )
        return self.classes.index(name)

    def part(self, split: str) -> SliceSet:
        return self.slices.where(self.slices.table["split"] == split)

    def volumes_to_fit(self) -> tuple[list[Entry], int]:
        """Validation's whole volumes, with some of training's where it has too few, and how many of those."""
        table, entries, trained_on = self.slices.table, [], 0
        whole = table[table["whole"]].drop_duplicates("entry")
        free = np.array([self.entries[k].label == self.description.absent for k in whole["entry"]], bool)
        for part in (whole[free], whole[~free]):
            held, trained = (part["entry"][part["split"] == split].tolist() for split in ("validation", "train"))
            added = trained[:_MOST_VOLUMES] if len(held) < FEWEST_OF_EACH else []
            entries += [self.entries[k] for k in held[:_MOST_VOLUMES] + added]
            trained_on += len(added)
        return entries, trained_on

    def other_kinds(self) -> list[str]:
        """The kinds of image that training holds enough of to recognise, and no tumor in."""
        counts = self.part("train").table["kind"].map(family).value_counts()
        return sorted(kind for kind in counts.index[counts >= _FEWEST_OF_A_KIND] if self.description.foreign_kind(kind))

    def start(self, network: nn.Module) -> nn.Module:
        """The network, with the parent's weights if there is one."""
        if self.parent:
            take_weights(network, self.parent, self.classes, self.description.recipe["head_only"])
        return network

    def class_weights(self, device: torch.device) -> Tensor:
        """Weights under which every class counts equally in the loss."""
        counts = self.part("train").table["label"].value_counts()
        weights = (counts.sum() / len(counts) / counts).reindex(self.classes, fill_value=1)
        return torch.tensor(weights.tolist(), dtype=torch.float32, device=device)

    def calibrated(self, network: nn.Module, epoch: int, outputs: Tensors) -> Model:
        """`outputs` have a row for each validation slice, at a temperature of 1."""
        recipe, sample = self.description.recipe, sample_of(self.part("validation").table, outputs, self.description)
        fitted = fit_calibration(
            sample, "temperature" if recipe["temperature_scaling"] else "none", recipe["target_error"]
        )
        if fitted.temperature in BOUNDS:
            logger.warning("The temperature stopped at its bound of %g: validation cannot fix it.", fitted.temperature)
        drift = outputs["features"].mean(0) - self._parents_features if self.parent else 0.0
        return calibrated_model(network, replace(self.description, epoch=epoch), fitted, self.parent, drift)

    @cached_property
    def _parents_features(self) -> Tensor:
        assert self.parent is not None
        return run_model(TorchNetwork(self.parent), self.part("validation"))["features"].mean(0)
