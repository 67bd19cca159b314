"""Checking the settings inside a running MONAI workflow, which would accept any name and any value."""

import inspect
import re
import secrets
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
import yaml
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow

from calfuse import processes
from calfuse.errors import CalfuseError, users_mistake
from calfuse.settings.chosen import Chosen, differences
from calfuse.settings.commands import COMMANDS, accepted_settings
from calfuse.settings.rules import convert, unknown

_MONAIS_OWN = ("_meta_", "imports", "save_execute_config")


def initialise(command: str) -> None:
    """Refuse mistakes, put converted values back into the config, and ready the process. It writes no file."""
    if _run_by_monai():
        sys.excepthook = _one_line_for_mistakes
    workflow = _calling_workflow()
    parser = workflow.parser
    accepted = accepted_settings(command)
    shipped = _shipped_config(command)
    extra = {key: value for key, value in parser.get().items() if key not in (*accepted, *_MONAIS_OWN)}
    for key, value in extra.items():
        # A user's own entry is either something to run or referred to; a mistyped setting is neither.
        runs = isinstance(value, list | dict) and re.search(r"""['"](\$|@|_target_)""", repr(value))
        if key not in shipped and not runs and not re.search(rf"@{re.escape(key)}\b", repr(parser.get())):
            raise unknown("setting", key, accepted)

    settings = {name: convert(name, _given(parser, name)) for name in accepted if name in parser.get()}
    if "device" in COMMANDS[command].settings():
        device = settings["device"] = processes.choose_device(settings["device"])
        processes.start(device)
        if settings.get("precision") == "auto":
            fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            settings["precision"] = "bfloat16" if fast else "float32"
    if settings["output_dir"] is None:
        if settings.get("resume"):
            raise CalfuseError("resume needs output_dir: name the folder of the run to continue.")
        name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        settings["output_dir"] = processes.gather(Path("runs", name).absolute())[0]

    changed = [differences(value, shipped.get(key), key) for key, value in extra.items()]
    wiring = {at: value for part in changed for at, value in part.items() if at not in ("bundle_root", "chosen")}
    parser.update({**settings, "chosen": Chosen(settings, wiring)})
    if parser.get("bundle_root") == ".":
        parser["bundle_root"] = workflow.config_root_path.absolute().parent
    parser.parse()


def _shipped_config(command: str) -> dict[str, Any]:
    """As MONAI holds it once parsed, with `@a#b` rewritten to `@a::b`."""
    parser = ConfigParser(yaml.safe_load(COMMANDS[command].config.read_bytes()))
    parser.resolve_macro_and_relative_ids()
    return parser.get()


def _calling_workflow() -> ConfigWorkflow:
    """MONAI gives a config no handle on its own parser, so find the workflow among the callers."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise CalfuseError("Run this config with `python -m monai.bundle run` or monai.bundle.ConfigWorkflow.")


def _given(parser: ConfigParser, name: str) -> Any:
    """A setting as the user meant it: the text that they typed, or the result of their expression."""
    value = parser.get()[name]
    if _run_by_monai() and name not in ("class_map", "seeds", "architectures"):
        # The command line reads `a#b` as `a`, and `a,b` as a tuple.
        words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
        typed = [text for flag, text in zip(words, words[1:], strict=False) if flag.replace("-", "_") == f"__{name}"]
        if typed and DefaultParseValue(typed[-1]) == value:
            value = typed[-1]
    if isinstance(value, str) and value.startswith(("$", "@")) and not Path(value).exists():
        try:
            return parser.get_parsed_content(name)
        except Exception as error:  # The expression is the user's, and may raise anything.
            raise CalfuseError(
                f"{name} is {value!r}, which MONAI reads as an expression, and it failed. "
                "If it is a path, start it with ./"
            ) from error
    return value


def _run_by_monai() -> bool:
    return getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle"


def _one_line_for_mistakes(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if mistake := users_mistake(error):
        print(f"calfuse: {mistake}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)
