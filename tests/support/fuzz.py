"""Reads corrupted copies of the sample files: `python -m tests.support.fuzz FIRST_SEED COUNT`."""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import read_trips
from irl_core.tables.ingest_stats import IngestStats
from tests.support.sample_files import SAMPLE_FILES
from tests.support.trip_files import write_file

TOKENS = [*'",;\n\r[]{}()<>&:-.\\\0 é٣', "1e999", "nan", "null", "9" * 30, "[]", "{}", "0", "true"]
LINE_BASED_SUFFIXES = (".csv", ".tsv", ".jsonl")
HEADER_BYTES = 150
TIMEOUT_SECONDS = 10


def corrupt_bytes(data, rng):
    """Return `data` after random insertions and replacements, half of them near its start."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5, 20])):
        offset = rng.randrange(min(len(data), rng.choice([HEADER_BYTES, len(data)])) + 1)
        copy_offset = rng.randrange(len(data) + 1)
        replacement = rng.choice(
            [rng.choice(TOKENS).encode(), rng.randbytes(1), data[copy_offset : copy_offset + 30]]
        )
        removed_count = rng.choice([0, 1, len(replacement), len(replacement), 9])
        data[offset : offset + removed_count] = replacement
    return bytes(data)


def run_fuzzer(directory, seeds):
    """Return the counts of "read" and "refused". Any other outcome is a fault, with its seed."""
    outcomes = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        name = rng.choice(list(SAMPLE_FILES))
        content, options = SAMPLE_FILES[name]
        if isinstance(content, str):
            content = content.encode()
            if name.endswith(LINE_BASED_SUFFIXES):
                content = b"".join(content.splitlines(keepends=True)[: rng.randint(2, 9)])
        path = write_file(directory, name, corrupt_bytes(content, rng))
        start_time = time.monotonic()
        outcome = _read_corrupted_file(path, options)
        if time.monotonic() - start_time > TIMEOUT_SECONDS:
            outcome = "timeout"
        if outcome not in ("read", "refused"):
            outcome = f"seed {seed}, {name}: {outcome}"
        outcomes[outcome] += 1
    return outcomes


def _read_corrupted_file(path, options):
    try:
        for batch in read_trips([path], ReadOptions(**options), IngestStats()):
            assert np.diff(batch.fix_offsets).min() > 0
            assert np.abs(batch.fixes.lat).max() <= 90
            assert np.abs(batch.fixes.lon).max() <= 180
    except InputError as error:
        # A wrapped Polars error means that a reader lacks a check.
        is_polars_error = type(error.__cause__).__module__.startswith(("polars", "pyo3"))
        return str(error) if is_polars_error else "refused"
    except Exception as error:
        return f"{error!r:.200}"
    return "read"


if __name__ == "__main__":
    first_seed, seed_count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as temporary_directory:
        seeds = range(first_seed, first_seed + seed_count)
        for outcome, count in run_fuzzer(Path(temporary_directory), seeds).items():
            print(count, outcome)
