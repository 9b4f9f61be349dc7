"""The disk cache of kernels, in new processes with restricted directories.

A directory is made unwritable by putting a regular file at its path, which also works for root.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import irl_core

COMPILE_MESSAGE = "Compiling numerical kernels"
PROGRAM = """
import sys

sys.prefix = sys.argv[1]  # relocates PRECOMPILED_DIRECTORY
from irl_core.utils.jit import compile_kernel

@compile_kernel
def add_one(value):
    return value + 1

@compile_kernel
def add_two(value):
    return value + 2

assert add_two(add_one(1)) == 4
"""
CALLER_PROGRAM = """
import sys

from library import add_one
import numba

assert "numba.np.linalg" not in sys.modules  # loading a kernel imports no implementations
assert numba.njit(lambda value: 2 * add_one(value))(1) == 4
"""


@pytest.fixture
def installation(tmp_path):
    """A program whose `__pycache__` and home directory are unwritable."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    return tmp_path


def count_compile_messages(installation, **variables):
    """Run the program with the environment `variables`, and count its compilation notices."""
    environment = {
        "PYTHONPATH": str(Path(irl_core.__file__).parents[1]),
        "HOME": str(installation / "home"),
        "TMPDIR": str(installation / "tmp"),
        **variables,
    }
    command = [sys.executable, installation / "program.py", installation]
    result = subprocess.run(
        command, env=environment, cwd=installation, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return result.stderr.count(COMPILE_MESSAGE)


def test_without_a_home_kernels_are_compiled_once_into_the_temporary_directory(installation):
    # A relative HOME has the same effect as the unexpanded "~" of a user with no passwd entry.
    assert count_compile_messages(installation, HOME="relative") == 1
    assert count_compile_messages(installation, HOME="relative") == 0
    assert not (installation / "relative").exists()
    (cache_directory,) = (installation / "tmp").iterdir()
    assert cache_directory.stat().st_mode & 0o777 == 0o700


def test_a_cached_kernel_is_linked_into_a_new_one(installation):
    (installation / "library.py").write_text(PROGRAM)
    (installation / "program.py").write_text("import library")
    assert count_compile_messages(installation) == 1
    (installation / "program.py").write_text(CALLER_PROGRAM)
    assert count_compile_messages(installation) == 0


def test_a_shared_temporary_directory_is_not_used(installation):
    shared_directory = installation / "tmp" / f"routecast-kernels-{os.geteuid()}"
    shared_directory.mkdir()
    shared_directory.chmod(0o777)
    assert count_compile_messages(installation) == 1
    assert list(shared_directory.iterdir()) == []


def test_precompiled_kernels_load_with_no_writable_directory(installation):
    (installation / "tmp" / f"routecast-kernels-{os.geteuid()}").touch()
    kernel_directory = installation / "share/routecast/kernels/generic"
    build_variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(kernel_directory)}
    assert count_compile_messages(installation, **build_variables) == 1
    assert count_compile_messages(installation) == 0

    (installation / "program.py").write_text(PROGRAM + "# A changed source is recompiled.\n")
    assert count_compile_messages(installation) == 1
