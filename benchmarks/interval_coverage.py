"""How often the 80% radius and interval hold at a random moment of a trip."""

from pathlib import Path

import numpy as np
from porto_trips import build_trace_points, read_cases

import routecast


def print_coverage(store: routecast.Store, directory: Path) -> None:
    """Print the coverage within each third of the elapsed time, and the mean errors."""
    model = routecast.load(store)
    rng = np.random.default_rng(0)
    rows = []
    for case in read_cases(directory):
        points = build_trace_points(case)
        prefix = points[: rng.integers(2, len(points))]
        reply = model.destination(prefix)
        positions = [reply["estimate"], points[-1]]
        lat, lon = np.array([(point["lat"], point["lon"]) for point in positions]).T.copy()
        x, y = model.network.projection.project(lat, lon)
        error_m = np.hypot(x[1] - x[0], y[1] - y[0])
        remaining_s = points[-1]["time"] - prefix[-1]["time"]
        low_s, high_s = reply["remaining_interval_s"]
        rows.append(
            (
                prefix[-1]["time"] - points[0]["time"],
                error_m <= reply["radius_m"],
                low_s <= remaining_s <= high_s,
                error_m,
                abs(reply["remaining_s"] - remaining_s),
            )
        )
    table = np.array(sorted(rows, key=lambda row: row[0]))
    for index, third in enumerate(np.array_split(table, 3), 1):
        _, in_radius, in_interval, _, _ = third.mean(axis=0)
        print(f"third {index}: in the radius {in_radius:.1%}, in the interval {in_interval:.1%}")
    *_, mean_error_m, mean_error_s = table.mean(axis=0)
    print(f"{len(table):,} trips: mean errors {mean_error_m:,.0f} m and {mean_error_s:.0f} s")
