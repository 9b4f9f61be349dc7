"""The allocator's settings, each in a new process, since they can't be undone."""

import os
import platform
import subprocess
import sys

import pytest

from irl_core.utils import memory

# Once a large block has been freed, glibc's default is to retain later ones of that size.
_SCRIPT = """
import mmap, runpy, sys
def read_resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 20
runpy.run_path(sys.argv[1])["configure_allocator"]()
bytearray(20 << 20)
before = read_resident_mb()
bytearray(16 << 20)
print(read_resident_mb() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")
@pytest.mark.parametrize(
    ("variables", "is_retained"), [({}, False), ({"MALLOC_ARENA_MAX": "4"}, True)]
)
def test_a_freed_array_is_unmapped_unless_the_environment_tunes_the_allocator(
    variables, is_retained
):
    command = [sys.executable, "-c", _SCRIPT, memory.__file__]
    environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    retained_mb = int(subprocess.check_output(command, env=environment | variables))
    assert (retained_mb > 8) == is_retained
