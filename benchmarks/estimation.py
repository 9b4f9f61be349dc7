"""Convergence and CPU time of `estimate` on real trips. docs/research.md has the results.

python benchmarks/estimation.py porto.osm.pbf train.csv.gz --trip-counts 400 100000
"""

import argparse
import time

import numpy as np
import polars as pl

import routecast
from irl_core.network.network import Network
from irl_core.network.tags.car import RoadClass
from irl_core.training.estimation.diagnostics import find_round_trips
from irl_core.training.estimation.fit import Specification, fit_model
from irl_core.training.estimation.statistics import summarize_fit
from irl_core.training.fitter import Fitter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.progress import ignore_progress
from routecast.workflows.trip_source import build_demonstrations, open_trips

FEATURES = ["travel_time", "length", "left", "right"]
RECOMMENDED_FEATURES = [*FEATURES, "service", "segment", "sharp_left", "sharp_right", "u_turn"]
FIXED = {"u_turn": 10.0, "dead_end": 10.0}
MODELS = {
    "recipe": (FEATURES, FIXED),
    "ring": ([*FEATURES, "ring"], FIXED),
    "link_size": ([*FEATURES, "segment", "link_size"], FIXED),
    "recommended": (RECOMMENDED_FEATURES, {"dead_end": 10.0}),
    "recommended_link_size": ([*RECOMMENDED_FEATURES, "link_size"], {"dead_end": 10.0}),
    "all": ([], {}),
}
STARTS = [
    {},
    {"travel_time": 60.0, "length": 1.0, "left": 8.0, "right": 0.5},
    {"travel_time": 1.0, "length": 80.0, "left": 0.2, "right": 6.0},
]


def add_ring_feature(network: Network) -> Network:
    """Return `network` with a custom feature that is 1 on each motorway."""
    segments = network.segments
    ways = np.unique(segments.way[segments.road_class == RoadClass.MOTORWAY])
    return routecast.build(network, features=[pl.DataFrame({"way": ways, "ring": 1})])


def report_model(fitter: Fitter, trips: Demonstrations, model: str, start_count: int) -> None:
    """Print the estimate from each start, and its distance from the first."""
    use, fixed = MODELS[model]
    first_coefficients = None
    for start in STARTS[:start_count]:
        start_time = time.process_time()
        specification = Specification.from_names(fitter.feature_names, [], use, fixed, start)
        fit = fit_model(fitter, trips, specification)
        result = summarize_fit(fit, trips, list(map(str, range(trips.trip_count))))
        if first_coefficients is None:
            first_coefficients = fit.coefficients
            print(routecast.Estimate(result))
        print(
            f"{model}, {trips.trip_count:,} trips: {time.process_time() - start_time:.0f} CPU s, "
            f"{result['iterations']} steps, log-likelihood {result['log_likelihood']:.4f}, "
            f"{np.abs(fit.coefficients - first_coefficients).max():.1e} from the first estimate",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map")
    parser.add_argument("trips")
    parser.add_argument("--trip-counts", type=int, nargs="+", default=[400])
    parser.add_argument("--models", choices=MODELS, nargs="+", default=["recipe", "ring"])
    parser.add_argument("--starts", type=int, default=len(STARTS))
    parser.add_argument("--exclude-round-trips", action="store_true")
    arguments = parser.parse_args()

    network = add_ring_feature(routecast.build(arguments.map))
    source, stats = open_trips(arguments.trips, {})
    trips = build_demonstrations(network, source.read(network, stats), stats, ignore_progress)
    fitter = Fitter.from_network(network, ignore_progress)
    print(f"Map, matching and ordering: {time.process_time():.0f} CPU s")
    for trip_count in arguments.trip_counts:
        subset = trips.take(np.arange(min(trip_count, trips.trip_count)))
        if arguments.exclude_round_trips:
            subset = subset.filter(~find_round_trips(network, subset))
        for model in arguments.models:
            report_model(fitter, subset, model, arguments.starts)


if __name__ == "__main__":
    main()
