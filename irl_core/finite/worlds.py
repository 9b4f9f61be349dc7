"""Benchmark environments from the IRL literature. Each has `size²` states, in row-major order."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from irl_core.finite.mdp import MDP
from irl_core.utils.arrays import Floats, Ints

# An MDP and its true rewards, shape (size²,).
World = tuple[MDP, Floats]

# The displacement of each grid action: four directions, then staying.
_DISPLACEMENTS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)])


def gridworld(size: int = 5, noise: float = 0.3, discount: float = 0.9) -> World:
    """Return the gridworld of Ng and Russell (2000).

    The last state has reward 1, and each state has an indicator feature.
    """
    rewards = np.zeros(size**2)
    rewards[-1] = 1.0
    return MDP(grid_moves(size, noise, actions=4), discount), rewards


def objectworld(
    size: int, rng: np.random.Generator, colours: int = 2, discount: float = 0.9
) -> World:
    """Return the Objectworld of Levine, Popović and Koltun (2011).

    The features are the distances to the nearest object of each outer colour, then of each inner
    colour. Within 3 cells of outer colour 0, the reward is 1 if outer colour 1 is within 2 cells,
    and otherwise −1. Elsewhere it is 0.
    """
    cells = _list_grid_cells(size)
    object_count = max(size**2 // 20, 2 * colours)
    object_distances = cdist(cells, cells[rng.choice(size**2, object_count, replace=False)])
    outer_colours = np.arange(object_count) % colours
    inner_colours = rng.permutation(outer_colours)
    distances = np.array(
        [
            object_distances[:, object_colours == colour].min(axis=1)
            for object_colours in (outer_colours, inner_colours)
            for colour in range(colours)
        ]
    )
    rewards = np.where(distances[0] <= 3, np.where(distances[1] <= 2, 1.0, -1.0), 0.0)
    return MDP(grid_moves(size, noise=0.3, actions=5), discount, distances.T), rewards


def binaryworld(size: int, rng: np.random.Generator, discount: float = 0.9) -> World:
    """Return the Binaryworld of Wulfmeier, Ondrúška and Posner (2015).

    The features say which cells of a state's 3 × 3 neighbourhood are blue. The reward is 1 if
    exactly four are, −1 if five are, and otherwise 0.
    """
    is_blue = np.pad(rng.random((size, size)) < 0.5, 1)
    features = np.lib.stride_tricks.sliding_window_view(is_blue, (3, 3)).reshape(-1, 9)
    blue_counts = features.sum(axis=1)
    rewards = np.select([blue_counts == 4, blue_counts == 5], [1.0, -1.0])
    return MDP(grid_moves(size, noise=0.3, actions=5), discount, features), rewards


def mountain_car(size: int = 60, bases: int = 26, discount: float = 0.99) -> World:
    """Return a discretised mountain car, with reward −1 until the hilltop, where the car stops.

    State `size · i + j` has position `i` and velocity `j`. The transition probabilities are the
    bilinear interpolation weights of the next position and velocity. The features are `bases`
    Gaussian radial basis functions of the position.
    """
    lower = np.array([-1.2, -0.07])  # position and velocity
    upper = np.array([0.6, 0.07])
    grid_points = lower + _list_grid_cells(size) * (upper - lower) / (size - 1)
    position = grid_points[:, :1]
    velocity = grid_points[:, 1:]
    is_below_goal = position < 0.5

    # The dynamics, by state and action.
    next_velocity = velocity + 0.001 * np.arange(-1, 2) - 0.0025 * np.cos(3 * position)
    next_velocity = np.where(is_below_goal, next_velocity.clip(lower[1], upper[1]), 0.0)
    next_position = position + next_velocity
    next_velocity = np.where(next_position < lower[0], 0, next_velocity)

    next_points = np.stack([next_position, next_velocity], axis=2).reshape(-1, 1, 2)
    next_cells = ((next_points - lower) / (upper - lower) * (size - 1)).clip(0, size - 1 - 1e-9)
    corners = next_cells.astype(int) + _list_grid_cells(2)
    probabilities = (1 - np.abs(next_cells - corners)).prod(axis=2)
    transitions = _build_transitions(probabilities, corners @ [size, 1], size**2)

    centres, width = np.linspace(lower[0], upper[0], bases, retstep=True)
    features = np.exp(-(((position - centres) / width) ** 2))
    rewards = np.where(is_below_goal[:, 0], -1.0, 0.0)
    return MDP(transitions, discount, features), rewards


def grid_moves(size: int, noise: float, actions: int) -> sparse.csr_array:
    """Return the transitions of a grid with walls, shape (size² · actions, size²).

    Args:
        size: The side length of the grid.
        noise: The probability that a uniformly random action replaces the intended one.
        actions: 4 for the four directions, or 5 to add staying.
    """
    next_cells = (_list_grid_cells(size)[:, None] + _DISPLACEMENTS[:actions]).clip(0, size - 1)
    next_states = (next_cells @ [size, 1]).repeat(actions, axis=0)
    probabilities = np.tile(noise / actions + (1 - noise) * np.eye(actions), (size**2, 1))
    return _build_transitions(probabilities, next_states, size**2)


def _build_transitions(
    probabilities: Floats, next_states: Ints, state_count: int
) -> sparse.csr_array:
    """Return the transition matrix, from two arrays of shape (state-action pairs, outcomes)."""
    row_count, outcome_count = probabilities.shape
    coordinates = (np.arange(row_count).repeat(outcome_count), next_states.ravel())
    return sparse.csr_array((probabilities.ravel(), coordinates), (row_count, state_count))


def _list_grid_cells(size: int) -> Ints:
    """Return the row and the column of each cell, shape (size², 2)."""
    return np.indices((size, size)).reshape(2, -1).T
