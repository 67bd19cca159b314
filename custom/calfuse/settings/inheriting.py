"""Fine-tuning takes its network, its preprocessing and its way of training from the checkpoint."""

import copy
from dataclasses import replace
from typing import Any

import yaml
from monai.bundle import ConfigParser

from calfuse.checkpoints import find_checkpoint
from calfuse.errors import CalfuseError
from calfuse.inference import parts
from calfuse.locations import CONFIGS
from calfuse.runs.checkpoint import read_description
from calfuse.settings.commands import AUTOMATIC, COMMANDS
from calfuse.settings.records import Training

# The overlay whose loss and augmentation go with each network.
_RECIPES = {"calfuse.networks.build_locator": "locate.yaml", "calfuse.networks.Outliner": "outline.yaml"}


def settle_automatic(chosen: Training) -> Training:
    recipe = read_description(find_checkpoint(chosen.checkpoint)).recipe if chosen.checkpoint else {}
    left = [name for name in AUTOMATIC if getattr(chosen, name) == "auto"]
    return replace(chosen, **{name: recipe.get(name, AUTOMATIC[name]) for name in left})


def inherit(parser: ConfigParser, chosen: Training) -> Training:
    """The network and its size, and whatever wiring the user left as it was, become the checkpoint's."""
    parent, defaults = read_description(find_checkpoint(chosen.checkpoint)), COMMANDS["train"].defaults()
    if not chosen.trust_code:
        parts.refuse_foreign([parent.network, parent.transforms])
    for name in ("architecture", "image_size"):
        if (given := getattr(chosen, name)) not in (defaults[name], getattr(parent, name)):
            raise CalfuseError(f"{name} is {given}, but the checkpoint's is {getattr(parent, name)}. Leave it unset.")
    chosen = replace(chosen, architecture=parent.architecture, image_size=parent.image_size, pretrained=False)

    wiring: dict[str, Any] = {}
    if overlay := _RECIPES.get(parent.network["_target_"]):
        chosen = replace(chosen, use_masks=True, two_maps=parent.network.get("two_maps", False))
        recipe = yaml.safe_load((CONFIGS / overlay).read_bytes())
        own = {f"network_def#{name}": parent.network.get(name, False) for name in ("probe", "full_size")}
        own["fusion"] = parent.network.get("fusion")
        wiring = {
            at.replace("handlers#schedule", "train#handlers#5"): own.get(at, value)
            for at, value in recipe.items()
            if at not in (*defaults, "scan_rule", "imitations")
        }
    elif not parent.network["_target_"].endswith(".build_network"):
        wiring = {"network_def": parent.network}
    for at, value in (wiring | {"preprocessing#transforms": parent.transforms}).items():
        if not any(f"{used}#".startswith(f"{at}#") or f"{at}#".startswith(f"{used}#") for used in chosen.wiring):
            parser[at] = copy.deepcopy(value)
    return chosen
