"""Running the network in the chosen precision, and collecting its outputs from every process."""

from typing import Any

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from monai.inferers import Inferer
from monai.metrics import compute_dice
from torch import Tensor

from calfuse import processes
from calfuse.datasets.slices import as_float
from calfuse.inference.torch_network import Tensors, autocast, concatenate_tensors

_EXAMPLES = 8


class AutocastInferer(Inferer):
    """bfloat16 needs no loss scaling, which the engines' own `amp` would add, with a wait for the GPU each step."""

    def __init__(self, precision: str = "float32") -> None:
        self.precision = precision

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(inputs.device, self.precision):
            result = network(inputs)
        return result.float() if isinstance(result, Tensor) else result


class FeatureInferer(AutocastInferer):
    """Gives a `Model`'s logits, and keeps the latest batch's `outputs`, maps and features too."""

    outputs: Tensors

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        # An idle process's empty batch has no size to run on, and still needs outputs of the right widths.
        images = inputs if len(inputs) else inputs.new_zeros(1, 3, *[network.describe().image_size] * 2)
        with autocast(inputs.device, self.precision):
            outputs = network.outputs(images)
        self.outputs = {name: values[: len(inputs)] for name, values in outputs.items()}
        return self.outputs["logits"]


class Recorder:
    """After each pass it holds the `outputs` and `labels` on the CPU. The engine needs a `FeatureInferer`.

    With masks and a map, it adds the slices' mean Dice to the metrics as `val_dice`, and keeps a few `examples`, each
    a slice, its outline and its mask.
    """

    outputs: Tensors
    logits: Tensor
    labels: Tensor

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._gather)

    def _start(self) -> None:
        self._batches: list[Tensors] = []
        self.examples: list[Tensor] = []

    def _add(self, engine: Any) -> None:
        known = {name: engine.state.batch[name] for name in ("row", "label")}
        known["dice"] = self._dice(engine.state.batch, engine.inferer.outputs)
        known["logits"], known["features"] = engine.state.output["pred"], engine.inferer.outputs["features"]
        self._batches.append(known)

    def _dice(self, batch: Tensors, outputs: Tensors) -> Tensor:
        """Of the core, where there are two maps. NaN for a slice with nothing to outline."""
        if "mask" not in batch or "map" not in outputs:
            return torch.full(batch["row"].shape, torch.nan)
        true = as_float(batch["mask"]) > (0.75 if "core" in outputs else 0.5)
        drawn = F.interpolate(outputs.get("core", outputs["map"]).cpu(), true.shape[2:], mode="bilinear") > 0
        shown = true.flatten(1).any(1)
        if len(self.examples) < _EXAMPLES:
            self.examples += torch.cat([as_float(batch["image"][:, :1]), drawn, true], 1)[shown][:1]
        return compute_dice(drawn, true)[:, 0]

    def _gather(self, engine: Engine) -> None:
        own = {name: values.cpu() for name, values in concatenate_tensors(self._batches).items()}
        everything = concatenate_tensors(processes.gather(own))
        order = everything.pop("row").argsort()
        self.outputs = {name: values[order] for name, values in everything.items()}
        if (dice := self.outputs.pop("dice").nanmean()).isfinite():
            engine.state.metrics["val_dice"] = float(dice)
        self.labels, self.logits = self.outputs.pop("label"), self.outputs["logits"]
        self._batches = []
