"""Hashes that are equal across processes and platforms.

Models and stores hold these values, so a change to any algorithm here is a format change.
"""

import hashlib

import numpy as np

from irl_core.utils.arrays import Array, Ints

_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ divided by the golden ratio


def hash_text(text: str) -> int:
    """Return the BLAKE2b hash of `text` as a signed 64-bit integer, or 0 if `text` is empty."""
    if not text:
        return 0
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def compute_digest(*values: object) -> str:
    """Return 24 hex digits of the SHA-256 of `repr(values)`, which must describe them fully."""
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:24]


def find_keys(table_keys: Ints, query_keys: Ints) -> Ints:
    """Return the index of each of `query_keys` in the non-empty `table_keys`, or -1 if absent."""
    order = np.argsort(table_keys)
    sorted_indices = table_keys[order].searchsorted(query_keys)
    indices = order[np.minimum(sorted_indices, len(table_keys) - 1)]
    return np.where(table_keys[indices] == query_keys, indices, -1)


def hash_rows(*columns: Array | int) -> Ints:
    """Return a 64-bit multiply-xorshift hash of each row of the broadcast integer `columns`."""
    hashes = np.zeros(np.broadcast_shapes(*map(np.shape, columns)), np.uint64)
    for column in columns:
        hashes += np.asarray(column).astype(np.uint64) + np.uint64(1)
        for _ in range(2):
            hashes *= _FIBONACCI_MULTIPLIER
            hashes ^= hashes >> np.uint64(31)
    return hashes.view(np.int64)
