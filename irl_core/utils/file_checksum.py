"""A checksum at the end of a large file, which is verified several times as fast as a CRC-32."""

import os
from pathlib import Path
from typing import BinaryIO

import xxhash

_BLOCK_BYTES = 1 << 18  # these stay in the CPU cache until they are hashed
_CHECKSUM_BYTES = 8


def append_checksum(path: Path) -> None:
    """Append the checksum of the file's content to it. Raises OSError."""
    with path.open("r+b") as file:
        checksum = _compute_checksum(file, os.fstat(file.fileno()).st_size)
        file.write(checksum)


def has_valid_checksum(path: Path) -> bool:
    """Return whether the file is readable, and as `append_checksum` left it."""
    try:
        with path.open("rb") as file:
            byte_count = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            return _compute_checksum(file, byte_count) == file.read()
    except OSError:
        return False


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Return the XXH3 digest of the next `byte_count` bytes."""
    checksum = xxhash.xxh3_64()
    for start in range(0, byte_count, _BLOCK_BYTES):
        checksum.update(file.read(min(_BLOCK_BYTES, byte_count - start)))
    return checksum.digest()
