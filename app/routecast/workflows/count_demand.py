"""A zone-to-zone demand table, counted from matched trips under the privacy filter."""

from typing import Any

import numpy as np
import polars as pl

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.training.privacy import PrivacyFilter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import sum_by_group
from routecast.workflows.zones import Zones


def count_zone_pairs(
    network: Network, trips: Demonstrations, zones: Zones
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return a row for each pair of zones that passes the privacy filter, and a JSON summary.

    A trip goes from the start of its first segment to the end of its last.

    Raises:
        InputError: No pair passes.
    """
    privacy = PrivacyFilter.from_trips(network, trips)
    origins = zones.find_zones(network.segments.from_node[trips.first_segments])
    destinations = zones.find_zones(network.segments.to_node[trips.last_segments])
    is_zoned = (origins >= 0) & (destinations >= 0)
    is_eligible = is_zoned & trips.end_observed
    zone_count = len(zones.names)
    pair_keys, trip_pair = np.unique(
        (origins * zone_count + destinations)[is_eligible], return_inverse=True
    )
    weights = privacy.take(is_eligible).compute_weights(trip_pair)
    trip_counts = sum_by_group(trip_pair, weights, len(pair_keys)).round().astype(np.int64)
    is_published = trip_counts > 0
    if not is_published.any():
        raise InputError(
            f"no pair of zones has trips of {privacy.min_contributors} contributors; use larger "
            "zones, as with `zone_size=...`, or more trips"
        )

    pair_origins, pair_destinations = np.divmod(pair_keys[is_published], zone_count)
    trip_counts = trip_counts[is_published]
    names = pl.Series(zones.names, dtype=pl.String)
    table = pl.DataFrame(
        {
            "origin_name": names.gather(pair_origins),
            "destination_name": names.gather(pair_destinations),
            "origin_node": zones.loading_nodes[pair_origins],
            "destination_node": zones.loading_nodes[pair_destinations],
            "trips": trip_counts,
        }
    )
    summary = {
        "zones": zone_count,
        "pairs": len(table),
        "trips": int(trip_counts.sum()),
        "intrazonal_trips": int(trip_counts[pair_origins == pair_destinations].sum()),
        "withheld_trips": int(is_eligible.sum() - trip_counts.sum()),
        "incomplete_trips": int((~trips.end_observed).sum()),
        "outside_trips": int((~is_zoned & trips.end_observed).sum()),
        "privacy_filter": "applied" if privacy.is_enabled else "personal",
    }
    return table, summary
