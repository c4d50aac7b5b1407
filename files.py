"""Atomic file writes."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

# 25 seconds in total, in which a virus scanner can read a checkpoint of 200 MB.
RENAME_RETRY_DELAYS = tuple(0.05 * 2**attempt for attempt in range(9))


class RenameDeniedError(PermissionError):
    """A file could be written, but not renamed to its destination."""


def rename_with_retry(source: Path, destination: Path) -> None:
    """Windows denies a rename while another process has either file open."""
    for delay in RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay)
    try:
        source.replace(destination)
    except PermissionError as error:
        raise RenameDeniedError(error.errno, error.strerror, str(destination)) from error


def write_atomically(path: Path, data: bytes, temp_directory: Path | None = None) -> None:
    """Write `data` to a temporary file and rename it to `path`.

    `temp_directory` defaults to the directory of `path` and must be on the same file system.
    """
    temp_path = (temp_directory or path.parent) / f"{uuid.uuid4().hex}.partial"
    try:
        with temp_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        rename_with_retry(temp_path, path)
    finally:
        # A file that cannot be renamed cannot be deleted either.
        with suppress(OSError):
            temp_path.unlink()
