"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import logging
import re
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse import processes
from calfuse.errors import CalfuseError, printable, unknown
from calfuse.settings import wiring
from calfuse.settings.commands import COMMANDS, accepted_settings
from calfuse.settings.inheriting import inherit, settle_automatic
from calfuse.settings.records import RECORDS
from calfuse.settings.rules import convert

_MONAIS_OWN = ("_meta_", "imports", "save_execute_config")


def initialise(command: str, workflow: ConfigWorkflow) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    parser, accepted, shipped = workflow.parser, accepted_settings(command), wiring.shipped_config(command)
    if command == "train":
        wiring.place_named_handlers(parser.get(), shipped)
    extra = {key: value for key, value in parser.get().items() if key not in (*accepted, *_MONAIS_OWN)}
    for key, value in extra.items():
        # A user's own entry is either something to run or referred to; a mistyped setting is neither.
        runs = re.search(r"""['"](\$|@|_target_)""", repr(value))
        if key not in shipped and not runs and not re.search(rf"@{re.escape(key)}\b", repr(parser.get())):
            raise unknown("setting", key, accepted)

    # A copy of an earlier release's config lacks the newer settings.
    settings = {name: convert(name, setting.default) for name, setting in COMMANDS[command].settings().items()}
    settings |= {name: convert(name, _given(parser, name)) for name in accepted if name in parser.get()}
    requested: dict[str, Any] = {name: settings[name] for name in ("device", "precision") if name in settings}
    if "device" in settings:
        device = settings["device"] = processes.choose_device(settings["device"])
        processes.start(device)
        if settings.get("precision") == "auto" and command != "compare":
            fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            settings["precision"] = "bfloat16" if fast else "float32"
    if settings["output_dir"] is None:
        if settings.get("resume"):
            raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
        name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        settings["output_dir"] = processes.gather(Path("runs", name).absolute())[0]

    changed = wiring.changes(extra, shipped)
    if command == "train" and settings["target_error"] is None:
        raise CalfuseError("target_error must be a number from 0 to 1.")
    if command == "train":
        settle_automatic(settings)
    if command == "train" and settings["folds"]:
        if parser.get("train::dataset::data") or parser.get("validate::dataset::data"):
            raise CalfuseError("folds cannot divide a data set's own `data`. Pass the list's file as dataset_dir.")
        parser["training"] = [{"_target_": "calfuse.workflows.folds.cross_validate", "chosen": "@chosen"}]
    elif command == "train" and settings["checkpoint"]:
        inherit(parser, settings, changed)
        wiring.place_named_handlers(parser.get(), shipped)
    chosen = RECORDS[command].of(settings, changed, requested, partial(wiring.written, parser))
    parser.update({**settings, "chosen": chosen})
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()
    for handler in logging.getLogger().handlers:
        handler.addFilter(_make_printable)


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
