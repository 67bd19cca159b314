"""The commands' settings: what they are, and the check that every config runs first."""

import inspect

from calfuse.errors import CalfuseError


def check(command: str) -> None:
    """Check and convert the settings of the MONAI workflow that is being initialised.

    MONAI hands a config neither its own text nor its parser. Without them an overlay's network could not be written
    into the checkpoint, nor a mistyped setting refused, so the workflow is taken from among the callers.
    """
    from monai.bundle import ConfigWorkflow  # These import torch, which `calfuse --help` must not.

    from calfuse.settings.initialise import initialise

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), ConfigWorkflow):
        frame = frame.f_back
    if frame is None:
        raise CalfuseError("Run this config with `python -m monai.bundle run` or monai.bundle.ConfigWorkflow.")
    initialise(command, frame.f_locals["self"])
