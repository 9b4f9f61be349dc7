"""Thread-based parallelism. Compiled kernels release the GIL, so threads use all cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import loky  # type: ignore[import-untyped]


def get_core_count() -> int:
    """Return the number of usable cores, given the CPU affinity and the container's CPU quota.

    A fractional cgroup quota is rounded up.
    """
    return int(loky.cpu_count())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int | None = None
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order.

    Each call has its own thread pool, so nested calls cannot deadlock. `function` runs in a copy
    of the caller's context variables. `max_workers` defaults to `get_core_count()`.
    """
    worker_count = len(items)
    if worker_count > 1:
        worker_count = min(worker_count, max_workers or get_core_count())
    if worker_count <= 1:
        return [function(item) for item in items]
    context = copy_context()
    with ThreadPoolExecutor(worker_count) as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))
