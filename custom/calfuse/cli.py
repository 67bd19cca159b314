"""The `calfuse` command. It runs a MONAI config, and for `list` and `predict` does so without MONAI where it can."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from calfuse import __version__
from calfuse.errors import CalfuseError, find_user_error, printable, unknown_name_error
from calfuse.settings.commands import COMMANDS, without_monai
from calfuse.settings.configs import plain_data
from calfuse.settings.ranges import PATH
from calfuse.settings.records import Setting

_SUMMARY = (
    "Find, outline and type brain tumors in MRI, and learn whether the confidence holds. For research, not diagnosis."
)
_OVERLAY = Setting(None, PATH, "A config to lay over this command's own, such as a run's config.yaml.")


def main(arguments: Sequence[str] | None = None) -> int:
    logging.raiseExceptions = False  # A reader of the output, such as `head`, may stop before the work is done.
    try:
        command, settings = _parse(sys.argv[1:] if arguments is None else arguments)
        warnings.simplefilter("ignore", FutureWarning)
        _run(command, settings)
    except KeyboardInterrupt:
        print("calfuse: Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if not (mistake := find_user_error(error)):
            raise
        print(printable(f"calfuse: {mistake}"), file=sys.stderr)
        return 2
    finally:
        _flush_output()
    return 0


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:  # Python would try again as it exits, and print a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(command: str, settings: dict[str, Any]) -> None:
    """Importing MONAI takes longer than judging a study, so it waits until a config has to be run."""
    is_plain = COMMANDS[command].wiring_hash and "overlay" not in settings and "WORLD_SIZE" not in os.environ
    chosen: Any = without_monai(command, settings) if is_plain else None
    if chosen:
        from calfuse.workflows.listing import list_studies
        from calfuse.workflows.prediction import predict_directly

        (list_studies if command == "list" else predict_directly)(chosen)
    else:
        from calfuse.workflows.launch import launch

        launch(command, settings)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CalfuseError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise unknown_name_error("command", arguments[0], COMMANDS)
    parser = _Parser(prog="calfuse", description=_SUMMARY)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        job = command.record.__doc__
        options = commands.add_parser(name, help=job, description=job, allow_abbrev=False)
        options.usage = f"calfuse {name} [--setting VALUE ...]"
        for key, setting in _flags(name).items():
            _add_flag(options, key, setting)
    known, rest = parser.parse_known_args(arguments or ["--help"])
    given = vars(known)
    name = given.pop("command")
    if rest and rest[0].startswith("-"):
        raise unknown_name_error("setting", rest[0].lstrip("-").partition("=")[0], _flags(name))
    if rest:
        raise CalfuseError(f"Unexpected {rest[0]!r}. Give it as --setting VALUE, and quote a value that has spaces.")
    # A single value may still list several, with commas.
    given = {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in given.items()}
    return name, {key: _flags(name)[key].convert(key, value) for key, value in given.items()}


def _flags(command: str) -> dict[str, Setting]:
    accepted = COMMANDS[command].accepted()
    return accepted | {"overlay": accepted.get("overlay", _OVERLAY)}


def _add_flag(options: argparse.ArgumentParser, name: str, setting: Setting) -> None:
    default = "" if setting.default in (None, "") else f" Default: {str(plain_data(setting.default)).lower()}."
    how: dict[str, Any] = {"nargs": "+", "action": "extend"} if setting.range.several else {}
    if setting.range.bare or setting.default is True:
        how = {"nargs": "?", "const": True}
    text = (setting.explanation + default).replace("%", "%%")
    options.add_argument(f"--{name}", default=argparse.SUPPRESS, metavar="VALUE", help=text, **how)
