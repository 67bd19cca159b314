"""The commands' settings: what they are, and the check that every config runs first."""

import inspect
from typing import Any

from calfuse.errors import CalfuseError


def check(command: str, workflow: Any = None) -> None:
    """Check and convert the settings in the parser of a MONAI `ConfigWorkflow`. `calfuse` hands its workflow over."""
    from calfuse.workflows.initialise import initialise  # It imports torch, which `calfuse --help` must not.

    initialise(command, workflow or _calling_workflow())


def _calling_workflow() -> Any:
    """A config can refer only to its built parts. Its own text and the command line's overrides lie with its caller."""
    from monai.bundle import ConfigWorkflow

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), ConfigWorkflow):
        frame = frame.f_back
    if frame is None:
        raise CalfuseError("Run this config with `python -m monai.bundle run` or monai.bundle.ConfigWorkflow.")
    return frame.f_locals["self"]
