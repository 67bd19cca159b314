"""The one error that a user's mistake raises."""


class CalfuseError(ValueError):
    """A mistake that the user can mend. The message names the file or setting, the cause and the remedy."""


def users_mistake(error: BaseException | None) -> CalfuseError | None:
    """Find a `CalfuseError` under the layers that MONAI's config parser wraps around it."""
    while error is not None and not isinstance(error, CalfuseError):
        error = error.__cause__
    return error


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
