"""Prefixes of stored trips, which stand for trips in progress in training and evaluation."""

import numpy as np

from irl_core.models.destination.prefix_summary import PrefixSteps
from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges

_ON_MAP_MARGIN_S = 30.0  # before the first and after the last matched segment


def compute_on_map_spans(network: Network, trips: Demonstrations) -> Floats:
    """Return the fractions of its duration between which each trip is on the map, shape (n, 2)."""
    first_entry_s = trips.entry_seconds[trips.step_offsets[:-1]]
    last_entry_s = trips.entry_seconds[trips.step_offsets[1:] - 1]
    exit_s = last_entry_s + network.travel_time[trips.last_segments] + _ON_MAP_MARGIN_S
    duration_s = np.maximum(trips.duration, 1)
    starts = np.nan_to_num((first_entry_s - _ON_MAP_MARGIN_S) / duration_s, nan=0)
    stops = np.where(trips.leaves_map, np.nan_to_num(exit_s / duration_s, nan=1), 1)
    return np.asarray(np.column_stack([starts, stops]).clip(0, 1))


def get_step_ranges(trips: Demonstrations, indices: Ints) -> tuple[Ints, Ints]:
    """Return the first step and the number of steps of each trip at `indices`."""
    starts = trips.routes.offsets[trips.route_offsets[indices]]
    return starts, trips.routes.offsets[trips.route_offsets[indices + 1]] - starts


def cut_trips(
    network: Network, trips: Demonstrations, indices: Ints, fractions: Floats
) -> PrefixSteps:
    """Return the trips at `indices` after `fractions` of their durations, with at least one step.

    For a trip with an untimed step, the fraction is one of its length, and `elapsed_s` is NaN.
    """
    routes = trips.routes
    starts, step_counts = get_step_ranges(trips, indices)
    first_steps = compute_offsets(step_counts)[:-1]
    steps = concatenate_ranges(starts, step_counts)
    entry_seconds = trips.entry_seconds[steps]
    is_untimed = np.logical_or.reduceat(np.isnan(entry_seconds), first_steps)
    elapsed_s = np.where(is_untimed, np.nan, fractions * trips.duration[indices])

    lengths_m = network.segments.length[routes.segment[steps]]
    entry_m = lengths_m.cumsum() - lengths_m
    cut_m = entry_m[first_steps] + fractions * np.add.reduceat(lengths_m, first_steps)
    is_entered = np.where(
        is_untimed.repeat(step_counts),
        entry_m < cut_m.repeat(step_counts),
        entry_seconds < elapsed_s.repeat(step_counts),
    )
    step_counts = np.maximum(np.add.reduceat(is_entered, first_steps), 1)
    steps = concatenate_ranges(starts, step_counts)
    return PrefixSteps(
        offsets=compute_offsets(step_counts),
        segment=routes.segment[steps],
        turn=routes.turn[steps],
        entry_seconds=trips.entry_seconds[steps].astype(float),
        elapsed_s=elapsed_s,
    )
