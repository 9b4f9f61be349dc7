#!/usr/bin/env python3
"""Build the Dockerfile without a container engine or a registry, and test the image.

Requires root, buildah and debootstrap. The base image is a stand-in: a minimal Debian plus a local
Python installation. It, the wheels and the image layers are cached in the work directory.
Every command runs as the image's user, with the installation mounted read-only.
"""

import argparse
import csv
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

REPOSITORY = Path(__file__).resolve().parents[1]
BASE_IMAGE = "localhost/routecast-base"
IMAGE = "localhost/routecast"
API_KEY = "image-test-key"
DRIVER_COUNT = 10
TIMEOUT_SECONDS = 600
SHUTDOWN_TIMEOUT_SECONDS = 30
COMPILE_MESSAGE = "Compiling numerical kernels"
NOTHING_NEW_STATUS = 4
# Kubernetes sets this in every pod of a namespace that has a Service named `routecast`.
SERVICE_LINK = "ROUTECAST_PORT=tcp://10.0.0.1:8000"
# Bypasses the entry point, as `docker exec` and a pod's `command` do.
MODULE_COMMAND = ("python", "-m", "routecast")
# `buildah run` has no --read-only, so these directories are mounted read-only over themselves.
READ_ONLY_DIRECTORIES = ("home", "opt", "usr", "var")


class Buildah:
    """The buildah command, with its image storage under `work_directory`."""

    def __init__(self, work_directory: Path) -> None:
        self.command = ["buildah", "--root", str(work_directory / "storage")]
        self.command += ["--runroot", str(work_directory / "state")]

    def run(self, *arguments: str | Path) -> str:
        """Return the standard output. Raises `CalledProcessError` on a non-zero exit status."""
        return subprocess.check_output([*self.command, *arguments], text=True).strip()

    def has_image(self, name: str) -> bool:
        return name in self.run("images", "--format", "{{.Name}}").split()


def find_debian_mirror() -> str | None:
    """Return the Debian mirror in APT's configuration, or None for debootstrap's default."""
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    with suppress(OSError, subprocess.CalledProcessError, IndexError):
        return subprocess.check_output(command, text=True).split()[0]
    return None


def build_base_image(buildah: Buildah, python_prefix: Path, mirror: str | None) -> None:
    """Create a stand-in for the Dockerfile's base image, whose pip installs from /wheels."""
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    version, suite = re.findall(r"FROM python:([\d.]+)-slim-(\w+)", dockerfile)[0]
    if not (python_prefix / "bin" / f"python{version}").exists():
        sys.exit(f"{python_prefix} has no bin/python{version}: pass --python-prefix")
    container_name = buildah.run("from", "scratch")
    try:
        root = Path(buildah.run("mount", container_name))
        command = ["debootstrap", "--variant=minbase", "--include=ca-certificates", suite, root]
        if mirror:
            command.append(mirror)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(root / "usr/local")
        shutil.copytree(python_prefix, root / "usr/local", symlinks=True)
        subprocess.run(["chroot", root, "ldconfig"], check=True)
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        search_path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        buildah.run("config", "--env", search_path, "--env", "LANG=C.UTF-8", container_name)
        buildah.run("commit", "--quiet", "--format", "docker", container_name, BASE_IMAGE)
    finally:
        buildah.run("rm", container_name)


def download_wheels(wheel_directory: Path, python_prefix: Path) -> None:
    """Download the locked dependencies and the build backend, unless they are unchanged."""
    lock_path = REPOSITORY / "docker/requirements.lock"
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    build_requirements = project["build-system"]["requires"]
    digest = hashlib.sha256(lock_path.read_bytes() + repr(build_requirements).encode()).hexdigest()
    marker_path = wheel_directory / f"{digest}.complete"
    if marker_path.exists():
        return
    command = [python_prefix / "bin/python3", "-m", "pip", "download", "--quiet"]
    command += ["--only-binary", ":all:", "--dest", wheel_directory]
    subprocess.run([*command, "--no-deps", "--requirement", lock_path], check=True)
    subprocess.run([*command, *build_requirements], check=True)
    marker_path.touch()


def build_image(buildah: Buildah, wheel_directory: Path) -> None:
    command = [*buildah.command, "build", "--pull-never", "--layers", "--format", "docker"]
    command += ["--from", BASE_IMAGE, "--volume", f"{wheel_directory}:/wheels:ro"]
    subprocess.run([*command, "--tag", IMAGE, REPOSITORY], check=True)
    buildah.run("rmi", "--prune")


