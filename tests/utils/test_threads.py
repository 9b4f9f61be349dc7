import builtins
import os
import sys

import pytest

from irl_core.utils.threads import get_core_count, map_in_threads

CGROUP_QUOTA_PATH = "/sys/fs/cgroup/cpu.max"


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    ("quota", "affinity_count", "expected"),
    [("max", 16, 16), ("300000", 16, 3), ("250000", 16, 3), ("50000", 16, 1), ("800000", 4, 4)],
)
def test_core_count_is_the_minimum_of_quota_and_affinity(
    quota, affinity_count, expected, tmp_path, monkeypatch
):
    """Setting a real quota needs privileges, so the cgroup file is redirected to a fake one."""
    quota_path = tmp_path / "cpu.max"
    quota_path.write_text(f"{quota} 100000\n")

    def redirect_quota_path(function):
        def call_function(path, *arguments, **options):
            target = quota_path if path == CGROUP_QUOTA_PATH else path
            return function(target, *arguments, **options)

        return call_function

    with monkeypatch.context() as patch:
        patch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
        patch.setattr(builtins, "open", redirect_quota_path(open))
        patch.setattr(os.path, "exists", redirect_quota_path(os.path.exists))
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity_count)))
        core_count = get_core_count()
    assert core_count == expected


def test_nested_maps_keep_the_order_of_items():
    def compute_row(row):
        return map_in_threads(lambda column: 10 * row + column, range(3), max_workers=2)

    assert map_in_threads(compute_row, range(2), max_workers=2) == [[0, 1, 2], [10, 11, 12]]
    assert map_in_threads(compute_row, []) == []
