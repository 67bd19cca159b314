"""A decoder's failure, worded for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from calfuse.errors import CalfuseError, Naming, first_line

TOO_LARGE = "needs more memory than calfuse can get"


@contextmanager
def explained() -> Iterator[None]:
    """The error's message is the cause alone, worded to follow the file's name."""
    try:
        yield
    except CalfuseError:
        raise
    except FileNotFoundError as error:
        raise CalfuseError("does not exist") from error
    except MemoryError as error:
        raise CalfuseError(TOO_LARGE) from error
    except Exception as error:  # Each decoder fails in its own way on a damaged file.
        raise CalfuseError(Naming.of(f"cannot be read: {first_line(error)}", "cannot be read")) from error