class Container:
    """A working container of the image, with `data_directory` mounted at /data."""

    def __init__(self, buildah: Buildah, name: str, data_directory: Path) -> None:
        self.buildah = buildah
        self.name = name
        self.data_directory = data_directory
        self.service_log_path = data_directory / "tmp" / "service.log"
        self.config = json.loads(buildah.run("inspect", name))["Docker"]["config"]
        self.user_id = int(self.config["User"])
        self.root = Path(buildah.run("mount", name))

    def create_directory(self, name: str) -> Path:
        """Create /data/`name`, owned by the image's user, and return its path on the host."""
        path = self.data_directory / name
        path.mkdir()
        os.chown(path, self.user_id, self.user_id)
        return path

    def build_command(
        self, arguments: Sequence[str], environment: Sequence[str], data_mode: str = "rw"
    ) -> list[str]:
        command = [*self.buildah.command, "run", "--cap-drop", "all"]
        command += ["--volume", f"{self.data_directory}:/data:{data_mode}"]
        command += ["--volume", f"{self.data_directory / 'tmp'}:/tmp"]
        for name in READ_ONLY_DIRECTORIES:
            command += ["--volume", f"{self.root / name}:/{name}:ro"]
        for assignment in environment:
            command += ["--env", assignment]
        return [*command, self.name, "--", *arguments]

    def run(
        self, *arguments: str, environment: Sequence[str] = (), expected_status: int = 0
    ) -> str:
        """Return the standard output. Asserts the exit status, and that nothing was compiled."""
        result = subprocess.run(
            self.build_command(arguments, environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        details = f"{arguments}: exit status {result.returncode}\n{result.stdout}{result.stderr}"
        assert result.returncode == expected_status, details
        assert COMPILE_MESSAGE not in result.stderr, details
        return result.stdout

    @contextmanager
    def start_service(
        self, *arguments: str, environment: Sequence[str] = (), data_mode: str = "rw"
    ) -> Iterator[str]:
        """Start a serving command on a free port, and yield its URL once it has a model."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        # buildah turns SIGTERM into SIGKILL, so the service is signalled by its own process id.
        script = 'echo $$ > /tmp/service.pid; exec "$@" > /tmp/service.log 2>&1'
        service_command = ["sh", "-c", script, "sh", *arguments, "--port", str(port)]
        command = self.build_command(service_command, environment, data_mode)
        log_path = self.service_log_path
        log_path.unlink(missing_ok=True)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_serving(url):
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.5)
            yield url
            os.kill(int(log_path.with_suffix(".pid").read_text()), signal.SIGTERM)
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            process.terminate()
            process.wait()
        assert not is_serving(url), "the service is still running after SIGTERM"
        assert COMPILE_MESSAGE not in log_path.read_text(), log_path.read_text()


@contextmanager
def create_container(buildah: Buildah, data_directory: Path) -> Iterator[Container]:
    """Yield a container of the image, after emptying `data_directory`."""
    shutil.rmtree(data_directory, ignore_errors=True)
    data_directory.mkdir()
    data_directory.chmod(0o755)
    name = buildah.run("from", "--pull-never", IMAGE)
    try:
        container = Container(buildah, name, data_directory)
        container.create_directory("tmp")
        yield container
    finally:
        buildah.run("rm", name)


def send_request(url: str, body: Any = None, api_key: str = API_KEY) -> Any:
    """GET `url`, or POST `body` to it, and return the JSON response. Raises `HTTPError`."""
    headers = {"Content-Type": "application/json", "X-API-Key": api_key}
    request = Request(url, None if body is None else json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as response:
        return json.load(response)


def is_serving(url: str) -> bool:
    try:
        send_request(f"{url}/v1/model")
    except OSError:
        return False
    return True


def assert_predictions(url: str, expected_version: str) -> None:
    points = send_request(f"{url}/v1/example", {"seed": 1})["points"]
    origin, destination = (
        {"lat": point["lat"], "lon": point["lon"]} for point in (points[0], points[-1])
    )
    endpoints = {"origin": origin, "destination": destination}
    response = send_request(f"{url}/v1/routes", endpoints | {"k": 3})
    assert response["model_version"] == expected_version, response["model_version"]
    assert 0 < response["routes"][0]["probability"] <= 1
    assert send_request(f"{url}/v1/flow", endpoints)["features"]
    response = send_request(f"{url}/v1/likelihood", {"trace": {"points": points}})
    assert response["log_probability"] <= 0
    prefix = points[: len(points) // 2]
    assert send_request(f"{url}/v1/destination", {"trace": {"points": prefix}})["destinations"]


class Deployment:
    """A configuration file, trips and a store under /data/`name`, operated with `command`."""

    def __init__(self, container: Container, name: str, command: Sequence[str]) -> None:
        self.container = container
        self.command = command
        self.config_path = f"/data/{name}/routecast.toml"
        self.store_path = f"/data/{name}/models"
        self.environment = [f"ROUTECAST_STORE={self.store_path}"]
        self.directory = container.create_directory(name)
        (self.directory / "trips").mkdir()
        shutil.copy(REPOSITORY / "data/town.osm", self.directory)
        (self.directory / "routecast.toml").write_text('map = "town.osm"\ntrips = "trips"\n')

    def run(self, *arguments: str, expected_status: int = 0) -> Any:
        """Run a routecast command with --json, and return its parsed output."""
        command = [*self.command, *arguments, "--json"]
        output = self.container.run(
            *command, environment=self.environment, expected_status=expected_status
        )
        return json.loads(output)

    def add_trips(self, trip_count: int, batch_index: int) -> None:
        """Write simulated trips with driver ids. A higher `batch_index` gives later timestamps."""
        directory = Path(self.config_path).parent
        options = ["--map", f"{directory}/town.osm", "-o", f"{directory}/simulated.csv"]
        self.run("simulate", *options, "--count", str(trip_count), "--seed", str(batch_index))
        with (self.directory / "simulated.csv").open() as file:
            rows = list(csv.DictReader(file))
        trip_indices: dict[str, int] = {}
        for row in rows:
            trip_index = trip_indices.setdefault(row["trip_id"], len(trip_indices))
            timestamp = datetime.fromisoformat(row["time"]) + timedelta(days=30 * batch_index)
            row["trip_id"] = f"{batch_index}-{trip_index}"
            row["driver_id"] = f"driver-{trip_index % DRIVER_COUNT}"
            row["time"] = timestamp.isoformat()
        with (self.directory / "trips" / f"{batch_index}.csv").open("w") as file:
            writer = csv.DictWriter(file, rows[0].keys())
            writer.writeheader()
            writer.writerows(rows)

    def list_versions(self) -> list[dict[str, Any]]:
        return self.run("models", "list", "--store", self.store_path)["versions"]

    def get_live_version(self) -> dict[str, Any]:
        return next(version for version in self.list_versions() if version["live"])


def check_isolation(container: Container) -> None:
    assert container.run("id", "-u").strip() == str(container.user_id) != "0"
    script = "import os; print(bool(os.statvfs('/opt/routecast').f_flag & os.ST_RDONLY))"
    assert container.run("python", "-c", script).strip() == "True"


def check_cluster_packages(container: Container) -> None:
    container.run("python", "-c", "import distributed, fsspec; fsspec.get_filesystem_class('s3')")
    container.run("dask", "worker", "--help")


def check_demo(deployment: Deployment) -> None:
    with deployment.container.start_service(*deployment.command, "demo") as url:
        assert_predictions(url, "v1")


def check_retrain(deployment: Deployment) -> None:
    arguments = ["retrain", "--config", deployment.config_path]
    for batch_index, trip_count in enumerate([300, 100]):
        deployment.add_trips(trip_count, batch_index)
        assert deployment.run(*arguments)["outcome"] == "published"
    deployment.run(*arguments, expected_status=NOTHING_NEW_STATUS)


def check_models_list(deployment: Deployment) -> None:
    versions = {row["version"]: row for row in deployment.list_versions()}
    assert versions.keys() == {"v1", "v2"}, versions
    assert versions["v2"]["live"], versions
    assert versions["v2"]["trips"] > versions["v1"]["trips"] > 100, versions


def check_serve(deployment: Deployment) -> None:
    """Serve as compose.yaml does: with a key, a configuration file and a read-only store."""
    expected_version = deployment.get_live_version()["version"]
    arguments = [*deployment.command, "serve", "--config", deployment.config_path]
    environment = [*deployment.environment, f"ROUTECAST_API_KEY={API_KEY}"]
    container = deployment.container
    with container.start_service(*arguments, environment=environment, data_mode="ro") as url:
        assert_predictions(url, expected_version)
        _, *health_command = container.config["Healthcheck"]["Test"]
        container.run(*(word.replace("http://127.0.0.1:8000", url) for word in health_command))
        status = 200
        try:
            send_request(f"{url}/v1/model", api_key="incorrect")
        except HTTPError as error:
            status = error.code
        assert status == 401, status
    for line in container.service_log_path.read_text().splitlines():
        assert line.startswith("{"), f"the log line is not JSON: {line}"


def check_erase(deployment: Deployment) -> None:
    previous = deployment.get_live_version()
    deployment.run("erase", "--store", deployment.store_path, "--driver", "driver-3")
    (current,) = deployment.list_versions()
    assert current["live"], current
    assert current["version"] != previous["version"], current
    assert 0.7 < current["trips"] / previous["trips"] < 0.97, (previous, current)


def check_retrain_job(deployment: Deployment) -> None:
    """The CronJob's command succeeds when there is nothing new, and fails on an error."""
    run_job = partial(deployment.container.run, "retrain-job", environment=deployment.environment)
    output = run_job("--config", deployment.config_path, "--json")
    assert json.loads(output)["outcome"] == "nothing new", output
    run_job("--config", "/data/missing.toml", expected_status=1)


def check_default_store(deployment: Deployment) -> None:
    """With no --store, `models list` reads the image's ROUTECAST_STORE."""
    container = deployment.container
    container.run("find", "/models", "-mindepth", "1", "-delete")
    container.run("cp", "-R", f"{deployment.store_path}/.", "/models")
    output = container.run(*deployment.command, "models", "list", "--json")
    assert json.loads(output)["versions"] == deployment.list_versions(), output


def check_service_link(deployment: Deployment) -> None:
    container = deployment.container
    environment = [*deployment.environment, SERVICE_LINK]
    deployment.add_trips(100, batch_index=2)
    arguments = [*deployment.command, "retrain", "--config", deployment.config_path]
    container.run(*arguments, environment=environment)
    with container.start_service(*deployment.command, "serve", environment=environment) as url:
        assert_predictions(url, deployment.get_live_version()["version"])


def run_check(name: str, check: Callable[[], None]) -> bool:
    """Print the result of `check`, and return whether it passed."""
    try:
        check()
    except Exception:
        print(f"FAILED  {name}\n{traceback.format_exc(limit=-2)}", flush=True)
        return False
    print(f"passed  {name}", flush=True)
    return True


def run_checks(container: Container) -> bool:
    """Return whether all checks passed. Each uses the store that the previous ones left."""
    entry_point = Deployment(container, "entry-point", container.config["Entrypoint"])
    no_entry_point = Deployment(container, "no-entry-point", MODULE_COMMAND)
    checks = {
        "check_isolation": partial(check_isolation, container),
        "check_cluster_packages": partial(check_cluster_packages, container),
    }
    for check in (
        check_demo,
        check_retrain,
        check_retrain_job,
        check_models_list,
        check_serve,
        check_erase,
        check_default_store,
        check_service_link,
    ):
        for deployment in (entry_point, no_entry_point):
            checks[f"{check.__name__} ({deployment.directory.name})"] = partial(check, deployment)
    results = [run_check(name, check) for name, check in checks.items()]
    print(f"{sum(results)} of {len(results)} checks passed")
    return all(results)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="holds the cache and the test data")
    parser.add_argument(
        "--python-prefix",
        type=Path,
        default=Path(sys.base_prefix),
        help="a relocatable Python installation, with pip (default: this interpreter's)",
    )
    parser.add_argument("--mirror", help="the Debian mirror (default: from APT's configuration)")
    parser.add_argument("--skip-build", action="store_true", help="test the last image built")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")):
        sys.exit("this script requires root, buildah and debootstrap")
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    work_directory = arguments.work_directory.resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    buildah = Buildah(work_directory)
    if not arguments.skip_build:
        python_prefix = arguments.python_prefix.resolve()
        if not buildah.has_image(BASE_IMAGE):
            build_base_image(buildah, python_prefix, arguments.mirror or find_debian_mirror())
        download_wheels(work_directory / "wheels", python_prefix)
        build_image(buildah, work_directory / "wheels")
    with create_container(buildah, work_directory / "test-data") as container:
        sys.exit(0 if run_checks(container) else 1)


if __name__ == "__main__":
    main()
