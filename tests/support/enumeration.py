"""A brute-force oracle that enumerates routes. It shares no code with the solver.

A location is a list of (state, offset in metres, snap cost).
"""

from collections import defaultdict

import numpy as np


def enumerate_routes(model, origin, destination, closed_segments=(), max_cost=29.0):
    """Return {(segments, last state, end offset): probability}, and each component's log Z.

    Routes are enumerated up to `max_cost` in the last component, which must be the cheapest.
    """
    turns = model.network.turns
    state_segment = turns.state_segment.tolist()
    lengths_m = model.network.segments.length
    turn_costs = np.array([component.costs.turn for component in model.components]).T
    costs_per_m = np.array([component.costs.segment / lengths_m for component in model.components])

    def compute_remaining_cost(segment, offset_m):
        return costs_per_m[:, segment] * (lengths_m[segment] - offset_m)

    stack = []
    for state, start_m, snap_cost in origin:
        segment = state_segment[state]
        if segment not in closed_segments:
            cost = snap_cost + compute_remaining_cost(segment, start_m)
            stack.append((state, (segment,), start_m, cost))
    weights = {}
    while stack:
        state, segments, start_m, cost = stack.pop()
        for segment, end_m, snap_cost in destination:
            if segment == segments[-1] and (len(segments) > 1 or end_m >= start_m):
                route_cost = cost + snap_cost - compute_remaining_cost(segment, end_m)
                weights[segments, state, end_m] = np.exp(-route_cost)
        for turn in range(turns.first_out[state], turns.first_out[state + 1]):
            head = int(turns.head[turn])
            next_cost = cost + turn_costs[turn]
            if next_cost[-1] < max_cost and state_segment[head] not in closed_segments:
                stack.append((head, (*segments, state_segment[head]), start_m, next_cost))
    z = sum(weights.values())
    probabilities = {key: (weight / z) @ model.mixture_weights for key, weight in weights.items()}
    return probabilities, np.log(z)


def enumerate_two_leg_routes(model, origin, stop, destination, min_probability=1e-7):
    """Return {(first leg, second leg): probability}. The second starts where the first ends."""
    probabilities = defaultdict(float)
    second_legs = {}
    first_legs = enumerate_routes(model, origin, stop)[0]
    for (first_leg, state, offset_m), first_probability in first_legs.items():
        if first_probability <= min_probability:
            continue
        if (state, offset_m) not in second_legs:
            start = [(state, offset_m, 0.0)]
            second_legs[state, offset_m] = enumerate_routes(model, start, destination)[0]
        for (second_leg, *_), second_probability in second_legs[state, offset_m].items():
            if first_probability * second_probability > min_probability / 10:
                probabilities[first_leg, second_leg] += first_probability * second_probability
    return probabilities


def sum_expected_counts(network, weighted_routes):
    """Return each segment's expected count, from pairs of segments and a probability."""
    counts = np.zeros(network.segment_count)
    for segments, probability in weighted_routes:
        np.add.at(counts, list(segments), probability)
    return counts
