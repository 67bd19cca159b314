"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import logging
import re
from collections import UserString
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse import processes
from calfuse.errors import CalfuseError, unknown_name_error
from calfuse.inference import devices, parts
from calfuse.inference.description import Description
from calfuse.inference.onnx_network import check_onnx_device
from calfuse.locations import find_checkpoint
from calfuse.runs.checkpoint import read_description
from calfuse.runs.folder import CONFIG, kept_from
from calfuse.settings.commands import AUTOMATIC, COMMANDS, Command, start_logging, with_output_dir
from calfuse.settings.configs import as_typed, escaped, merged, unquoted
from calfuse.settings.fine_tuning import RECIPES, inherited
from calfuse.settings.records import DeviceSettings, InferenceSettings, Setting, Settings, TrainSettings

# MONAI or calfuse reads these, though nothing in the config need refer to them.
_READ_BY_NAME = ("_meta_", "imports", "save_execute_config", "finalize", "bundle_root", "chosen", "scan_rule")
# The stored config has these as they were asked for, so that it also runs on another machine.
_BY_MACHINE = ("device", "precision", "num_workers")
_MAX_WORKERS = 8
_NOT_ARGUMENTS = ("_desc_", "_requires_", "_disabled_")


def initialise(name: str, workflow: ConfigWorkflow) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    parser, command = workflow.parser, COMMANDS[name]
    parser["initialize#0"].pop("workflow", None)  # It is no part of the config.
    start_logging(configured=bool(logging.getLogger().handlers))
    _check_names(command, parser.get())
    chosen = asked = _read(command, parser)
    if isinstance(chosen, DeviceSettings):
        chosen = _on_device(chosen)
    chosen = with_output_dir(name, chosen)
    if isinstance(chosen, TrainSettings):
        chosen = _for_training(chosen, parser)
    settings = {**chosen.settings, **chosen.passed_on}
    as_asked = {key: value for key, value in {**asked.settings, **asked.passed_on}.items() if key in _BY_MACHINE}
    chosen = replace(chosen, config=command.as_stored(parser.get(), settings | as_asked))
    parser.update({key: escaped(value) for key, value in settings.items()} | {"chosen": chosen})
    if isinstance(chosen, TrainSettings) and chosen.folds:
        parser["training"] = [{"_target_": "calfuse.workflows.folds.cross_validate", "chosen": "@chosen"}]
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()


def _check_names(command: Command, config: dict[str, Any]) -> None:
    """An entry is a setting, something to run, or referred to. A mistyped setting is none of those."""
    text = repr(config)
    for key, value in command.wiring(config).items():
        runs = re.search(r"""['"](\$|@|_target_)""", repr(value))
        if key not in _READ_BY_NAME and not runs and not re.search(rf"@{re.escape(key)}\b", text):
            raise unknown_name_error("setting", key, command.accepted())
    handlers = config.get("handlers", {}) if command.record is TrainSettings and "@handlers" not in text else {}
    if unused := [name for name, one in handlers.items() if one not in config["train"]["handlers"]]:
        raise CalfuseError(f"This config never runs handlers#{unused[0]}. Lay your changes over today's train.yaml.")


def _read(command: Command, parser: ConfigParser) -> Settings:
    own = command.record.declared()
    given = {name: one.default for name, one in own.items()}
    given |= {name: _given(parser, name, one) for name, one in command.accepted().items() if name in parser.get()}
    passed_on = {name: given.pop(name) for name in list(given) if name not in own}
    return command.record(config={}, written=partial(written, parser), passed_on=passed_on, **given)


def _given(parser: ConfigParser, name: str, setting: Setting) -> Any:
    """A setting as the user meant it: the text that they typed, or the result of their expression."""
    value = parser.get()[name]
    is_expression = isinstance(value, str) and value.startswith(("$", "@")) and not Path(value[:255]).exists()
    if not is_expression or setting.range.literal:
        return setting.convert(name, unquoted(value) or as_typed(value))
    try:
        result = parser.get_parsed_content(name)
    except Exception as error:  # The expression is the user's, and may raise anything.
        raise CalfuseError(
            f"{name} is {value!r}, which MONAI reads as an expression, and it failed. If it is a path, start it with ./"
        ) from error
    return setting.convert(name, result)


