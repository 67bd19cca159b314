"""Running the commands as a user does."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

from calfuse.cli import main

ROOT = Path(__file__).parents[1]
TINY = {"architecture": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 1, "device": "cpu"}
# A command of calfuse's, as a page of the docs shows it.
COMMAND = re.compile(r"^    ((?:calfuse (?!--help)|python -m monai\.bundle run ).*)$", re.MULTILINE)


def flags(**settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def _call(command, settings):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main([command, *flags(**settings)]), out.getvalue(), err.getvalue()


def calfuse(command, **settings):
    """What a command that must succeed printed."""
    status, out, err = _call(command, settings)
    assert status == 0, err
    return out


def refusal(command, **settings):
    """The one line that a command that must be refused printed."""
    status, _, err = _call(command, settings)
    assert status == 2
    message = err[err.index("calfuse: ") :]
    assert len(message.splitlines()) == 1
    return message


def bundle_run(run_id, file, **settings):
    return ["-m", "monai.bundle", "run", run_id, "--config_file", str(ROOT / "configs" / file), *flags(**settings)]


def python(*arguments, check=True, executable=sys.executable, **options):
    done = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
