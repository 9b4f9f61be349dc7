"""Run two independent steps at once, where each alone would leave a core idle."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from irl_core.utils.memory import release_free_memory
from irl_core.utils.threads import get_core_count, map_in_threads

_running_step_count = ContextVar("running_step_count", default=1)


def run_concurrently[First, Second](
    first: Callable[[], First], second: Callable[[], Second]
) -> tuple[First, Second]:
    """Return the results of both functions.

    They run in order if enclosing calls already occupy every core, since running both would then
    only add their peak memory.
    """
    step_count = 2 * _running_step_count.get()
    if step_count > get_core_count():
        return first(), second()

    def run_step(function: Callable[[], Any]) -> Any:
        token = _running_step_count.set(step_count)
        try:
            return function()
        finally:
            _running_step_count.reset(token)

    release_free_memory()  # the threads can't reuse what other threads' heaps retain
    first_result, second_result = map_in_threads(run_step, [first, second])
    release_free_memory()
    return first_result, second_result
