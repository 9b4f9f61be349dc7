"""Time and memory measurement. The peers import it too, so it must run on Python 3.11."""

import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def time_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    """Return the result of calling `function`, and the wall-clock seconds that the call took."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the wall-clock seconds of one call of `function`."""
    return time_call(function, *arguments)[1]


def measure_repeats(
    repeat_count: int, function: Callable[..., Any], *arguments: Any
) -> list[float]:
    """Return the wall-clock seconds of each of `repeat_count` calls of `function`."""
    return [measure_seconds(function, *arguments) for _ in range(repeat_count)]


def read_process_peak_mb(process_id: int | str = "self") -> float:
    """Return the peak resident memory of a running process, in MB.

    Unlike `getrusage`, VmHWM excludes the peak that the process inherited from its parent.
    """
    status = Path(f"/proc/{process_id}/status").read_text()
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kilobytes) / 1024


def read_peak_mb() -> float:
    """Return the peak resident memory of this process or its largest finished child, in MB."""
    child_peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return max(read_process_peak_mb(), child_peak_mb)
