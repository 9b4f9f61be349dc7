"""Atomic, durable file replacement: a reader sees either the old content or all of the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from irl_core.errors import InputError

_TEMPORARY_SUFFIX = ".draft"

# Matches the temporary files that a killed process leaves behind.
TEMPORARY_FILE_PATTERN = f".*{_TEMPORARY_SUFFIX}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` unless the block raises.

    Missing parent directories are created. On an exception, the temporary file is deleted.

    Raises:
        InputError: An `OSError` occurred here or in the block.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
            _sync_directory(path.parent)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: can't be written ({error.strerror or error})") from error


def _sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, on the platforms that support it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
