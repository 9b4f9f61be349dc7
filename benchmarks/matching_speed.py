"""Time map matching on Porto's training trips, against fastmm, Valhalla and OSRM."""

import time
from statistics import median
from typing import NamedTuple

from common import measure_seconds, read_peak_mb
from paths import PORTO_MAP
from peer_matching import time_peer_matching
from porto_trips import read_training_fixes
from processes import run_in_new_process
from result_tables import Row, Table

from irl_core.matching.matcher import Matcher
from irl_core.network.readers.load import load_network
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Ints


class MatcherTimes(NamedTuple):
    """Setup runs from the OSM file to loaded kernels. Matching includes estimating the noise."""

    setup_seconds: float
    one_core_seconds: list[float]
    two_core_seconds: list[float]
    peak_mb: float


def time_matcher(fixes: Fixes, fix_offsets: Ints) -> MatcherTimes:
    """Set up routecast's matcher, and match the trips on one core and on two in turn."""
    start_time = time.perf_counter()
    matcher = Matcher(load_network(PORTO_MAP))
    matcher.match(fixes, fix_offsets[:2])
    setup_seconds = time.perf_counter() - start_time

    def match_trips(thread_count: int) -> None:
        noise_m = matcher.estimate_noise(fixes, fix_offsets, thread_count)
        matcher.match(fixes, fix_offsets, noise_m, thread_count)

    one_core_seconds = []
    two_core_seconds = []
    for _ in range(3):
        one_core_seconds.append(measure_seconds(match_trips, 1))
        two_core_seconds.append(measure_seconds(match_trips, 2))
    return MatcherTimes(setup_seconds, one_core_seconds, two_core_seconds, read_peak_mb())


def measure_matching(peer_python: str) -> list[Row]:
    """Compare matching and its setup with each peer, and two cores with one."""
    network = load_network(PORTO_MAP)
    fixes, fix_offsets = read_training_fixes()
    Matcher(network).match(fixes, fix_offsets[:2])  # compiles the kernels, unless they are cached
    times = run_in_new_process(time_matcher, fixes, fix_offsets)
    two_core_row = Row(
        task="Match on two cores",
        baseline="one core",
        seconds=times.two_core_seconds,
        baseline_seconds=median(times.one_core_seconds),
        peak_mb=times.peak_mb,
        table=Table.ABSOLUTE,
    )
    rows = [two_core_row]
    task = f"Match {round(len(fixes.lat), -3):,} fixes, one core"
    for name in ("fastmm", "Valhalla", "OSRM"):
        peer_seconds, result = time_peer_matching(peer_python, name.lower(), network)
        peaks_mb = times.peak_mb, result["peak_mb"]
        rows += [
            Row(task, name, times.one_core_seconds, peer_seconds, *peaks_mb),
            Row("Matcher setup", name, [times.setup_seconds], result["setup_seconds"], *peaks_mb),
        ]
    return rows
