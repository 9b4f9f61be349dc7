"""scripts/setup, demo and test, in a copy of the repository with a stub interpreter."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
REQUIRED_VERSION = (REPOSITORY / ".python-version").read_text().strip()
# Logs `venv` and `pip` calls. The environment that it creates contains copies of the stub.
STUB_INTERPRETER = f"""#!/bin/sh
case "$1 $2" in
    -c*) echo {REQUIRED_VERSION} ;;
    "-m venv")
        echo venv >> calls.log
        rm -rf .venv && mkdir -p .venv/bin
        cp "$0" .venv/bin/python && cp "$0" .venv/bin/routecast ;;
    "-m pip")
        for requirement; do :; done
        echo "pip $requirement" >> calls.log ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the scripts, whose `bin` directory is the whole of PATH."""
    shutil.copytree(REPOSITORY / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", ".python-version"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("cat", "cmp", "cp", "dirname", "mkdir", "rm", "sh"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path=os.defpath))
    return tmp_path


def install_interpreter(checkout, script):
    path = checkout / "bin" / f"python{REQUIRED_VERSION}"
    path.write_text(script)
    path.chmod(0o755)


def run_script(checkout, name):
    environment = {"PATH": str(checkout / "bin")}
    command = [checkout / "scripts" / name]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def read_calls(checkout):
    return (checkout / "calls.log").read_text().splitlines()


def test_demo_installs_no_extras_and_test_adds_them(checkout):
    install_interpreter(checkout, STUB_INTERPRETER)
    for name in ("demo", "demo", "test", "test", "demo"):
        run_script(checkout, name).check_returncode()
    assert read_calls(checkout) == ["venv", "pip .", "pip .[dev]"]


def test_changed_dependencies_recreate_the_environment(checkout):
    install_interpreter(checkout, STUB_INTERPRETER)
    run_script(checkout, "setup").check_returncode()
    (checkout / "pyproject.toml").write_text("# changed")
    run_script(checkout, "demo").check_returncode()
    assert read_calls(checkout) == ["venv", "pip .[dev]", "venv", "pip ."]


@pytest.mark.parametrize("has_broken_shim", [False, True])
def test_missing_python_is_reported_with_installation_commands(checkout, has_broken_shim):
    if has_broken_shim:
        install_interpreter(checkout, "#!/bin/sh\nexit 127\n")
    result = run_script(checkout, "demo")
    assert result.returncode == 1
    assert f"uv python install {REQUIRED_VERSION}" in result.stderr
    assert not (checkout / ".venv").exists()
