"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import copy
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse.errors import CalfuseError, unknown_name_error
from calfuse.inference import devices, parts
from calfuse.locations import CONFIGS
from calfuse.runs.checkpoint import read_description
from calfuse.runs.paths import find_checkpoint
from calfuse.settings import wiring
from calfuse.settings.base import Settings, escaped
from calfuse.settings.commands import AUTOMATIC, COMMANDS, Command, keep_logs_printable, with_output_dir
from calfuse.settings.records import DeviceSettings, InferenceSettings, TrainSettings

_MONAIS_OWN = ("_meta_", "imports", "save_execute_config")

# The overlay whose loss and augmentation go with each network.
_RECIPES = {"calfuse.networks.build_locator": "locate.yaml", "calfuse.networks.Outliner": "outline.yaml"}


def initialise(name: str, workflow: ConfigWorkflow) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    parser, shipped = workflow.parser, wiring.shipped_config(name)
    parser["initialize#0"].pop("workflow", None)  # It is no change of the user's.
    if name == "train":
        wiring.place_named_handlers(parser.get(), shipped)
    chosen = _read(COMMANDS[name], parser, shipped)
    if isinstance(chosen, DeviceSettings):
        chosen = _on_device(chosen)
    chosen = with_output_dir(name, chosen)
    if isinstance(chosen, TrainSettings):
        chosen = _for_training(settle_automatic(chosen), parser)
        wiring.place_named_handlers(parser.get(), shipped)
    settings = {key: escaped(value) for key, value in {**chosen.settings, **chosen.passed_on}.items()}
    parser.update({**settings, "chosen": chosen})
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()
    keep_logs_printable()


def _read(command: Command, parser: ConfigParser, shipped: dict[str, Any]) -> Settings:
    config, accepted, own = parser.get(), command.accepted(), command.record.declared()
    # No wiring refers to `classes`, so a config may leave it out.
    config.update({name: own[name].default for name in own.keys() & {"classes"} - config.keys()})
    if lacking := [name for name in own if name not in config]:
        raise CalfuseError(
            f"This config lacks {lacking[0]}, as a copy from an earlier release does. Keep only your changes in it, "
            f"and lay it over {command.file} with --overlay."
        )
    extra = {key: value for key, value in config.items() if key not in (*accepted, *_MONAIS_OWN)}
    for key, value in extra.items():
        # A user's own entry is either something to run or referred to; a mistyped setting is neither.
        runs = re.search(r"""['"](\$|@|_target_)""", repr(value))
        if key not in shipped and not runs and not re.search(rf"@{re.escape(key)}\b", repr(config)):
            raise unknown_name_error("setting", key, accepted)
    given = {name: setting.convert(name, _given(parser, name)) for name, setting in accepted.items() if name in config}
    return command.record(
        wiring=wiring.changes(extra, shipped),
        requested={name: given[name] for name in ("device", "precision") if name in given},
        passed_on={name: value for name, value in given.items() if name not in own},
        written=partial(wiring.written, parser),
        **{name: given[name] for name in own},
    )


def _on_device(chosen: DeviceSettings) -> Settings:
    needs_cpu = isinstance(chosen, InferenceSettings) and chosen.runtime == "onnx" and chosen.device == "auto"
    device = devices.choose_device("cpu" if needs_cpu else chosen.device)
    devices.start(device)
    if isinstance(chosen, TrainSettings) and device.type == "cpu":
        devices.keep_freed_memory()
    if isinstance(chosen, TrainSettings) and chosen.attention == "auto":
        chosen = replace(chosen, attention="sampled" if device.type == "cpu" else "exact")
    if isinstance(chosen, TrainSettings | InferenceSettings):
        chosen = replace(chosen, precision=devices.choose_precision(chosen.precision, device))
    return replace(chosen, device=device)


def _for_training(chosen: TrainSettings, parser: ConfigParser) -> TrainSettings:
    if not chosen.folds:
        return inherit(parser, chosen) if chosen.checkpoint else chosen
    if parser.get("train::dataset::data") or parser.get("validate::dataset::data"):
        raise CalfuseError("folds cannot divide a data set's own `data`. Pass the list's file as dataset_dir.")
    parser["training"] = [{"_target_": "calfuse.workflows.folds.cross_validate", "chosen": "@chosen"}]
    return chosen


def _given(parser: ConfigParser, name: str) -> Any:
    """A setting as the user meant it: the text that they typed, or the result of their expression."""
    value = parser.get()[name]
    if isinstance(value, str) and value.startswith(("$", "@")) and not Path(value).exists():
        try:
            return parser.get_parsed_content(name)
        except Exception as error:  # The expression is the user's, and may raise anything.
            raise CalfuseError(
                f"{name} is {value!r}, which MONAI reads as an expression, and it failed. "
                "If it is a path, start it with ./"
            ) from error
    return wiring.as_typed(value)


def settle_automatic(chosen: TrainSettings) -> TrainSettings:
    recipe = read_description(find_checkpoint(chosen.checkpoint)).recipe if chosen.checkpoint else {}
    left = [name for name in AUTOMATIC if getattr(chosen, name) == "auto"]
    return replace(chosen, **{name: recipe.get(name, AUTOMATIC[name]) for name in left})


def inherit(parser: ConfigParser, chosen: TrainSettings) -> TrainSettings:
    """The network and its size, and whatever wiring the user left as it was, become the checkpoint's."""
    parent, defaults = read_description(find_checkpoint(chosen.checkpoint)), COMMANDS["train"].defaults()
    if not chosen.trust_code:
        parts.refuse_untrusted([parent.network, parent.transforms])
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