def _on_device(chosen: DeviceSettings) -> Settings:
    needs_cpu = isinstance(chosen, InferenceSettings) and chosen.runtime == "onnx"
    if needs_cpu:
        check_onnx_device(chosen.device)
    device = devices.choose_device("cpu" if needs_cpu else chosen.device)
    devices.start(device)
    if isinstance(chosen, TrainSettings) and device.type == "cpu":
        devices.keep_freed_memory()
    if isinstance(chosen, TrainSettings) and chosen.num_workers == "auto":
        spare_cores = processes.cores() // processes.count() - 1
        chosen = replace(chosen, num_workers=max(0, min(_MAX_WORKERS, spare_cores)) if device.type == "cuda" else 0)
    if isinstance(chosen, TrainSettings | InferenceSettings):
        chosen = replace(chosen, precision=devices.choose_precision(chosen.precision, device))
    return replace(chosen, device=device)


def _for_training(chosen: TrainSettings, parser: ConfigParser) -> TrainSettings:
    parent = read_description(find_checkpoint(chosen.checkpoint)) if chosen.checkpoint else None
    if chosen.resume and (chosen.output_dir / CONFIG).exists():
        kept = kept_from(chosen.output_dir / CONFIG, chosen.settings)
        parser.set(merged(parser.get(), kept))
        chosen = replace(chosen, **{name: value for name, value in kept.items() if name in chosen.settings})
    automatic = AUTOMATIC | {"attention": "sampled" if chosen.device.type == "cpu" else "exact"}
    recipe = parent.recipe if parent else {}
    left = [name for name in automatic if getattr(chosen, name) == "auto"]
    chosen = replace(chosen, **{name: recipe.get(name, automatic[name]) for name in left})
    if chosen.folds and (parser.get("train::dataset::data") or parser.get("validate::dataset::data")):
        raise CalfuseError("folds cannot divide a data set's own `data`. Pass the list's file as dataset_dir.")
    return _inherit(chosen, parent, parser) if parent and not chosen.folds else chosen


def _inherit(chosen: TrainSettings, parent: Description, parser: ConfigParser) -> TrainSettings:
    if not chosen.trust_code:
        parts.refuse_untrusted([parent.network, parent.transforms])
    for name in ("architecture", "image_size"):
        if (given := getattr(chosen, name)) not in (TrainSettings.declared()[name].default, getattr(parent, name)):
            raise CalfuseError(f"{name} is {given}, but the checkpoint's is {getattr(parent, name)}. Leave it unset.")
    parser.set(merged(parser.get(), inherited(parser.get(), parent.network, parent.transforms)))
    chosen = replace(chosen, architecture=parent.architecture, image_size=parent.image_size, pretrained=False)
    if parent.network["_target_"] in RECIPES:
        return replace(chosen, use_masks=True, two_maps=parent.network.get("two_maps", False))
    return chosen


def written(parser: ConfigParser, at: str) -> Any:
    """An entry with its references and expressions filled in, and its components left unbuilt. None if it is absent.

    `pretrained` becomes false, since the checkpoint will hold the weights.
    """
    value = parser.get(at)
    if isinstance(value, dict):
        if "_disabled_" in value and str(written(parser, f"{at}::_disabled_")).lower() == "true":
            return None
        names = [name for name in value if name not in _NOT_ARGUMENTS]
        return {name: False if name == "pretrained" else written(parser, f"{at}::{name}") for name in names}
    if isinstance(value, list):
        items = [(item, written(parser, f"{at}::{position}")) for position, item in enumerate(value)]
        return [filled for item, filled in items if filled is not None or item is None]
    if isinstance(value, str) and value.startswith("@"):
        return written(parser, value[1:])
    return _plain(parser.get_parsed_content(at) if isinstance(value, str) and value.startswith("$") else value, at)


def _plain(value: Any, at: str) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item, at) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item, at) for name, item in value.items()}
    if isinstance(value, str | UserString | Path):
        return as_typed(str(value))
    if value is None or isinstance(value, int | float):
        return value
    raise CalfuseError(
        f"{as_typed(at)} is a {type(value).__name__}, which a checkpoint cannot describe. "
        "Write it as a `_target_` with its arguments, and not as an expression."
    )
