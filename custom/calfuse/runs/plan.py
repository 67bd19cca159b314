"""Everything that a training run settles before its first step."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from calfuse.calibration.fitting import Sample, fit_calibration
from calfuse.calibration.temperature import TEMPERATURE_BOUNDS
from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.predictor import MAPS, peaks
from calfuse.inference.torch_network import Tensors, TorchNetwork, concatenate_tensors
from calfuse.runs.lineage import calibrated_model, take_weights
from calfuse.scans.catalog.classes import absent_among
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.sequences import base_sequence

logger = logging.getLogger(__name__)

_MIN_PER_SEQUENCE = 10
# With a tumor, and without. Each is held in memory while the rule for scans is fitted.
_MAX_VOLUMES = 40

_BATCH = 16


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
    # Other sites' slices by name, which are scored during training and choose nothing.
    watched: Mapping[str, SliceSet] = field(default_factory=dict)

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

    def volumes_to_fit(self) -> list[Entry]:
        """Validation's whole volumes. Those that were trained on would flatter the rule."""
        whole = self.part("validation").table.query("whole").drop_duplicates("entry")
        is_free = [self.entries[k].label == self.description.absent for k in whole["entry"]]
        return [self.entries[k] for k in whole.groupby(np.array(is_free)).head(_MAX_VOLUMES)["entry"]]

    def other_sequences(self) -> list[str]:
        """The sequences that training holds enough of to recognise, and no tumor in."""
        counts = self.part("train").table["_sequence"].map(base_sequence).value_counts()
        return sorted(filter(self.description.is_foreign_sequence, counts.index[counts >= _MIN_PER_SEQUENCE]))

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
        scaling: Any = "temperature" if recipe["temperature_scaling"] else "none"
        fitted = fit_calibration(sample, scaling, recipe["target_error"])
        if fitted.temperature in TEMPERATURE_BOUNDS:
            logger.warning("The temperature stopped at its bound of %g: validation cannot fix it.", fitted.temperature)
        drift = outputs["features"].mean(0) - self._parents_features if self.parent else 0.0
        return calibrated_model(network, replace(self.description, epoch=epoch), fitted, self.parent, drift)

    @cached_property
    def _parents_features(self) -> Tensor:
        assert self.parent is not None
        return run_model(TorchNetwork(self.parent), self.part("validation"))["features"].mean(0)


def run_model(network: TorchNetwork, slices: SliceSet) -> Tensors:
    """Outside any engine. A set is too large to keep maps of, so only each map's `peak` stays."""
    batches = []
    for start in range(0, len(slices), _BATCH):
        grey = slices.grey(np.arange(start, min(start + _BATCH, len(slices))))
        outputs = network.tensors(grey)
        if maps := {name: outputs.pop(name).numpy() for name in MAPS if name in outputs}:
            outputs["peak"] = torch.from_numpy(peaks(maps, grey.shape[3]))
        batches.append(outputs)
    return concatenate_tensors(batches)


def sample_of(rows: pd.DataFrame, outputs: Tensors, description: Description) -> Sample:
    classes = description.classes
    own_sequence = torch.tensor([not description.is_foreign_sequence(sequence) for sequence in rows["_sequence"]])
    labels, groups = (torch.tensor(column.tolist()) for column in (rows["label"].map(classes.index), rows["group"]))
    known = own_sequence if own_sequence.any() else None
    return Sample(outputs["logits"], outputs["features"], labels, groups, classes, known)
