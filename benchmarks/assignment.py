"""Time traffic assignment on Porto, against SciPy's `splu`."""

import numpy as np
import polars as pl
from common import measure_repeats, read_peak_mb
from result_tables import Row
from splu_baseline import estimate_splu_seconds, limit_to_one_core

import routecast
from irl_core.network.components import find_main_component_segments

PAIR_COUNT = 100_000
ZONE_COUNTS = (1000, 20_000)


def measure_assignment(store_location: str) -> list[Row]:
    """Assign random OD pairs on one core. Each zone is one segment.

    `splu` solves one component of the mixture, and its time is multiplied by their number.
    """
    model = routecast.load(store_location)
    _, fleet_model = model.store.load_live()
    route_model = fleet_model.route_choice.base_model
    segments = find_main_component_segments(model.network)
    rng = np.random.default_rng(0)
    rows = []
    for zone_count in ZONE_COUNTS:
        zones = rng.choice(segments, zone_count, replace=False)
        origins, destinations = rng.choice(zones, (2, PAIR_COUNT))
        demand = pl.DataFrame(
            {
                "origin": model.network.format_segment_ids(origins),
                "destination": model.network.format_segment_ids(destinations),
            }
        )
        with limit_to_one_core():
            seconds = measure_repeats(2, model.assign, demand)
            peak_mb = read_peak_mb()
            component_seconds = estimate_splu_seconds(
                route_model, origins, destinations, sample_size=50
            )
        splu_seconds = len(route_model.components) * component_seconds
        task = f"Assign {PAIR_COUNT:,} OD pairs among {zone_count:,} zones"
        rows.append(Row(task, "`splu`", seconds, splu_seconds, peak_mb))
    return rows
