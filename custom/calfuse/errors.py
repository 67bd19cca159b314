"""The one error that a user's mistake raises."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

TOO_LARGE = "needs more memory than calfuse can get"
_FULL_INSTALL = ("torch", "monai", "ignite", "timm", "sklearn", "onnx")


class CalfuseError(ValueError):
    """A mistake that the user can mend. The message names the file or setting, the cause and the remedy."""


class IdentifyingText(str):
    """A message that quotes a file's name or content. `anonymous` says the same without."""

    anonymous: str

    @classmethod
    def of(cls, full: str, anonymous: str) -> "IdentifyingText":
        text = cls(full)
        text.anonymous = anonymous
        return text

    def __str__(self) -> str:
        return self  # So that it is still itself as an error's text.


def anonymous(text: str) -> str:
    return text.anonymous if isinstance(text, IdentifyingText) else text


def find_user_error(error: BaseException | None) -> CalfuseError | None:
    """Find a `CalfuseError`, a full disk or a missing framework, under the layers that MONAI wraps around it."""
    while error is not None and not isinstance(error, CalfuseError):
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EFBIG):
            return CalfuseError(f"Cannot use {error.filename or 'the disk'}: {error.strerror}.")
        if isinstance(error, ModuleNotFoundError) and error.name in _FULL_INSTALL:
            return CalfuseError(
                f"This needs {error.name}, which the install for prediction leaves out. "
                "Run `pip install .` in calfuse's folder."
            )
        error = error.__cause__
    return error


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch, ITK and ONNX Runtime each raise an error of their own wording."""
    if error is None:
        return False
    from_library = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    worded = from_library and re.search(r"(?i)allocat|bad_alloc|out of memory", str(error))
    return isinstance(error, MemoryError) or bool(worded) or is_out_of_memory(error.__cause__)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def printable(text: str) -> str:
    """With each control character but the line break spelled out, so that a file's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> CalfuseError:
    usual = {"lr": "learning_rate", "max_epochs": "epochs", "model": "checkpoint"}.get(name, name.lower())
    close = difflib.get_close_matches(usual, list(known), 1, 0.5)
    advice = f"Did you mean {close[0]}?" if close else "See --help for the list."
    return CalfuseError(f"Unknown {kind} {name!r}. {advice}")


@contextmanager
def explain_read_errors() -> Iterator[None]:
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
        raise CalfuseError(IdentifyingText.of(f"cannot be read: {first_line(error)}", "cannot be read")) from error


@contextmanager
def explained(before: str, after: str = "") -> Iterator[None]:
    """Put the file or the line before a cause that does not name it."""
    try:
        yield
    except CalfuseError as error:
        raise CalfuseError(f"{before} {error}{after}") from error
