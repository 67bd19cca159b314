"""The one error that a user's mistake raises."""

import errno


class CalfuseError(ValueError):
    """A mistake that the user can mend. The message names the file or setting, the cause and the remedy."""


def users_mistake(error: BaseException | None) -> CalfuseError | None:
    """Find a `CalfuseError`, or a disk that refuses a library, under the layers that MONAI wraps around it."""
    while error is not None and not isinstance(error, CalfuseError):
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EFBIG):
            return CalfuseError(f"Cannot use {error.filename or 'the disk'}: {error.strerror}.")
        error = error.__cause__
    return error


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
