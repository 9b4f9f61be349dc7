"""The error of predicted trip durations on Porto, and the coverage of their intervals."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from porto_trips import build_trace_points, read_cases

import routecast

REMAINING_TIME_STRIDE = 3  # destination queries are slow, so only every third trip has one


class DurationResult(NamedTuple):
    """The prediction for one test case, and its outcome."""

    has_reference_route: bool
    length_m: float
    predicted_s: float
    actual_s: float
    is_covered: bool  # whether the predicted interval contains `actual_s`
    is_remaining_covered: bool | None  # the same for the time left at the middle fix, if queried


def predict_durations(store: routecast.Store, directory: Path) -> list[DurationResult]:
    """Return a result for each test case whose ends have a route between them."""
    model = routecast.load(store)
    results: list[DurationResult] = []
    for case in read_cases(directory):
        points = build_trace_points(case)
        origin = points[0]["lat"], points[0]["lon"]
        destination = points[-1]["lat"], points[-1]["lon"]
        try:
            response = model.routes(origin, destination, context={"departure": points[0]["time"]})
        except routecast.RoutecastError:
            continue
        [route] = response["routes"]
        actual_s = points[-1]["time"] - points[0]["time"]
        low_s, high_s = route["duration_interval_s"]
        is_covered = low_s <= actual_s <= high_s

        is_remaining_covered = None
        if len(results) % REMAINING_TIME_STRIDE == 0:
            prefix = points[: len(points) // 2 + 1]
            low_s, high_s = model.destination(prefix)["remaining_interval_s"]
            is_remaining_covered = low_s <= points[-1]["time"] - prefix[-1]["time"] <= high_s
        result = DurationResult(
            has_reference_route=bool(case["route"]),
            length_m=route["length_m"],
            predicted_s=route["duration_s"],
            actual_s=actual_s,
            is_covered=is_covered,
            is_remaining_covered=is_remaining_covered,
        )
        results.append(result)
    return results


def print_summary(label: str, results: list[DurationResult]) -> None:
    """Print the mean absolute error against a baseline's, and the intervals' coverage.

    The baseline is a quadratic in log length. It is fitted to the trips that it is scored on,
    which favours it.
    """
    actual_s = np.array([result.actual_s for result in results])
    predicted_s = np.array([result.predicted_s for result in results])
    log_lengths = np.log([max(result.length_m, 1) for result in results])
    coefficients = np.polyfit(log_lengths, np.log(actual_s), 2)
    baseline_s = np.exp(np.polyval(coefficients, log_lengths))
    error_s = np.abs(predicted_s - actual_s).mean()
    baseline_error_s = np.abs(baseline_s - actual_s).mean()
    print(f"{label} ({len(results):,}): error {error_s:.0f} s against {baseline_error_s:.0f} s")

    coverage = np.mean([result.is_covered for result in results])
    remaining_coverage = np.mean(
        [
            result.is_remaining_covered
            for result in results
            if result.is_remaining_covered is not None
        ]
    )
    print(f"  interval coverage {coverage:.1%}; of the time left half way {remaining_coverage:.1%}")


def print_duration_accuracy(store: routecast.Store, directory: Path) -> None:
    """Print the summary for all test cases, and for those with a reference route."""
    results = predict_durations(store, directory)
    print_summary("all cases", results)
    reference_results = [result for result in results if result.has_reference_route]
    print_summary("cases with a reference route", reference_results)
