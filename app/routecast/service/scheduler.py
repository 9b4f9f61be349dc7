"""Where and when a request is computed: on the event loop if it is short, or else on a thread.

Threads are scheduled by a multilevel feedback queue. Preemption is cooperative: a computation is
suspended or cancelled only at its calls to `irl_core.utils.cancellation`.
"""

import asyncio
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from numba.core import event as numba_event
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive

from irl_core.utils.cancellation import CancellationToken, OperationCancelled, use_token
from routecast.service.responses import BusyError

MAX_INLINE_BYTES = 16 * 1024  # a longer input takes too long to parse on the event loop
INLINE_TIMEOUT_S = 0.01
TICK_S = 0.01
_LEVEL_TICKS = 2, 20, 200  # a job drops a priority level when it has run for this many ticks
_FIFO_TICK_INTERVAL = 4  # one tick in this many goes to the oldest jobs, so that none starves
# A started job holds its working memory, also while it is suspended.
_MAX_STARTED_JOBS = 32
_MAX_STARTED_LARGE_JOBS = 4
_LARGE_INPUT_BYTES = 256 * 1024


class _InlineToken(CancellationToken):
    """Cancels a computation on the event loop once it is slow, or has started other threads.

    It counts CPU time, so that a busy machine does not make it repeat short computations.
    """

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()
        self._deadline = time.thread_time() + INLINE_TIMEOUT_S

    def check(self) -> None:
        if threading.get_ident() != self._thread_id or time.thread_time() > self._deadline:
            raise OperationCancelled

    def check_before_long_step(self) -> None:
        raise OperationCancelled


class _CompilationGuard(numba_event.Listener):  # type: ignore[misc]
    """Cancels a computation on the event loop before Numba loads or compiles a kernel for it."""

    inline_thread_id: int | None = None

    def on_start(self, _event: Any) -> None:
        if threading.get_ident() == self.inline_thread_id:
            raise OperationCancelled

    def on_end(self, _event: Any) -> None:
        pass


_compilation_guard = _CompilationGuard()
numba_event.register("numba:compiler_lock", _compilation_guard)


class _Job(CancellationToken):
    """A computation on a thread. Its checks block while `may_run` is clear."""

    def __init__(self, function: Callable[[], Response], *, is_large: bool) -> None:
        self.function = function
        self.is_large = is_large
        self.is_started = False
        self.tick_count = 0
        self.may_run = threading.Event()
        self.result: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    def get_level(self) -> int:
        return bisect_right(_LEVEL_TICKS, self.tick_count)

    def cancel(self) -> None:
        super().cancel()
        self.may_run.set()

    def check(self) -> None:
        if not self.may_run.is_set():
            self.may_run.wait()
        super().check()

    def run(self) -> Response:
        with use_token(self):
            self.check()
            return self.function()


class Scheduler:
    """Runs the computations of one process. Only the event loop's thread may call its methods."""

    def __init__(self, max_pending: int, core_count: int) -> None:
        self._max_pending = max_pending
        self._max_running = core_count
        self._max_long_running = max(1, core_count - 1)  # leaves a core for the event loop
        self._executor = ThreadPoolExecutor(_MAX_STARTED_JOBS, "routecast-job")
        self._pending_jobs: list[_Job] = []  # whose callers are waiting, oldest first
        self._started_jobs: set[_Job] = set()  # including cancelled ones that have not yet stopped
        self._tick_count = 0
        self._timer: asyncio.TimerHandle | None = None

    async def run(
        self, function: Callable[[], Response], receive: Receive, input_bytes: int
    ) -> Response:
        """Return `function()`, which may be called twice, so it must have no early side effects.

        Args:
            receive: The request's ASGI channel, which reports a disconnection.
            input_bytes: The length of the body or URL that `function` parses.

        Raises:
            BusyError: `function` needs a thread, and `max_pending` jobs are pending.
            ClientDisconnect: The caller has gone, and `function` was cancelled.
        """
        if input_bytes <= MAX_INLINE_BYTES:
            with suppress(OperationCancelled):
                return _run_inline(function)
        if len(self._pending_jobs) >= self._max_pending:
            raise BusyError("too many requests are waiting; try again shortly")
        job = _Job(function, is_large=input_bytes > _LARGE_INPUT_BYTES)
        disconnection = asyncio.create_task(_wait_for_disconnection(receive))
        self._pending_jobs.append(job)
        try:
            self._dispatch()
            outcomes: list[asyncio.Future[Any]] = [job.result, disconnection]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not job.result.done():
                raise ClientDisconnect
            return job.result.result()
        finally:
            disconnection.cancel()
            job.result.cancel()
            job.cancel()
            self._pending_jobs.remove(job)
            self._dispatch()

    def advance_clock(self) -> None:
        """Charge a tick to each running job, and choose the jobs to run. A timer calls this."""
        self._tick_count += 1
        for job in self._pending_jobs:
            if job.may_run.is_set():
                job.tick_count += 1
        self._stop_timer()
        self._dispatch()

    def close(self) -> None:
        """Cancel all jobs, without waiting for their threads."""
        for job in self._pending_jobs:
            job.result.cancel()
            job.cancel()
        self._stop_timer()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _dispatch(self) -> None:
        """Run the jobs of the best levels, the oldest first within a level. Suspend the others."""
        jobs = [job for job in self._pending_jobs if not job.is_cancelled]
        if (self._tick_count + 1) % _FIFO_TICK_INTERVAL:
            jobs.sort(key=_Job.get_level)
        running_count = long_count = 0
        for job in jobs:
            is_long = job.get_level() > 0
            has_core = running_count < self._max_running and (
                not is_long or long_count < self._max_long_running
            )
            if has_core and (job.is_started or self._can_start(job)):
                running_count += 1
                long_count += is_long
                job.may_run.set()
                if not job.is_started:
                    self._start(job)
            else:
                job.may_run.clear()
        if not jobs:
            self._stop_timer()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self.advance_clock)

    def _can_start(self, job: _Job) -> bool:
        if len(self._started_jobs) >= _MAX_STARTED_JOBS:
            return False
        large_count = sum(started_job.is_large for started_job in self._started_jobs)
        return not job.is_large or large_count < _MAX_STARTED_LARGE_JOBS

    def _start(self, job: _Job) -> None:
        def finish_job(future: asyncio.Future[Response]) -> None:
            self._started_jobs.remove(job)
            if future.cancelled():
                return
            error = future.exception()
            if job.result.done():  # the caller has gone
                self._dispatch()
            elif error is None:
                job.result.set_result(future.result())
            else:
                job.result.set_exception(error)

        job.is_started = True
        self._started_jobs.add(job)
        future = asyncio.get_running_loop().run_in_executor(self._executor, job.run)
        future.add_done_callback(finish_job)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _run_inline(function: Callable[[], Response]) -> Response:
    _compilation_guard.inline_thread_id = threading.get_ident()
    try:
        with use_token(_InlineToken()):
            return function()
    finally:
        _compilation_guard.inline_thread_id = None


async def _wait_for_disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
