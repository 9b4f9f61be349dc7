"""Checks of the container files that need no image. docker/verify_image.py tests the image."""

import os
import re
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[2]
SERVICES = yaml.safe_load((REPOSITORY / "compose.yaml").read_text())["services"]
CRONJOB = yaml.safe_load((REPOSITORY / "docker/cronjob.yaml").read_text())
JOB = CRONJOB["spec"]["jobTemplate"]["spec"]
CONTAINER = JOB["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("name", ["service", "nightly"])
def test_compose_service_reads_the_mounted_configuration(name):
    command = SERVICES[name]["command"]
    assert command[command.index("--config") + 1] == "/fleet/routecast.toml"
    assert any(volume.endswith(":/fleet:ro") for volume in SERVICES[name]["volumes"])


def test_compose_services_do_not_build_the_same_tag():
    tags = [service.get("image", name) for name, service in SERVICES.items() if "build" in service]
    assert len(tags) == len(set(tags))


def test_lock_file_satisfies_the_dependencies_and_the_cluster_extra():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    lock_text = (REPOSITORY / "docker/requirements.lock").read_text()
    versions = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", lock_text))
    assert len(versions) == len(lock_text.splitlines())
    assert {"distributed", "fsspec", "s3fs"} <= versions.keys()
    for text in project["dependencies"] + project["optional-dependencies"]["cluster"]:
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        assert name in versions, f"regenerate docker/requirements.lock: it lacks {name}"
        assert versions[name] in requirement.specifier, text


def start_cronjob_command(directory, stub_script):
    """Start the CronJob's command, with `stub_script` in place of the routecast executable."""
    stub_path = directory / "routecast"
    stub_path.write_text(f"#!/bin/sh\n{stub_script}\n")
    stub_path.chmod(0o755)
    search_path = os.pathsep.join([str(directory), str(REPOSITORY / "docker"), os.defpath])
    command = CONTAINER["command"] + CONTAINER["args"]
    return subprocess.Popen(command, env={"PATH": search_path}, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("retrain_status", "expected_result"),
    [(0, "complete"), (1, "retry"), (3, "failed"), (4, "complete")],
)
def test_cronjob_result_for_each_exit_status(tmp_path, retrain_status, expected_result):
    process = start_cronjob_command(tmp_path, f'echo "$@"; exit {retrain_status}')
    output, _ = process.communicate(timeout=30)
    assert output == "retrain --config /fleet/routecast.toml\n"

    (rule,) = JOB["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["operator"]) == ("FailJob", "In")
    if process.returncode == 0:
        result = "complete"
    elif process.returncode in rule["onExitCodes"]["values"]:
        result = "failed"
    else:
        result = "retry"
    assert result == expected_result


def test_cronjob_command_forwards_sigterm_and_waits_for_cleanup(tmp_path):
    stub_script = """
        trap 'sleep 0.2; exit 7' TERM
        sleep 0.2
        echo started
        for _ in $(seq 100); do sleep 0.1; done
    """
    with start_cronjob_command(tmp_path, stub_script) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=30) == 7
