"""Several checkpoints that answer as one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean

import torch
from torch import Tensor, nn

from calfuse.errors import CalfuseError
from calfuse.inference.model import Model
from calfuse.inference.network import MAPS


class _Members(nn.Module):
    """The mean of the members' own calibrated probabilities."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members, self.num_features = nn.ModuleList(members), sum(member.num_features for member in members)

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        each = [member.outputs(image) for member in self.members]  # type: ignore[operator]
        logits = torch.stack([one["logits"].log_softmax(1) for one in each]).logsumexp(0) - math.log(len(each))
        found = {"logits": logits, "features": torch.cat([one["features"] for one in each], 1)}
        for name in (name for name in MAPS if all(name in one for one in each)):
            found[name] = torch.stack([one[name] for one in each]).mean(0)
        return found

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


class Ensemble(Model):
    """It defers under its members' mean threshold. It has no prediction sets, which only its own errors could set."""

    def __init__(self, members: Sequence[Model]) -> None:
        each = [member.describe() for member in members]
        for name in ("classes", "transforms"):
            if any(getattr(one, name) != getattr(each[0], name) for one in each):
                raise CalfuseError(f"The checkpoints differ in their {name}, so they cannot predict together.")
        thresholds = [one.defer_below for one in each if one.defer_below is not None]
        description = replace(
            each[0],
            architecture=f"ensemble of {len(each)}",
            mirror_average=False,
            temperature=1.0,
            class_shifts=[],
            defer_below=mean(min(1, one) for one in thresholds) if thresholds else None,
            unfamiliar_above=1.0 if all(one.unfamiliar_above for one in each) else None,
            set_scores={},
            other_sequences=[],
            earlier_limits=[],
            rule=each[0].rule_for_new_weights() | {"defer_below": None, "unfamiliar_above": None},
            slice_rule={},
            split_digest=" ".join(one.identity() for one in each),
        )
        super().__init__(_Members(members), description)

    def members(self) -> list[Model]:
        return list(self.network.members)  # type: ignore[arg-type]

    def locates(self) -> bool:
        return all(member.locates() for member in self.members())

    def recognised_sequences(self) -> list[str]:
        return self.members()[0].recognised_sequences()

    def recognise(self, features: Tensor) -> Tensor:
        first = self.members()[0]
        return first.recognise(features[:, : first.num_features])

    def feature_distance(self, features: Tensor) -> Tensor:
        parts = zip(self.members(), features.split([member.num_features for member in self.members()], 1), strict=True)
        scaled = [one.feature_distance(own) / (one.describe().unfamiliar_above or 1) for one, own in parts]
        return torch.stack(scaled).mean(0)
