"""The scheduler's policy. The tests advance its clock, and never depend on elapsed time."""

import asyncio
import math
import threading

import numba
import pytest
from starlette.requests import ClientDisconnect

from irl_core.errors import InputError
from irl_core.utils.cancellation import check_cancellation, declare_long_step
from irl_core.utils.threads import map_in_threads
from routecast.service import scheduler as scheduler_module
from routecast.service.responses import BusyError
from routecast.service.scheduler import MAX_INLINE_BYTES, Scheduler

pytestmark = pytest.mark.anyio
TIMEOUT_S = 120  # reached only by a failing test


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Caller:
    """A request whose computation runs until `finish_event` is set."""

    def __init__(self, scheduler, input_bytes, is_cancellable):
        self.is_cancellable = is_cancellable
        self.messages = asyncio.Queue()
        self.start_event = threading.Event()
        self.finish_event = threading.Event()
        self.stop_event = threading.Event()
        self.task = asyncio.create_task(scheduler.run(self.compute, self.messages.get, input_bytes))

    def compute(self):
        declare_long_step()
        self.start_event.set()
        try:
            while not self.finish_event.wait(0.005):
                if self.is_cancellable:
                    check_cancellation()
        finally:
            self.stop_event.set()
        return "finished"

    async def disconnect(self):
        self.messages.put_nowait({"type": "http.disconnect"})
        with pytest.raises(ClientDisconnect):
            await self.task


class Harness:
    def __init__(self):
        self.scheduler = Scheduler(max_pending=12, core_count=2)
        self.callers = []

    async def add_callers(self, count, input_bytes=0, is_cancellable=True):
        callers = [Caller(self.scheduler, input_bytes, is_cancellable) for _ in range(count)]
        self.callers += callers
        await asyncio.sleep(0)
        return callers

    async def run(self, function, input_bytes=0):
        async with asyncio.timeout(TIMEOUT_S):
            return await self.scheduler.run(function, asyncio.Queue().get, input_bytes)

    def advance_clock(self, tick_count):
        """Return, for each tick, the indices of the pending jobs that may run."""
        schedule = []
        for _ in range(tick_count):
            self.scheduler.advance_clock()
            jobs = self.scheduler._pending_jobs
            schedule.append([index for index, job in enumerate(jobs) if job.may_run.is_set()])
        return schedule


@pytest.fixture
async def harness(monkeypatch):
    monkeypatch.setattr(scheduler_module, "TICK_S", 1e6)
    monkeypatch.setattr(scheduler_module, "INLINE_TIMEOUT_S", math.inf)
    harness = Harness()
    yield harness
    for caller in harness.callers:
        caller.finish_event.set()
        caller.task.cancel()
    await asyncio.gather(*(caller.task for caller in harness.callers), return_exceptions=True)
    harness.scheduler.close()


async def wait_for_event(event):
    assert await asyncio.to_thread(event.wait, TIMEOUT_S)


def get_thread_after_long_step():
    declare_long_step()
    return threading.current_thread()


async def test_only_short_work_runs_on_the_event_loop(harness, monkeypatch):
    def get_thread():
        check_cancellation()
        return threading.current_thread()

    def get_thread_after_parallel_step():
        map_in_threads(lambda _: check_cancellation(), range(2), max_workers=2)
        return threading.current_thread()

    loop_thread = threading.current_thread()
    assert await harness.run(get_thread) is loop_thread
    assert await harness.run(get_thread, MAX_INLINE_BYTES + 1) is not loop_thread
    assert await harness.run(get_thread_after_long_step) is not loop_thread
    assert await harness.run(get_thread_after_parallel_step) is not loop_thread
    monkeypatch.setattr(scheduler_module, "INLINE_TIMEOUT_S", -1)
    assert await harness.run(get_thread) is not loop_thread


async def test_kernel_is_not_compiled_on_the_event_loop(harness):
    kernel = numba.njit(lambda: 1)

    def call_kernel():
        return kernel(), threading.current_thread() is threading.main_thread()

    assert await harness.run(call_kernel) == (1, False)
    assert await harness.run(call_kernel) == (1, True)


@pytest.mark.parametrize("input_bytes", [0, MAX_INLINE_BYTES + 1])
async def test_error_reaches_the_caller(harness, input_bytes):
    def raise_error():
        raise InputError("invalid")

    with pytest.raises(InputError):
        await harness.run(raise_error, input_bytes)


@pytest.mark.parametrize("is_cancellable", [True, False])
async def test_new_job_overtakes_long_ones(harness, is_cancellable):
    callers = await harness.add_callers(9, is_cancellable=is_cancellable)
    schedule = harness.advance_clock(40)
    assert {index for indices in schedule for index in indices} == set(range(9))
    assert max(map(len, schedule)) == 2
    assert len(schedule[-1]) == 1  # long jobs leave one of the two cores free
    await harness.run(get_thread_after_long_step)
    assert not any(caller.task.done() for caller in callers)


async def test_oldest_job_does_not_starve(harness):
    await harness.add_callers(1)
    harness.advance_clock(300)
    await harness.add_callers(10)
    assert sum(0 in indices for indices in harness.advance_clock(40)) == 10


async def test_running_suspended_and_queued_jobs_stop_when_their_callers_go(harness):
    started_callers = await harness.add_callers(9)
    harness.advance_clock(40)
    started_callers += await harness.add_callers(2)
    [queued_caller] = await harness.add_callers(1)
    for caller in started_callers[-2:]:
        await wait_for_event(caller.start_event)
    await queued_caller.disconnect()
    for caller in started_callers:
        await caller.disconnect()
    async with asyncio.timeout(TIMEOUT_S):
        while harness.scheduler._started_jobs:
            await asyncio.sleep(0.005)
    assert not queued_caller.start_event.is_set()
    assert harness.advance_clock(1) == [[]]


async def test_full_queue_refuses_only_long_requests(harness):
    callers = await harness.add_callers(12, is_cancellable=False)
    with pytest.raises(BusyError):
        await harness.run(get_thread_after_long_step)
    assert await harness.run(lambda: "short") == "short"
    for caller in reversed(callers):
        await caller.disconnect()
    await harness.run(get_thread_after_long_step)


async def test_few_large_bodies_are_in_progress_at_once(harness):
    callers = await harness.add_callers(6, input_bytes=2**20)
    assert {index for indices in harness.advance_clock(20) for index in indices} == {0, 1, 2, 3}
    await harness.run(get_thread_after_long_step)
    await callers[0].disconnect()
    await wait_for_event(callers[4].start_event)
    assert not callers[5].start_event.is_set()
