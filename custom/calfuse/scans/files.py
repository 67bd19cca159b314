"""Writing a file whole or not at all, and one process at a time."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from calfuse.errors import CalfuseError


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once all of it is on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CalfuseError(f"Cannot write {path}: {error.strerror}. Any earlier version of it is intact.") from error


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_file(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    """A file name that is not valid Unicode must not cost the user the whole result."""
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, a held lock raises `filelock.Timeout`. A file system with no locks goes without."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path).acquire(blocking=wait))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
