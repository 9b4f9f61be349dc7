"""Traces on drawn maps, and their matches as strings of node names."""

import numpy as np

from irl_core.matching.batch import match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.matching.results import Status
from irl_core.matching.to_demonstrations import collect_demonstrations
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.traces import Fixes, TripLabels, Trips
from irl_core.utils.arrays import compute_offsets
from tests.support.drawing import PROJECTION

# Blocks of 200 m.
BLOCKS_PICTURE = """
    a-------b-------c-------d-------e
    |       |       |       |       |
    |       |       |       |       |
    |       |       |       |       |
    f-------g-------h-------i-------j
"""
BLOCKS_WAYS = ["abcde", "fghij", "af", "bg", "ch", "di", "ej"]


def simulate_drive(drawn, nodes, every=50.0, inset=20.0):
    """Return rows of x, y along `nodes`, about `every` metres apart and `inset` from the ends."""
    vertices = np.array([drawn.positions[node] for node in nodes])
    cumulative_m = np.append(0, np.cumsum(np.hypot(*np.diff(vertices, axis=0).T)))
    point_count = round((cumulative_m[-1] - 2 * inset) / every) + 1
    distances_m = np.linspace(inset, cumulative_m[-1] - inset, point_count)
    return np.column_stack([np.interp(distances_m, cumulative_m, axis) for axis in vertices.T])


def build_fixes(points, interval=5.0, time=None, accuracy=np.nan, heading=np.nan):
    """Return fixes at the rows of x, y in `points`, `interval` seconds apart or at `time`."""
    points = np.asarray(points, float)
    if time is None:
        time = interval * np.arange(len(points))
    columns = (np.full(len(points), column, float) for column in (time, accuracy, heading))
    return Fixes(*PROJECTION.unproject(*points.T.copy()), *columns)


def build_trips(*traces):
    """Return a batch with one trip for each `Fixes`, whose ids are "0", "1" and so on."""
    trip_count = len(traces)
    trip_ids = [str(index) for index in range(trip_count)]
    return Trips(
        TripLabels(trip_ids, [""] * trip_count, np.zeros(trip_count)),
        compute_offsets([len(fixes.lat) for fixes in traces]),
        Fixes._make(map(np.concatenate, zip(*traces, strict=True))),
    )


def match_trace(drawn, fixes):
    """Return the `Matches` of one trip."""
    return Matcher(drawn.network).match(fixes, np.array([0, len(fixes.lat)]))


def match_batch(network, trips, stats=None):
    """Return the `MatchedBatch` of `trips`."""
    [batch] = match_fleet(Matcher(network), [trips], stats or IngestStats())
    return batch


def build_training_set(drawn, *traces, stats=None):
    """Return the `Demonstrations` of one trip for each `Fixes`."""
    stats = stats or IngestStats()
    batch = match_batch(drawn.network, build_trips(*traces), stats)
    return collect_demonstrations(drawn.network, [batch], stats)


def format_pieces(drawn, matches):
    """Return the junctions of each piece, such as ["abc", "de"]."""
    segments = drawn.network.turns.state_segment[matches.states]
    pieces = np.split(segments, matches.state_offsets[1:-1])
    return [drawn.format_route(piece) for piece in pieces if len(piece)]


def get_unmatched_fixes(matches):
    """Return the status of each unmatched fix, by its index."""
    statuses = enumerate(matches.fixes["status"].tolist())
    return {index: Status(status) for index, status in statuses if status != Status.MATCHED}
