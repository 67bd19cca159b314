"""Fine-tuning takes its network, its preprocessing and its way of training from the checkpoint."""

import copy
from typing import Any

import yaml
from monai.bundle import ConfigParser

from calfuse.errors import CalfuseError
from calfuse.inference import parts
from calfuse.locations import CONFIGS
from calfuse.runs.checkpoint import find_checkpoint, read_description
from calfuse.settings.commands import AUTOMATIC, COMMANDS
from calfuse.settings.rules import convert

_FIXED = ("architecture", "image_size")
# The overlay whose loss and augmentation go with each network.
_RECIPES = {"calfuse.networks.build_locator": "locate.yaml", "calfuse.networks.Outliner": "outline.yaml"}


def settle_automatic(settings: dict[str, Any]) -> None:
    recipe = read_description(find_checkpoint(settings["checkpoint"])).recipe if settings["checkpoint"] else {}
    for name, usual in AUTOMATIC.items():
        if settings[name] == "auto":
            settings[name] = convert(name, recipe.get(name, usual))


def inherit(parser: ConfigParser, settings: dict[str, Any], changed: dict[str, Any]) -> None:
    """The network and its size, and whatever wiring the user left as it was, become the checkpoint's."""
    parent = read_description(find_checkpoint(settings["checkpoint"]))
    if not settings["trust_code"]:
        parts.refuse_foreign([parent.network, parent.transforms])
    defaults = COMMANDS["train"].defaults()
    for name in _FIXED:
        if settings[name] not in (defaults[name], getattr(parent, name)):
            raise CalfuseError(
                f"{name} is {settings[name]}, but the checkpoint's is {getattr(parent, name)}. Leave it unset."
            )
        settings[name] = getattr(parent, name)
    settings["pretrained"] = False

    wiring: dict[str, Any] = {}
    if overlay := _RECIPES.get(parent.network["_target_"]):
        settings["use_masks"] = True
        recipe = yaml.safe_load((CONFIGS / overlay).read_bytes())
        wiring = {
            at.replace("handlers#schedule", "train#handlers#5"): parent.network.get("fusion")
            if at == "fusion"
            else value
            for at, value in recipe.items()
            if at not in (*defaults, "scan_rule", "imitations")
        }
    elif not parent.network["_target_"].endswith(".build_network"):
        wiring = {"network_def": parent.network}
    for at, value in (wiring | {"preprocessing#transforms": parent.transforms}).items():
        if not any(f"{own}#".startswith(f"{at}#") or f"{at}#".startswith(f"{own}#") for own in changed):
            parser[at] = copy.deepcopy(value)
