"""The config of a run that fine-tunes a checkpoint."""

from collections.abc import Mapping
from typing import Any

from calfuse import legacy
from calfuse.locations import CONFIGS
from calfuse.settings.configs import Config, read_config
from calfuse.settings.records import TrainSettings

_CLASSIFIER = "calfuse.networks.build_network"
# The overlay whose loss and augmentation go with each other network.
RECIPES = {"calfuse.networks.build_locator": "locate.yaml", "calfuse.networks.Outliner": "outline.yaml"}
# A part that is made of these is the paper's, and gives way to the checkpoint's. Any other is the user's, and stays.
_PAPERS = {
    "preprocessing#transforms": [["ScaleToUnitd", "Stretchd"]],
    "loss": [["CrossEntropyLoss"]],
    "lr_scheduler": [["ReduceLROnPlateau"]],
    "train#augmentations": [
        ["RandFlipd", "RandAffined", "RandScaleIntensityd", "RandScaleIntensityFixedMeand"],
        [str(step["_target_"]).rpartition(".")[2] for step in legacy.PAPERS_AUGMENTATIONS],
    ],
}


def inherited(config: Mapping[str, Any], network: Mapping[str, Any], transforms: list[Config]) -> Config:
    """The overlay that puts a checkpoint's `network` and `transforms`, and their recipe, in the paper's place."""
    overlay: Config = {}
    if _names(config["network_def"]) == ["build_network"]:
        overlay = _recipe(config, network)
    overlay["preprocessing#transforms"] = transforms
    own = {at for at in _PAPERS if _names(_entry(config, at)) not in _PAPERS[at]}
    own |= {"handlers#schedule"} if "lr_scheduler" in own else set()
    return {at: value for at, value in overlay.items() if at not in own}


def _recipe(config: Mapping[str, Any], network: Mapping[str, Any]) -> Config:
    if network["_target_"] == _CLASSIFIER:
        return {f"network_def#{name}": network[name] for name in ("fusion", "scales") if name in network}
    if network["_target_"] not in RECIPES:
        return {"network_def": dict(network)}
    recipe = read_config(CONFIGS / RECIPES[network["_target_"]])
    own = {f"network_def#{name}": network.get(name, False) for name in ("probe", "full_size")}
    own |= {"fusion": network.get("fusion"), "views": config.get("views", recipe.get("views"))}
    left_out = (*TrainSettings.declared(), "scan_rule", "imitations")
    return {at: own.get(at, value) for at, value in recipe.items() if at not in left_out}


def _entry(config: Mapping[str, Any], at: str) -> Any:
    part: Any = config
    for name in at.split("#"):
        part = part.get(name) if isinstance(part, Mapping) else None
    return part


def _names(part: Any) -> list[str]:
    parts = part if isinstance(part, list) else [part]
    return [str(one.get("_target_") if isinstance(one, dict) else one).rpartition(".")[2] for one in parts]
