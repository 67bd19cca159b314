"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import logging
import re
import secrets
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse import processes
from calfuse.errors import CalfuseError, printable, unknown
from calfuse.settings import wiring
from calfuse.settings.chosen import Chosen, protected
from calfuse.settings.commands import COMMANDS, Command
from calfuse.settings.inheriting import inherit, settle_automatic
from calfuse.settings.records import Judging, OnDevice, Predicting, Training

_MONAIS_OWN = ("_meta_", "imports", "save_execute_config")


def initialise(name: str, workflow: ConfigWorkflow) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    parser, shipped = workflow.parser, wiring.shipped_config(name)
    if name == "train":
        wiring.place_named_handlers(parser.get(), shipped)
    chosen = _read(COMMANDS[name], parser, shipped)
    if isinstance(chosen, OnDevice):
        chosen = _on_device(chosen)
    if chosen.output_dir is None:
        if isinstance(chosen, Training | Predicting) and chosen.resume:
            raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
        folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        chosen = replace(chosen, output_dir=processes.gather(folder.absolute())[0])
    if isinstance(chosen, Training):
        chosen = _for_training(settle_automatic(chosen), parser)
        wiring.place_named_handlers(parser.get(), shipped)
    settings = {key: protected(value) for key, value in {**chosen.settings, **chosen.passed_on}.items()}
    parser.update({**settings, "chosen": chosen})
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()
    for handler in logging.getLogger().handlers:
        handler.addFilter(_make_printable)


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
    device = processes.choose_device(chosen.device)
    processes.start(device)
    if isinstance(chosen, Training | Judging) and chosen.precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        chosen = replace(chosen, precision="bfloat16" if fast else "float32")
    return replace(chosen, device=device)


def _for_training(chosen: Training, parser: ConfigParser) -> Training:
    if not chosen.folds:
        return inherit(parser, chosen) if chosen.checkpoint else chosen
    if parser.get("train::dataset::data") or parser.get("validate::dataset::data"):
        raise CalfuseError("folds cannot divide a data set's own `data`. Pass the list's file as dataset_dir.")
    parser["training"] = [{"_target_": "calfuse.workflows.folds.cross_validate", "chosen": "@chosen"}]
    return chosen


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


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
