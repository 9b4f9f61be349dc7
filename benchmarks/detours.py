"""How well the detour score separates simulated detours from Porto's real test trips."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from porto_trips import build_trace_points, match_test_trips, read_cases

import routecast
from irl_core.evaluation.synthetic_detours import Detour, compute_auc, simulate_detour
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.utils.arrays import Array

SCORE_THRESHOLD = 0.9


class DetourScores(NamedTuple):
    """The detour scores of one real trip and of the detour simulated from it."""

    real: float
    detour: float
    real_prefix: float  # up to where the detour rejoins, with the destination known
    detour_prefix: float
    detour_with_via: float  # with the turning point declared as a stop


def score_trip_and_detour(model: routecast.Model, real: Array, detour: Detour) -> DetourScores:
    """Return the scores of the segments `real` and of `detour`, with NaN for a round trip.

    Raises:
        RoutecastError: The detour's legs are joined by a forbidden turn.
    """
    format_ids = model.network.format_segment_ids

    def request_score(segments: Array, **keywords: Any) -> float:
        score = model.likelihood(segments=format_ids(segments), **keywords)["detour_score"]
        return math.nan if score is None else float(score)

    via, destination = format_ids(detour.segments[[detour.turning, -1]])
    suffix_length = len(detour.segments) - detour.rejoining - 1
    return DetourScores(
        real=request_score(real),
        detour=request_score(detour.segments),
        real_prefix=request_score(real[: len(real) - suffix_length], destination=destination),
        detour_prefix=request_score(
            detour.segments[: detour.rejoining + 1], destination=destination
        ),
        detour_with_via=request_score(detour.segments, via=[via]),
    )


def print_verdict_counts(store: routecast.Store, directory: Path) -> None:
    """Print how many of the real test traces get each `detour_status`, or an error."""
    model = routecast.load(store)
    counts: Counter[str] = Counter()
    for case in read_cases(directory):
        try:
            counts[model.likelihood(build_trace_points(case))["detour_status"]] += 1
        except routecast.RoutecastError as error:
            counts[type(error).__name__] += 1
    print(f"{counts.total():,} traces: {dict(counts)}")


def print_detour_accuracy(store: routecast.Store, directory: Path) -> None:
    """Print the AUC, and the fraction of each kind of trip that scores over the threshold."""
    model = routecast.load(store)
    _, fleet_model = store.load_live()
    mixture = fleet_model.route_choice.base_model
    main_component_model = RouteModel(model.network, mixture.symbolic, mixture.components[:1])
    routes = match_test_trips(model.network, directory).shuffle_unique().routes
    rng = np.random.default_rng(0)
    rows = []
    for index in range(routes.route_count):
        segments = routes.get_segments(index)
        detour = simulate_detour(main_component_model, segments, rng)
        if detour is None:
            continue
        try:
            rows.append(score_trip_and_detour(model, segments, detour))
        except routecast.RoutecastError:
            continue

    rows = [row for row in rows if np.isfinite(row).all()]
    real, detours, real_prefixes, detour_prefixes, detours_with_via = np.array(rows).T
    print(f"{len(rows)} detours; AUC {compute_auc(real, detours).value}")
    print(f"AUC on rejoining: {compute_auc(real_prefixes, detour_prefixes).value}")
    scores_by_label = {
        "real trips": real,
        "prefixes of real trips": real_prefixes,
        "detours": detours,
        "detours with via": detours_with_via,
    }
    for label, scores in scores_by_label.items():
        print(f"score over {SCORE_THRESHOLD}, {label}: {(scores > SCORE_THRESHOLD).mean():.1%}")
