"""Run functions, commands and peers in new processes, so that each has its own peak memory."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from common import read_peak_mb, time_call

PEER_SCRIPT = Path(__file__).with_name("peers.py")
TIMEOUT_EXIT_STATUS = 124  # of coreutils' `timeout`


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return the result of `function`, called in a newly spawned interpreter."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak MB of the `routecast` command with `arguments`."""
    return run_in_new_process(_run_command, *arguments)


def _run_command(*arguments: object) -> tuple[float, float]:
    command = [sys.executable, "-m", "routecast", *map(str, arguments)]
    _, seconds = time_call(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return seconds, read_peak_mb()


def run_peer(python: str, name: str, job: dict[str, Any], timeout_s: int = 0) -> dict[str, Any]:
    """Run `job` with the peer `name` under the interpreter `python`, and return its result.

    `peers.py` describes the job and the result. A `timeout_s` of 0 means no limit.

    Raises:
        TimeoutError: The peer ran for longer than `timeout_s`.
        subprocess.CalledProcessError: The peer failed.
    """
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory, "job.json")
        result_path = Path(directory, "result.json")
        job_path.write_text(json.dumps(job))
        # Unlike the timeout of `subprocess.run`, `timeout` also ends the peer's subprocesses.
        command = ["timeout", str(timeout_s), "env", f"TMPDIR={directory}", python]
        command += [str(PEER_SCRIPT), name, str(job_path), str(result_path)]
        process = subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        if process.returncode == TIMEOUT_EXIT_STATUS:
            raise TimeoutError(f"the peer {name!r} exceeded timeout_s={timeout_s}")
        process.check_returncode()
        result: dict[str, Any] = json.loads(result_path.read_text())
        return result
