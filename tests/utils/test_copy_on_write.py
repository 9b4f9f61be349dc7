import gc
import os
import re
from pathlib import Path

import numpy as np
import pytest

from irl_core.utils.copy_on_write import copy_for_writing, map_file

LENGTH = 1_000_000
needs_proc = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's /proc")


@pytest.fixture
def mapped_array(tmp_path):
    """`arange(3, LENGTH)`, which does not start on a page, from a file that has been deleted."""
    path = tmp_path / "array"
    np.arange(LENGTH).tofile(path)
    with path.open("rb") as file:
        array = np.frombuffer(map_file(file.fileno()), np.int64)[3:]
    path.unlink()
    return array


def measure_private_bytes(array):
    """Return the anonymous memory of the mapping that holds the start of `array`."""
    smaps = Path("/proc/self/smaps").read_text()
    for start, stop, kilobytes in re.findall(r"(?ms)^(\w+)-(\w+) .*?^Anonymous: +(\d+)", smaps):
        if int(start, 16) <= array.ctypes.data < int(stop, 16):
            return 1024 * int(kilobytes)
    raise AssertionError("no mapping holds the array")


@pytest.mark.parametrize("is_mapped", [True, False])
def test_copies_of_copies_keep_earlier_writes_and_are_independent(mapped_array, is_mapped):
    rng = np.random.default_rng(0)
    history = [(mapped_array if is_mapped else mapped_array.copy(), mapped_array.copy())]
    for start in [0, len(mapped_array) - 1, *rng.integers(LENGTH // 2, size=4)]:
        array, expected = history[-1]
        stop = min(start + rng.integers(1, 3000), len(array))
        array = copy_for_writing(array, np.array([start, 7]), np.array([stop, 7]))
        expected = expected.copy()
        array[start:stop] = expected[start:stop] = -len(history)
        history.append((array, expected))
    for array, expected in history:
        np.testing.assert_array_equal(array, expected)


@needs_proc
def test_copy_takes_memory_only_for_written_pages(mapped_array):
    array = copy_for_writing(mapped_array, np.array([5000]), np.array([5001]))
    array[5000] = 0
    assert array.sum() == mapped_array.sum() - mapped_array[5000]
    assert 0 < measure_private_bytes(array) < array.nbytes / 20


@needs_proc
def test_copies_share_one_descriptor_which_is_closed_with_the_last(tmp_path):
    path = tmp_path / "array"
    np.arange(LENGTH).tofile(path)

    def count_descriptors():
        return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()].count(str(path))

    with path.open("rb") as file:
        arrays = [np.frombuffer(map_file(file.fileno()), np.int64)]
    arrays += [copy_for_writing(arrays[0], np.array([0]), np.array([1])) for _ in range(5)]
    assert count_descriptors() == 1
    arrays.clear()
    gc.collect()
    assert count_descriptors() == 0
