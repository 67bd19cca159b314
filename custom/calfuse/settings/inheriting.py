"""Fine-tuning takes its network, its preprocessing and its way of training from the checkpoint."""

import copy
from typing import Any

import yaml
from monai.bundle import ConfigParser

from calfuse.errors import CalfuseError
from calfuse.inference import parts
from calfuse.locations import CONFIGS
from calfuse.runs.checkpoint import find_checkpoint, read_description
from calfuse.settings.commands import COMMANDS
from calfuse.settings.rules import convert

_FIXED = ("architecture", "image_size")
_UNLESS_GIVEN = ("mirror_average", "temperature_scaling", "target_error", "absent_class")


def inherit(parser: ConfigParser, settings: dict[str, Any], changed: dict[str, Any]) -> None:
    """Whatever the user left at its default, in `settings` and in the wiring, becomes the checkpoint's."""
    parent = read_description(find_checkpoint(settings["checkpoint"]))
    if not settings["trust_code"]:
        parts.refuse_foreign([parent.network, parent.transforms])
    defaults = {name: setting.default for name, setting in COMMANDS["train"].settings().items()}
    for name in _FIXED:
        if settings[name] not in (defaults[name], getattr(parent, name)):
            raise CalfuseError(
                f"{name} is {settings[name]}, but the checkpoint's is {getattr(parent, name)}. Leave it unset."
            )
        settings[name] = getattr(parent, name)
    for name in _UNLESS_GIVEN:
        if settings[name] == defaults[name] and name in parent.recipe:
            settings[name] = convert(name, parent.recipe[name])
    settings["pretrained"] = False

    wiring: dict[str, Any] = {}
    if parent.network["_target_"].endswith(".build_locator"):
        settings["use_masks"] = True
        locate = yaml.safe_load((CONFIGS / "locate.yaml").read_bytes())
        wiring = {
            at.replace("handlers#schedule", "train#handlers#5"): value
            for at, value in locate.items()
            if at not in defaults
        }
    elif not parent.network["_target_"].endswith(".build_network"):
        wiring = {"network_def": parent.network}
    for at, value in (wiring | {"preprocessing#transforms": parent.transforms}).items():
        if not any(f"{own}#".startswith(f"{at}#") or f"{at}#".startswith(f"{own}#") for own in changed):
            parser[at] = copy.deepcopy(value)
