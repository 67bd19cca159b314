"""What a model takes over from the one that it is fine-tuned or calibrated from."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torch import Tensor, nn

from calfuse.calibration.fitting import Calibration
from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.networks.base import last_linear
from calfuse.networks.locating import Locator
from calfuse.networks.outlining import Outliner
from calfuse.runs import folder as run
from calfuse.scans.sequences import base_sequence


def take_weights(network: nn.Module, parent: Model, classes: Sequence[str], head_only: bool) -> None:
    """With other classes, the layers that give them start anew."""
    weights, last = parent.network.state_dict(), last_linear(network)
    layers = (last, network.kind) if isinstance(network, Outliner) else (last,)
    for name, module in network.named_modules() if list(classes) != parent.describe().classes else ():
        if module in layers:
            weights |= module.state_dict(prefix=f"{name}.")
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise CalfuseError(f"The checkpoint does not fit this network: {first_line(error).rstrip(':')}.") from error
    if head_only:
        _freeze_all_but_head(network, last)
    # A few patients' batch statistics would overwrite those of the whole first set.
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(_keep_statistics)


def _freeze_all_but_head(network: nn.Module, last: nn.Module | None) -> None:
    if isinstance(network, Locator | Outliner):
        (network.trunk if isinstance(network, Locator) else network.cnn).requires_grad_(False)
    else:
        network.requires_grad_(False)
        getattr(network, "head", last or network).requires_grad_(True)


def _keep_statistics(module: nn.Module, inputs: object) -> None:
    module.eval()


def calibrated_model(
    network: nn.Module, description: Description, fitted: Calibration, parent: Model | None, drift: Tensor | float = 0.0
) -> Model:
    """It stays familiar with what its parent knew. `drift` is how far fine-tuning has moved the features."""
    values = {name: value for name, value in vars(fitted).items() if name != "distance"}
    limits = [parent.describe().unfamiliar_above, *parent.describe().earlier_limits] if parent else []
    others = parent.describe().other_sequences if parent else []
    # The scale of the distances has changed, so the scans' own threshold on them no longer holds.
    values |= {"rule": description.rule | {"unfamiliar_above": None}, "slice_rule": {}}
    description = replace(description, **values, earlier_limits=limits, other_sequences=others)
    model = Model(network, description, fitted.distance)
    if parent:
        model.earlier = copy.deepcopy(nn.ModuleList([parent.distance, *parent.earlier])).cpu()
        for distance in model.earlier:
            distance.get_buffer("mean").add_(drift)
    if parent and isinstance(parent.recogniser, nn.Linear):
        model.recogniser = layer = copy.deepcopy(parent.recogniser).cpu().requires_grad_(False)
        layer.bias.sub_((layer.weight * drift).sum(1))
    return model


def sequences_of(table: pd.DataFrame, absent: str, parent: Model | None) -> list[str]:
    """The sequences in which a set and its parent's show tumors. None at all if most of either did not say."""
    shares = table["_sequence"][table["label"] != absent].map(base_sequence).value_counts(normalize=True)
    own = set(shares.index[shares >= 0.01]) - {""}
    if parent:
        return sorted({*known, *own}) if (known := parent.describe().sequences) else []
    return sorted(own) if shares.get("", 0) < 0.5 else []


def stored_fingerprints(checkpoint: Path, description: Description) -> tuple[Fingerprints | None, bool]:
    """The images that trained or calibrated a checkpoint, from its folder, and whether those are all of them."""
    own, earlier = (checkpoint.parent / name for name in (run.FINGERPRINTS, run.EARLIER))
    stored = Fingerprints.load(own) if own.exists() else None
    if not stored or run.split_digest(stored.table) != description.split_digest:
        return None, False
    seen = stored.where(stored.table["split"] != "test")
    if description.earlier_limits and earlier.exists():
        return Fingerprints.join([seen, Fingerprints.load(earlier)]), description.recipe.get("ancestry_known", False)
    return seen, not description.earlier_limits


def stored_patients(checkpoint: Path) -> list[str]:
    """The public sets' patients that a shipped model, which has no fingerprints, was trained or calibrated on."""
    path = checkpoint.parent / run.PATIENTS
    return path.read_text(encoding="utf-8").split() if path.exists() else []


def pass_on_fingerprints(checkpoint: Path, parent: Model, folder: Path) -> None:
    if seen := stored_fingerprints(checkpoint, parent.describe())[0]:
        seen.save(folder / run.EARLIER)
    copy_beside(checkpoint, folder, run.PATIENTS)


def copy_beside(checkpoint: Path, folder: Path, *names: str) -> None:
    for path in filter(Path.exists, map(checkpoint.with_name, names)):
        shutil.copyfile(path, folder / path.name)
