"""The commands' settings: what they are, and the check that every config runs first."""


def check(command: str) -> None:
    """Check and convert the settings of the MONAI workflow that is being initialised."""
    from calfuse.settings.initialise import initialise  # It imports torch, which `calfuse --help` must not.

    initialise(command)
