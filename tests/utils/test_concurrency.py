"""Concurrent steps use the idle cores, and no more."""

import threading

import pytest

from irl_core.utils.concurrency import run_concurrently


@pytest.mark.parametrize(("core_count", "thread_count"), [(1, 1), (2, 2), (3, 2), (4, 4)])
def test_nested_steps_run_on_at_most_one_thread_for_each_core(
    core_count, thread_count, monkeypatch
):
    for module in ("concurrency", "threads"):
        monkeypatch.setattr(f"irl_core.utils.{module}.get_core_count", lambda: core_count)
    barrier = threading.Barrier(thread_count, timeout=30)

    def get_thread():
        barrier.wait()
        return threading.current_thread()

    def run_inner_steps():
        return run_concurrently(get_thread, get_thread)

    first, second = run_concurrently(run_inner_steps, run_inner_steps)
    assert len({*first, *second}) == thread_count
    assert run_concurrently(lambda: "first", lambda: "second") == ("first", "second")
