"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse import devices
from calfuse.errors import CalfuseError, unknown
from calfuse.settings import wiring
from calfuse.settings.chosen import Chosen, protected
from calfuse.settings.commands import COMMANDS, Command
from calfuse.settings.inheriting import inherit, settle_automatic
from calfuse.settings.records import Judging, OnDevice, Training
from calfuse.settings.starting import keep_logs_printable, with_output_dir

_MONAIS_OWN = ("_meta_", "imports", "save_execute_config")


def initialise(name: str, workflow: ConfigWorkflow) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    parser, shipped = workflow.parser, wiring.shipped_config(name)
    if name == "train":
        wiring.place_named_handlers(parser.get(), shipped)
    chosen = _read(COMMANDS[name], parser, shipped)
    if isinstance(chosen, OnDevice):
        chosen = _on_device(chosen)
    chosen = with_output_dir(name, chosen)
    if isinstance(chosen, Training):
        chosen = _for_training(settle_automatic(chosen), parser)
        wiring.place_named_handlers(parser.get(), shipped)
    settings = {key: protected(value) for key, value in {**chosen.settings, **chosen.passed_on}.items()}
    parser.update({**settings, "chosen": chosen})
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()
    keep_logs_printable()


def _read(command: Command, parser: ConfigParser, shipped: dict[str, Any]) -> Chosen:
    config, accepted, own = parser.get(), command.accepted(), command.record.declared()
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
            raise unknown("setting", key, accepted)
    given = {name: setting.convert(name, _given(parser, name)) for name, setting in accepted.items() if name in config}
    return command.record(
        wiring=wiring.changes(extra, shipped),
        requested={name: given[name] for name in ("device", "precision") if name in given},
        passed_on={name: value for name, value in given.items() if name not in own},
        written=partial(wiring.written, parser),
        **{name: given[name] for name in own},
    )


def _on_device(chosen: OnDevice) -> Chosen:
    device = devices.choose_device(chosen.device)
    devices.start(device)
    if isinstance(chosen, Training) and device.type == "cpu":
        devices.keep_freed_memory()
    if isinstance(chosen, Training | Judging):
        chosen = replace(chosen, precision=devices.choose_precision(chosen.precision, device))
    return replace(chosen, device=device)


def _for_training(chosen: Training, parser: ConfigParser) -> Training:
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
