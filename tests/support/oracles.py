"""Slow reference implementations that share no code with the solver.

A graph is its `state_count`, and the arrays `tail`, `head` and `cost` of shape (arcs,).
"""

import numpy as np


def compute_dense_inverse(state_count, tail, head, cost):
    """Return `Z = (I − M)⁻¹`, shape (states, states)."""
    weights = np.zeros((state_count, state_count))
    np.add.at(weights, (tail, head), np.exp(-cost))
    return np.linalg.inv(np.eye(state_count) - weights)


def compute_dense_counts(state_count, tail, head, cost, origin, destination):
    """Return each arc's expected count, `Z[o, a] · M[a, b] · Z[b, d] / Z[o, d]`."""
    z = compute_dense_inverse(state_count, tail, head, cost)
    return z[origin, tail] * np.exp(-cost) * z[head, destination] / z[origin, destination]


def run_backward_pass(state_count, tail, head, cost, destination, tolerance=1e-16):
    """Return `log Z[·, destination]` by the backward pass of Ziebart et al. (2008), in log space.

    Each iteration adds the next term of the Neumann series, until it is below `tolerance` times
    the sum at every state.
    """
    arcs_by_head = np.argsort(head, kind="stable")
    first_in = np.searchsorted(head[arcs_by_head], np.arange(state_count + 1))
    log_z = np.full(state_count, -np.inf)
    frontier = np.array([destination])
    log_terms = np.zeros(1)
    while len(frontier):
        log_z[frontier] = np.logaddexp(log_z[frontier], log_terms)
        degrees = first_in[frontier + 1] - first_in[frontier]
        offsets = np.arange(degrees.sum()) - np.repeat(np.cumsum(degrees) - degrees, degrees)
        arcs = arcs_by_head[np.repeat(first_in[frontier], degrees) + offsets]
        next_log_terms = np.full(state_count, -np.inf)
        np.logaddexp.at(next_log_terms, tail[arcs], np.repeat(log_terms, degrees) - cost[arcs])
        frontier = np.flatnonzero(next_log_terms > log_z + np.log(tolerance))
        log_terms = next_log_terms[frontier]
    return log_z


def run_forward_backward(state_count, tail, head, cost, origin, destination):
    """Return log Z and each arc's expected count, by Algorithm 1 of Ziebart et al. (2008)."""
    log_z = run_backward_pass(state_count, tail, head, cost, destination)
    is_usable = np.isfinite(log_z[head])
    policy = np.zeros(len(cost))
    policy[is_usable] = np.exp(log_z[head[is_usable]] - cost[is_usable] - log_z[tail[is_usable]])
    arc_counts = np.zeros(len(cost))
    occupancy = np.zeros(state_count)
    occupancy[origin] = 1
    while occupancy.sum() > 1e-15:
        arc_flows = occupancy[tail] * policy
        arc_counts += arc_flows
        occupancy = np.bincount(head, arc_flows, state_count)
    return log_z[origin], arc_counts


def enumerate_walks(tail, head, cost, origin, destination, max_cost):
    """Return `{arcs: cost}` for every walk up to `max_cost`. Costs must be positive."""
    walk_costs = {}
    stack = [(origin, (), 0.0)]
    while stack:
        state, arcs, path_cost = stack.pop()
        if state == destination:
            walk_costs[arcs] = path_cost
        for arc in np.flatnonzero((tail == state) & (path_cost + cost <= max_cost)).tolist():
            stack.append((head[arc], (*arcs, arc), path_cost + cost[arc]))
    return walk_costs
