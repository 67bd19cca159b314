"""The one way from grey slices to their probabilities and flags, whichever runtime is behind the network."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd
from PIL import Image
from scipy import special

from calfuse.calibration.sets import prediction_sets
from calfuse.calibration.temperature import soften_types
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.scans.preprocessing.pipeline import Pipeline

# `logits` (N, C), `features` (N, D), their `distance` (N,) from the training data's, and the `sequence` (N,) that they
# suggest. From a locating network also `map` (N, 1, h, w), `types` (N, C - 1, h, w) and perhaps `core`.
Outputs = dict[str, np.ndarray]

# The outputs that have a value for each place in the slice.
MAPS = ("map", "core", "types")
FAR_FROM_TRAINING = "it is unlike the images that the model was calibrated on"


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


@dataclass(frozen=True)
class Predictor:
    """A network, and how to use it. By default that is as its checkpoint says.

    A config may give its own `postprocessing`, from one slice's logits to its probabilities. `change` alters each grey
    square first.
    """

    network: Network
    postprocessing: Callable[[np.ndarray], np.ndarray] | None = None
    change: Callable[[np.ndarray], np.ndarray] | None = None
    batch_size: int = 16
    coverage: float | None = None

    @cached_property
    def description(self) -> Description:
        return self.network.info.description

    @property
    def locates(self) -> bool:
        return self.network.info.locates

    def outputs(self, squares: Sequence[np.ndarray]) -> Outputs:
        """The network's, with the `probabilities`."""
        outputs = self.network(np.stack([*map(self.change, squares)] if self.change else squares))
        return outputs | {"probabilities": self.probabilities(outputs["logits"])}

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        softmax = special.softmax(logits.astype(float), 1)
        if self.postprocessing is None:
            return softmax
        scores = np.stack([self.postprocessing(row) for row in logits]).astype(float)
        if scores.shape != logits.shape or not ((scores >= 0).all() and (np.abs(scores.sum(1) - 1) < 1e-3).all()):
            raise CalfuseError("postprocessing must leave `pred` as one probability for each class, summing to 1.")
        # MONAI's own softmax is in float32, which loses the small probabilities that NLL depends on.
        return softmax if np.allclose(scores, softmax, 1e-4, 1e-30) else scores / scores.sum(1, keepdims=True)

    def answers(self, probabilities: np.ndarray) -> pd.DataFrame:
        """What follows from the probabilities alone: the prediction, `defer`, and with a coverage the `set`."""
        description = self.description
        table = answer_columns(probabilities, description.classes)
        if description.defer_below is not None:
            # The threshold is one validation slice's own confidence, which rounding must not push under it.
            table["defer"] = table["confidence"] < description.defer_below - 1e-6
        if (rule := description.slice_rule).get("type_defer_below") is not None:
            shares = table[[f"p_{name}" for name in description.types]].to_numpy()
            confidence = soften_types(shares, rule["type_temperature"], rule["type_doubt"]).max(1)
            doubted = (confidence < rule["type_defer_below"] - 1e-6) & (table["prediction"] != description.absent)
            table["defer"] = table.get("defer", False) | doubted
        if self.coverage:
            members = prediction_sets(probabilities, description.set_scores, description.classes, self.coverage)
            table["set"] = ["|".join(np.array(description.classes)[row]) for row in members]
        return table

    def familiarity(self, outputs: Outputs, sequences: Sequence[str]) -> pd.DataFrame:
        """`unfamiliar`, if a threshold was fitted or a sequence is foreign, with its `distance` and `reason`."""
        description, distance = self.description, outputs["distance"].astype(float)
        recognised, reasons = [self.network.info.sequences[index] for index in outputs["sequence"]], []
        for stated, seen, apart in zip(sequences, recognised, distance, strict=True):
            if description.is_foreign_sequence(stated):
                reasons.append(f"the model was not trained on its sequence, {stated}")
            elif description.is_foreign_sequence(seen):
                reasons.append(f"it looks like {seen}, which the model was not trained on")
            else:
                reasons.append(FAR_FROM_TRAINING if apart > (description.unfamiliar_above or np.inf) else "")
        table = pd.DataFrame({"unfamiliar": np.array(reasons) != "", "distance": distance.round(3), "reason": reasons})
        return table if description.unfamiliar_above is not None or any(reasons) else table.drop(columns="unfamiliar")


def answer_columns(probabilities: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
    table.insert(0, "prediction", np.array(classes)[probabilities.argmax(1)])
    table.insert(1, "confidence", probabilities.max(1))
    return table
